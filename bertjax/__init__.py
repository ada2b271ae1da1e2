"""A TPU-first JAX/Flax training stack for BERT, GPT and GPT-2."""

import importlib
from types import ModuleType

from bertjax.errors import DivergedError, UserError
from bertjax.presets import load_config

__version__ = "0.1.0"
__all__ = ["DivergedError", "UserError", "__version__", "load_config", "prepare", "pretrain"]


def __getattr__(name: str) -> ModuleType:
    """The entry points load on first use, since importing JAX takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'bertjax' has no attribute {name!r}")
    return importlib.import_module(f"bertjax.{name}")
