"""The one training loop, with its step, optimizers and logging."""
