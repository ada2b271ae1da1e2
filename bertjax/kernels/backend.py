"""How a model is computed on the hardware at hand, and the choice of an attention kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from bertjax.config import ComputeConfig, ModelConfig
from bertjax.errors import UserError, first_line
from bertjax.kernels import attention, blocked_attention, fused_attention
from bertjax.kernels.dropout import Noise, attention_hashes
from bertjax.kernels.products import cpu_dot

Kernel = Callable[..., Array]
"""Takes queries, keys, values and sequence ids, and then the hashes if there is dropout."""


def _anywhere(x: Array, role: str) -> Array:
    return x


@dataclass(frozen=True)
class Backend:
    """Nothing here changes a result by more than rounding. The defaults are the reference."""

    dtype: DTypeLike = jnp.float32
    fused_attention: Kernel | None = None
    scan: bool = False
    remat: bool = False
    place: Callable[[Array, str], Array] = _anywhere
    """Lays an activation out on the mesh, given its role in sharding/rules.py."""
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


def choose_attention(
    model: ModelConfig,
    compute: ComputeConfig,
    device: Any,
    *,
    length: int,
    packed: bool,
    spread: Callable[[Kernel], Kernel] = lambda kernel: kernel,
    shards: int = 1,
) -> tuple[Kernel | None, str]:
    """A fused kernel, or None for XLA attention, and what the log should say about it.

    `spread` runs a kernel on each device's share, where the rows lie in `shards` parts.
    """
    name: str = compute.attention
    if name == "auto":
        # Several CPU devices stand in for an accelerator's, so they run what it would.
        on_cpu = "blocked" if shards == 1 else "xla"
        name = {"gpu": "cudnn", "tpu": "splash", "cpu": on_cpu}.get(device.platform, "xla")
    hashed = " with hashed dropout" if model.attention_dropout else ""
    fallback = f"XLA attention{hashed}"
    if name == "xla":
        return None, fallback
    if name == "blocked":
        rate, attend = model.attention_dropout, blocked_attention.attend
        kernel = spread(functools.partial(attend, direction=model.direction, rate=rate))
        return kernel, f"blocked attention{hashed}"

    options: dict[str, Any] = {"direction": model.direction, "packed": packed}
    obstacle: str | None
    if name == "fused":
        interpret, dtype = device.platform != "gpu", choose_dtype(compute, device)
        options = {"direction": model.direction, "rate": model.attention_dropout}
        kernel = spread(functools.partial(fused_attention.attend, interpret=interpret, **options))
        obstacle = fused_attention.obstacle(length, model.head_size, interpret=interpret)
        if not (obstacle or interpret):
            obstacle = disagreement(kernel, model, (shards, length), packed, dtype)
        label = "fused attention" + (" (interpreted: this is no GPU)" if interpret else "")
    elif model.attention_dropout:
        obstacle = f"it has no dropout, and model.attention_dropout is {model.attention_dropout}"
    elif name == "splash":
        interpret = device.platform != "tpu"
        kernel = spread(functools.partial(attention.splash, interpret=interpret, **options))
        obstacle = _splash_obstacle(device, length)
        label = "splash attention" + (" (interpreted: this is no TPU)" if interpret else "")
    else:
        kernel, label = spread(functools.partial(attention.cudnn, **options)), "cuDNN attention"
        obstacle = _cudnn_obstacle(compute, device) or disagreement(
            kernel, model, (shards, length), packed, jnp.bfloat16
        )
    if obstacle is None:
        return kernel, label
    if compute.attention != "auto":
        raise UserError(f"Cannot use {name} attention: {obstacle}. Try --compute.attention auto.")
    return None, f"{fallback} (not {name}: {obstacle})"


def disagreement(
    kernel: Kernel, model: ModelConfig, shape: tuple[int, int], packed: bool, dtype: DTypeLike
) -> str | None:
    """Why a kernel's outputs or gradients cannot be trusted on this machine, if they cannot.

    A kernel's support depends on the card, the driver and the library, so it is tried before use.
    """
    rows, length = shape
    random = np.random.default_rng(0)
    *inputs, cotangent = random.normal(size=(4, *shape, model.heads, model.head_size)).astype(dtype)
    first = length // 3 if packed else 0
    ids_L = np.select([np.arange(length) < first, np.arange(length) < length * 7 // 8], [2, 1], 0)
    ids_RL = np.tile(ids_L, (rows, 1)).astype(np.int32)
    real = (ids_RL > 0)[..., None, None]

    def results(attend: Kernel, inputs: list[Array], cotangent: Array) -> Array:
        noise = Noise.for_step(0, 0, ids := jnp.asarray(ids_RL), jnp.indices(shape)[1])
        hashes = attention_hashes(noise, model.heads, model.attention_dropout)
        output, pull = jax.vjp(lambda *x: attend(*x, ids, *([hashes] if hashes else [])), *inputs)
        return jnp.stack([output * real, *pull(cotangent * real)]).astype(jnp.float32)

    def error(inputs: list[Array], cotangent: Array) -> Array:
        rate = model.attention_dropout
        plain = functools.partial(attention.reference, direction=model.direction, rate=rate)
        wanted = results(plain, *jax.tree.map(jnp.float32, (inputs, cotangent)))
        gaps = (results(kernel, inputs, cotangent) - wanted).reshape(4, -1)
        return (
            jnp.linalg.norm(gaps, axis=1) / jnp.linalg.norm(wanted.reshape(4, -1), axis=1)
        ).max()

    try:
        relative = float(jax.jit(error)(inputs, cotangent))
    except Exception as failure:  # The kind of error differs with the cause and the version.
        return f"it failed on this device ({first_line(failure)})"
    return None if relative < 0.03 else f"it is {relative:.0%} off the reference on this device"


def _has_bfloat16(device: Any) -> bool:
    if device.platform != "gpu":
        return device.platform == "tpu"
    capability = str(getattr(device, "compute_capability", "0"))
    return capability.startswith("gfx9") or (capability[0].isdigit() and float(capability) >= 8)


def _cudnn_obstacle(compute: ComputeConfig, device: Any) -> str | None:
    if device.platform != "gpu":
        return "it needs a GPU"
    return None if choose_dtype(compute, device) == jnp.bfloat16 else "it needs bfloat16"


def _splash_obstacle(device: Any, length: int) -> str | None:
    if device.device_kind in ("TPU v2", "TPU v3"):
        return "it needs a TPU v4 or later"
    if length % attention.SPLASH_BLOCK:
        return f"it needs a length that is a multiple of {attention.SPLASH_BLOCK}"
    return None
