"""A TPU-first JAX/Flax training stack for BERT, GPT and GPT-2."""

from bertjax.errors import UserError

__version__ = "0.1.0"
__all__ = ["UserError", "__version__"]
