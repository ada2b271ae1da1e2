"""A TPU-first JAX/Flax training stack for BERT, GPT and GPT-2.

`load` opens a trained model. Each command is also a module with a `run` function, which takes a
config from `bertjax.config` or from `load_config`. Importing this package does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING

from bertjax.errors import DivergedError, UserError

__version__ = "0.2.0"
__all__ = [
    "DivergedError",
    "Model",
    "UserError",
    "__version__",
    "check",
    "compare",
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
    "rank",
    "reproduce",
]

if TYPE_CHECKING:
    from bertjax import (
        check,
        compare,
        config,
        evaluate,
        export,
        extend,
        finetune,
        generate,
        plan,
        predict,
        prepare,
        pretrain,
        probe,
        rank,
        reproduce,
    )
    from bertjax.inference.model import Model, load
    from bertjax.presets import load_config
else:
    _HOMES = {"Model": "inference.model", "load": "inference.model", "load_config": "presets"}

    def __getattr__(name: str) -> object:
        """Imports a public name on first use, since importing JAX takes seconds."""
        if name not in __all__:
            raise AttributeError(f"module 'bertjax' has no attribute {name!r}")
        module = importlib.import_module(f"bertjax.{_HOMES.get(name, name)}")
        return getattr(module, name) if name in _HOMES else module

    def __dir__() -> list[str]:
        """Lets a notebook complete the names that are not imported yet."""
        return sorted({*globals(), *__all__})
