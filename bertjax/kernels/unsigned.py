"""The product of uint8 and int8 matrices, which is the one that x86's VNNI instructions compute.

With them, XLA's kernel for it is up to four times as fast as that for two int8 matrices. JAX's own
product would first widen both operands, so this is a primitive of its own.
"""

import functools
import math
import time
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

OFFSET = 128
"""What is added to an int8 value to make it unsigned."""


def flipped(x: Array) -> Array:
    """Returns int8 values in uint8, with the offset added, or undoes that."""
    if x.dtype == jnp.uint8:
        return jax.lax.bitcast_convert_type(x ^ jnp.uint8(OFFSET), jnp.int8)
    return jax.lax.bitcast_convert_type(x, jnp.uint8) ^ jnp.uint8(OFFSET)


def product(unsigned_AI: Array, signed_BI: Array) -> Array:
    """Returns `unsigned @ signed.T` in int32. It is only for one CPU, and has no gradient."""
    return _primitive.bind(unsigned_AI, signed_BI)


def _lower(context: Any, left: Any, right: Any) -> list[Any]:
    numbers = stablehlo.DotDimensionNumbers.get([], [], [1], [1])
    result = ir.RankedTensorType.get(context.avals_out[0].shape, ir.IntegerType.get_signless(32))
    return [stablehlo.dot_general(result, left, right, numbers)]


_primitive = Primitive("unsigned_product")
_primitive.def_abstract_eval(lambda a, b: a.update(shape=(a.shape[0], b.shape[0]), dtype=jnp.int32))
_primitive.def_impl(jax.jit(product))
mlir.register_lowering(_primitive, _lower)


@functools.cache
def is_quicker() -> bool:
    """Times this product against the signed one, since that depends on the processor and on XLA's
    version. Both give the same integers, so the choice changes no result."""
    signed = jnp.ones((256, 1024), jnp.int8)

    def seconds(function: Any, left: Array) -> float:
        best, compiled = math.inf, jax.jit(function)
        for _ in range(10):
            started = time.perf_counter()
            compiled(left, signed).block_until_ready()
            best = min(best, time.perf_counter() - started)
        return best

    usual = functools.partial(jnp.einsum, "ai,bi->ab", preferred_element_type=jnp.int32)
    return seconds(product, flipped(signed)) < seconds(usual, signed)
