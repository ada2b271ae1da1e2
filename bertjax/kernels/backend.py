"""The backend: the dtype, kernels and sharding with which a model is computed.

`cpu_dot` replaces the matmul on a CPU. XLA has fast CPU kernels for only some operand orders, and
for bfloat16 only with a float32 result. XLA's own gradient for a weight is a third slower.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from bertjax.config import ComputeConfig
from bertjax.kernels import attention, norm, rotary
from bertjax.kernels.matrices import by_rows

Kernel = Callable[..., Any]
Spread = Callable[[Kernel, Sequence[Any], Any], Kernel]
"""Wraps a kernel to run on each device, given the sharding roles of its arguments and results."""


def _anywhere(x: Array, role: str) -> Array:
    return x


def on_one_device(kernel: Kernel, arguments: Sequence[Any], results: Any) -> Kernel:
    return kernel


@dataclass(frozen=True)
class Backend:
    """How a model is computed. The defaults are the reference; others differ only by rounding."""

    dtype: DTypeLike = jnp.float32
    attention: Kernel = attention.reference
    add_norm: Kernel = norm.reference
    rotate: Kernel = rotary.reference
    vocabulary_loss: Kernel | None = None
    chunks_loss: bool = False
    """Whether a weighted loss over the vocabulary is computed a few positions at a time."""
    scan: bool = False
    remat: bool = False
    place: Callable[[Array, str], Array] = _anywhere
    """Constrains an activation's sharding, given its role in sharding/rules.py."""
    shares_heads: bool = False
    """Whether the mesh has a tensor axis."""
    dot: Callable[..., Array] = jax.lax.dot_general
    one_cpu: bool = False
    """Whether the mesh is a single CPU device."""
    over_matrices: Callable[[Kernel, Array], Array] = operator.call
    """Applies a function to a stack of matrices, of which each device takes some whole ones."""

    def precision(self) -> Any:
        """Returns a context that keeps a GPU or TPU from rounding the inputs of float32 matmuls."""
        return jax.default_matmul_precision("highest" if self.dtype == jnp.float32 else "default")


def choose_dtype(compute: ComputeConfig, device: Any) -> np.dtype:
    """Returns the activations' dtype. `auto` is bfloat16 on an accelerator that supports it."""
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


def cpu_dot(x: Array, weights: Array, dimension_numbers: Any, **unused: Any) -> Array:
    """lax.dot_general in float32, for the last axes of `x` and the first or last of `weights`."""
    shared = tuple(dimension_numbers[0][1])
    size, axis = math.prod(x.shape[-len(shared) :]), int(shared[0] > 0)
    matrix = weights.reshape((-1, size) if axis else (size, -1))
    kept = [length for number, length in enumerate(weights.shape) if number not in shared]
    return _product(x.reshape(-1, size), matrix, axis).reshape(*x.shape[: -len(shared)], *kept)


def _dot(left: Array, right: Array, axes: tuple[int, int]) -> Array:
    numbers = ((axes[:1], axes[1:]), ((), ()))
    return jax.lax.dot_general(left, right, numbers, preferred_element_type=jnp.float32)


def _over_rows(left: Array, right: Array) -> Array:
    if left.dtype == jnp.float32:
        return _dot(left, right, (0, 0))
    # The bfloat16 kernel needs a true copy, which the compiler would fold back into the product.
    return _dot(by_rows(left.T), right, (1, 0))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _product(x: Array, matrix: Array, axis: int) -> Array:
    return _dot(x, matrix, (1, axis))


def _forward(x: Array, matrix: Array, axis: int) -> tuple[Array, tuple[Array, Array]]:
    return _dot(x, matrix, (1, axis)), (x, matrix)


def _backward(axis: int, saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, matrix = saved
    cotangent = cotangent.astype(x.dtype)
    for_matrix = _over_rows(cotangent, x) if axis else _over_rows(x, cotangent)
    return _dot(cotangent, matrix, (1, 1 - axis)).astype(x.dtype), for_matrix.astype(matrix.dtype)


_product.defvjp(_forward, _backward)
