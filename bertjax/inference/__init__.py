"""The loaded model: generating, scoring and features."""
