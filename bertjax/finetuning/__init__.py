"""The steps of a fine-tuning run around the loop: data, recipe, starting weights and sweeps."""
