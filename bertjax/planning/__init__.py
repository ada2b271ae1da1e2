"""Compiling the training step for devices that are not there, and reading the result."""
