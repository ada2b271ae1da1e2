"""Loading, training and exporting tokenizers, and splitting sentences."""
