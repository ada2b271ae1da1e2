"""Weights that are laid out once for inference, in floating point or int8, and their product.

XLA's product on a CPU repacks its right operand at every call, and streams its left one. Decoding
has few rows, so there the weights go on the left, which needs a row of them for each output.

A name's suffix gives its array's shape: N rows, I inputs, O outputs.
"""

import functools
import math
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from bertjax.kernels import unsigned

# With more rows than this, repacking the weights repays itself.
_FEW_ROWS = 128
# Up to here, an int8 product is quicker with the weights on the right, since they pack quickly.
_FEW_INT8_ROWS = 4
# With more rows than this, the unsigned product takes the weights on the right.
_FEW_UNSIGNED_ROWS = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """A dense layer's kernel, with a row for each output."""

    weights_OI: Array
    inputs: tuple[int, ...] = field(metadata={"static": True})
    """The shapes of the kernel's input and output axes."""
    outputs: tuple[int, ...] = field(metadata={"static": True})
    scales_O: Array | None = None
    """In int8, what one unit of each row is worth."""
    spreads_I: Array | None = None
    means_I: Array | None = None
    """For `quantized_table`: each column's mean, and its largest distance from that."""
    sums_O: Array | None = None
    """For `as_unsigned`: each row's sum, before the offset."""

    def astype(self, dtype: DTypeLike) -> "Matrix":
        is_int8 = self.scales_O is not None
        return self if is_int8 else replace(self, weights_OI=self.weights_OI.astype(dtype))


def is_matrix(node: object) -> bool:
    return isinstance(node, Matrix)


def _rounded(x_NI: Array) -> tuple[Array, Array]:
    """Returns each row in int8, and its scale. A row that is not finite gets such a scale."""
    scales_N1 = jnp.maximum(jnp.abs(x_NI).max(-1, keepdims=True), 1e-30) / 127
    return jnp.round(x_NI / scales_N1).astype(jnp.int8), scales_N1[:, 0]


@functools.partial(jax.jit, static_argnums=(1, 2))
def laid_out(kernel: Array, axes: int, int8: bool) -> Matrix:
    """Lays out a kernel whose first `axes` axes are its inputs."""
    inputs, outputs = kernel.shape[:axes], kernel.shape[axes:]
    weights_OI = kernel.reshape(math.prod(inputs), -1).T
    if not int8:
        return Matrix(weights_OI, inputs, outputs)
    weights_OI, scales_O = _rounded(weights_OI)
    return Matrix(weights_OI, inputs, outputs, scales_O)


@jax.jit
def as_unsigned(matrix: Matrix) -> Matrix:
    """Returns an int8 matrix in the form that `unsigned.product` reads."""
    sums_O = matrix.weights_OI.sum(1, jnp.int32)
    return replace(matrix, weights_OI=unsigned.flipped(matrix.weights_OI), sums_O=sums_O)


@jax.jit
def as_kernel(matrix: Matrix) -> Array:
    """Undoes `laid_out`, but for any rounding."""
    weights_OI = matrix.weights_OI if matrix.sums_O is None else unsigned.flipped(matrix.weights_OI)
    if matrix.scales_O is not None:
        weights_OI = weights_OI * matrix.scales_O[:, None]
    return weights_OI.T.reshape(matrix.inputs + matrix.outputs)


@jax.jit
def quantized_table(table_OI: Array) -> Matrix:
    """Returns an output table in int8, with its columns centred and brought to one range.

    A few of GPT-2's last features are a hundred times the others, and meet narrow columns. Rounded
    as they stand, they would leave the others no precision, and the perplexity would quadruple.
    """
    means_I = table_OI.mean(0)
    spreads_I = jnp.maximum(jnp.maximum(table_OI.max(0) - means_I, means_I - table_OI.min(0)), 1e-9)
    weights_OI, scales_O = _rounded((table_OI - means_I) / spreads_I)
    return Matrix(weights_OI, table_OI.shape[1:], table_OI.shape[:1], scales_O, spreads_I, means_I)


def multiply(x: Array, matrix: Matrix, one_cpu: bool) -> Array:
    """Contracts the last axes of `x` with the matrix's inputs, in float32.

    In int8, each row of `x` is rounded by a scale of its own, so no text affects another.
    """
    x_NI = x.reshape(-1, matrix.weights_OI.shape[1])
    product = _cpu_product if one_cpu else _product
    if matrix.scales_O is None:
        y_NO = product(x_NI.astype(matrix.weights_OI.dtype), matrix.weights_OI)
    else:
        spread_NI = x_NI if matrix.spreads_I is None else x_NI * matrix.spreads_I
        rounded_NI, scales_N = _rounded(spread_NI)
        if matrix.sums_O is None:
            y_NO = product(rounded_NI, matrix.weights_OI)
        else:
            y_NO = _unsigned_product(rounded_NI, matrix.weights_OI, matrix.sums_O)
        y_NO = y_NO * (scales_N[:, None] * matrix.scales_O)
        if matrix.means_I is not None:
            y_NO += (x_NI * matrix.means_I).sum(-1, keepdims=True)
    return y_NO.reshape(*x.shape[: -len(matrix.inputs)], *matrix.outputs)


def _product(left: Array, right: Array) -> Array:
    wide = jnp.int32 if left.dtype == jnp.int8 else jnp.float32
    return jax.lax.dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=wide)


def _cpu_product(x_NI: Array, weights_OI: Array) -> Array:
    rows, is_float32 = len(x_NI), x_NI.dtype == jnp.float32
    if rows == 1 and not is_float32:
        # XLA has a fast kernel for a single row only in float32.
        two_NI = jax.lax.optimization_barrier(jnp.pad(x_NI, ((0, 1), (0, 0))))
        return jax.lax.optimization_barrier(_product(two_NI, weights_OI))[:1]
    if not (1 if is_float32 else _FEW_INT8_ROWS) < rows <= _FEW_ROWS:
        return _product(x_NI, weights_OI)
    # Otherwise the compiler would undo the transpose by swapping the operands.
    return by_rows(_product(weights_OI, x_NI)).T


def _unsigned_product(x_NI: Array, weights_OI: Array, sums_O: Array) -> Array:
    """Only the left operand can be unsigned. Its offset adds a multiple of the right one's sums."""
    rows = len(x_NI)
    if rows > _FEW_UNSIGNED_ROWS:
        y_NO = unsigned.product(by_rows(unsigned.flipped(x_NI)), unsigned.flipped(weights_OI))
        return by_rows(y_NO) - unsigned.OFFSET * sums_O
    padded_NI = by_rows(jnp.pad(x_NI, ((0, int(rows == 1)), (0, 0))))
    y_NO = by_rows(unsigned.product(weights_OI, padded_NI)).T[:rows]
    return y_NO - unsigned.OFFSET * x_NI.sum(1, jnp.int32, keepdims=True)


def by_rows(x: Array) -> Array:
    """Has the compiler store an array by rows, so that a transpose is a true copy. A CPU has no
    fast product for the other order."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)
