"""Labelled examples from users' files and named benchmarks, as one form of item."""
