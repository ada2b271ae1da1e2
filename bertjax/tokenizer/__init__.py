"""Loading, training and exporting tokenizers, framing texts, and splitting sentences."""
