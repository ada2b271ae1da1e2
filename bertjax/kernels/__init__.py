"""Attention, cross-entropy and dropout: a plain reference and the fast paths."""
