"""Checks that this machine trains and decodes correctly."""
