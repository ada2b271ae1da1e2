"""The benchmark's other side: transformers on PyTorch. Each module runs as a separate program."""
