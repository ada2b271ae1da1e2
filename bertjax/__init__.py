"""A TPU-first JAX/Flax training stack for BERT, GPT and GPT-2."""

import importlib
from typing import TYPE_CHECKING, Any

from bertjax.errors import DivergedError, UserError

if TYPE_CHECKING:
    from bertjax.presets import load_config

__version__ = "0.1.0"
__all__ = [
    "DivergedError",
    "UserError",
    "__version__",
    "check",
    "config",
    "evaluate",
    "export",
    "extend",
    "finetune",
    "generate",
    "load",
    "load_config",
    "plan",
    "predict",
    "prepare",
    "pretrain",
    "probe",
    "reproduce",
]
_HOMES = {"load": "bertjax.inference.model", "load_config": "bertjax.presets"}


def __getattr__(name: str) -> Any:
    """Functions and entry points are imported on first use, since JAX takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'bertjax' has no attribute {name!r}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    return importlib.import_module(f"bertjax.{name}")
