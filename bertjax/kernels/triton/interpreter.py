"""Runs a Triton kernel on NumPy arrays, and refuses any access outside them.

Triton's public switch, TRITON_INTERPRET, holds for a whole process and needs PyTorch's tensors.
So this file drives the same interpreter through its private API, which the pinned version fixes.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from ml_dtypes import bfloat16
from triton.runtime import interpreter as private

TYPES = {"float32": tl.float32, "bfloat16": tl.bfloat16, "int32": tl.int32, "uint32": tl.uint32}
# The interpreter replaces triton.language's functions, and each device calls from its own thread.
_LOCK = threading.Lock()


def interpret(
    kernel: Any, settings: Any, programs: int, shapes: Sequence[Any], in_place: bool, *given: Any
) -> list[np.ndarray]:
    inputs = [np.asarray(x).copy() for x in given]
    # An element that no program writes shows as NaN.
    outputs = [np.full(shape.shape, np.nan, shape.dtype) for shape in shapes]
    if in_place:
        outputs[0] = inputs[0]
    builder = private.interpreter_builder
    with _LOCK, _interpreting(kernel, inputs, outputs), np.errstate(all="ignore"):
        pointers = [_pointer(array) for array in (*inputs, *outputs)]
        builder.set_grid_dim(programs, 1, 1)
        for program in range(programs):
            builder.set_grid_idx(program, 0, 0)
            kernel(*pointers, settings)
    return outputs


def _pointer(array: np.ndarray) -> tl.tensor:
    kind = tl.pointer_type(TYPES[array.dtype.name])
    handle = private.TensorHandle(np.array([array.ctypes.data], np.uint64), kind)
    return tl.tensor(handle, kind)


@functools.cache
def _rewritten(function: Any) -> Any:
    return private.InterpretedFunction(function).rewrite()


@contextlib.contextmanager
def _interpreting(
    kernel: Any, inputs: list[np.ndarray], outputs: list[np.ndarray]
) -> Iterator[None]:
    builder = private.interpreter_builder
    load, store = builder.create_masked_load, builder.create_masked_store
    cast, dot = builder.cast_impl, builder.create_dot

    def checked_load(pointers: Any, mask: Any, *rest: Any) -> Any:
        _check_bounds(kernel, "reads", pointers.data[mask.data.astype(bool)], inputs)
        return load(pointers, mask, *rest)

    def checked_store(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        _check_bounds(kernel, "writes", pointers.data[mask.data.astype(bool)], outputs)
        return store(pointers, value, mask, *rest)

    # The interpreter holds bfloat16 as integers, which it multiplies as such and never rounds.
    def rounding_cast(x: Any, to: Any) -> Any:
        if x.dtype.scalar == tl.bfloat16:
            x = private.TensorHandle(x.data.view(bfloat16).astype(np.float32), tl.float32)
        if to.scalar == tl.bfloat16:
            return private.TensorHandle(x.data.astype(bfloat16).view(np.uint16), tl.bfloat16)
        return cast(x, to)

    def widening_dot(left: Any, right: Any, *rest: Any) -> Any:
        return dot(rounding_cast(left, tl.float32), rounding_cast(right, tl.float32), *rest)

    def call(function: Any, *arguments: Any, **options: Any) -> Any:
        return _rewritten(function.fn)(*arguments, **options)

    replaced = {
        "create_masked_load": checked_load,
        "create_masked_store": checked_store,
        "cast_impl": rounding_cast,
        "create_dot": widening_dot,
        # Its search for integer overflow takes most of the time, and the hash overflows by design.
        "options": private.InterpreterOptions(sanitize_overflow=False),
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(builder, **replaced))
        stack.enter_context(mock.patch.object(triton.JITFunction, "__call__", call))
        for function in (kernel, tl.sum):  # One sees triton.language, and the other its core.
            stack.callback(private._patch_lang(function.fn).restore)
        # The interpreter's version takes int() of a 1-D array, which NumPy 2.4 refuses.
        stack.enter_context(
            mock.patch.object(tl.tensor, "__index__", lambda x: x.handle.data.item())
        )
        yield


def _check_bounds(kernel: Any, verb: str, addresses: np.ndarray, arrays: list[np.ndarray]) -> None:
    if not addresses.size:
        return
    low, high = int(addresses.min()), int(addresses.max())
    if not any(x.ctypes.data <= low and high < x.ctypes.data + x.nbytes for x in arrays):
        raise IndexError(f"The kernel {kernel.__name__} {verb} out of bounds.")
