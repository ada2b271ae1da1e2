"""The one transformer and its KV cache."""
