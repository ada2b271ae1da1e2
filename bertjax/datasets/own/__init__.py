"""Users' own files: examples to learn from, rows to predict, and predictions."""
