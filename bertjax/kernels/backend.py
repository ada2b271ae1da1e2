"""How a model is computed on the hardware at hand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from bertjax.config import ComputeConfig
from bertjax.kernels import attention, norm
from bertjax.kernels.products import cpu_dot

Kernel = Callable[..., Any]
Spread = Callable[[Kernel, Sequence[Any], Any], Kernel]
"""Runs a kernel on each device's share, given its arguments' and its results' roles."""


def _anywhere(x: Array, role: str) -> Array:
    return x


def on_one_device(kernel: Kernel, arguments: Sequence[Any], results: Any) -> Kernel:
    return kernel


@dataclass(frozen=True)
class Backend:
    """Nothing here changes a result by more than rounding. The defaults are the reference."""

    dtype: DTypeLike = jnp.float32
    attention: Kernel = attention.reference
    add_norm: Kernel = norm.reference
    vocabulary_loss: Kernel | None = None
    scan: bool = False
    remat: bool = False
    place: Callable[[Array, str], Array] = _anywhere
    """Lays an activation out on the mesh, given its role in sharding/rules.py."""
    shares_heads: bool = False
    """Whether the mesh has a tensor axis."""
    dot: Callable[..., Array] = jax.lax.dot_general

    def precision(self) -> Any:
        """A context to trace in. Left alone, a GPU or TPU rounds float32 factors to fewer bits."""
        return jax.default_matmul_precision("highest" if self.dtype == jnp.float32 else "default")


def choose_dtype(compute: ComputeConfig, device: Any) -> np.dtype:
    if compute.dtype != "auto":
        return jnp.dtype(compute.dtype)
    return jnp.dtype(jnp.bfloat16 if _has_bfloat16(device) else jnp.float32)


def choose_dot(device: Any) -> Callable[..., Array]:
    return cpu_dot if device.platform == "cpu" else jax.lax.dot_general


def cuda_capability(device: Any) -> int:
    """90 for compute capability 9.0, and 0 for a device that is not NVIDIA's."""
    stated = str(getattr(device, "compute_capability", "")) if device.platform == "gpu" else ""
    return round(10 * float(stated)) if stated[:1].isdigit() else 0


def _has_bfloat16(device: Any) -> bool:
    if device.platform != "gpu":
        return device.platform == "tpu"
    is_instinct = str(getattr(device, "compute_capability", "")).startswith("gfx9")
    return is_instinct or cuda_capability(device) >= 80
