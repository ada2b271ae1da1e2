"""Tokenizers, vocabulary training and sentence splitting."""
