"""Labelled examples: named benchmarks and users' own files, in and out."""
