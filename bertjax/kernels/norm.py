"""The end of a residual branch (bias, dropout and sum), and the norm that follows: the reference.

Every kernel is called as `add_norm(x_RLD, branch, norm, dtype, carry)`.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import DTypeLike

from bertjax.kernels.dropout import FeatureHashes, drop_hashed

Carry = Literal["sum", "normed"] | None
"""What continues as the residual stream: the sum in a pre-norm model, or its norm in a post-norm
model. Returning that norm twice lets a kernel add its two gradients as it reads them."""


@struct.dataclass
class Branch:
    """The output of a branch's last matmul, with the bias and dropout still to be applied."""

    product_RLD: Array
    bias_D: Array
    hashes: FeatureHashes | None
    dropout: float = struct.field(pytree_node=False)


@struct.dataclass
class Norm:
    scale_D: Array
    bias_D: Array
    epsilon: float = struct.field(pytree_node=False)
    kind: Literal["layer", "rms"] = struct.field(pytree_node=False, default="layer")


def add(x_RLD: Array, branch: Branch | None) -> Array:
    """Returns `x` plus the branch, after the branch's bias and dropout."""
    if branch is None:
        return x_RLD
    biased_RLD = (branch.product_RLD + branch.bias_D.astype(x_RLD.dtype)).astype(x_RLD.dtype)
    return x_RLD + drop_hashed(biased_RLD, branch.hashes, branch.dropout)


def normalize(x: Array, norm: Norm, dtype: DTypeLike) -> Array:
    """LayerNorm or RMSNorm over the last axis, in float32."""
    with jax.named_scope("norm"):
        x = x.astype(jnp.float32)
        variance = jnp.square(x).mean(-1, keepdims=True)
        if norm.kind == "layer":
            mean = x.mean(-1, keepdims=True)
            x, variance = x - mean, jnp.maximum(0, variance - jnp.square(mean))
        factor = jax.lax.rsqrt(variance + norm.epsilon) * norm.scale_D
        return (x * factor + norm.bias_D).astype(dtype)


def reference(
    x_RLD: Array, branch: Branch | None, norm: Norm, dtype: DTypeLike, carry: Carry
) -> tuple[Array | None, Array]:
    """Adds the branch to `x`, and returns the new residual stream and the norm of the sum."""
    sum_RLD = add(x_RLD, branch)
    return carried(carry, sum_RLD, normalize(sum_RLD, norm, dtype))


def carried(carry: Carry, sum_RLD: Array, normed_RLD: Array) -> tuple[Array | None, Array]:
    return {"sum": sum_RLD, "normed": normed_RLD, None: None}[carry], normed_RLD
