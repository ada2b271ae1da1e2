"""The named benchmarks, in their original files."""
