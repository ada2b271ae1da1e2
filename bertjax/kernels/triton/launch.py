"""Launches a Triton kernel from JAX: compiled for a GPU, or interpreted on a CPU."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import triton.language as tl
from jax import Array
from jax.experimental.buffer_callback import buffer_callback


def launch(
    kernel: Any,
    inputs: Sequence[Array],
    outputs: Sequence[Any],
    settings: Any,
    *,
    programs: int,
    capability: int | None,
    warps: int,
    stages: int = 1,
    in_place: bool = False,
) -> list[Array]:
    """Runs `kernel(*inputs, *outputs, settings)`, and returns arrays shaped like `outputs`.

    `settings` is a frozen dataclass of constants, for which the kernel is compiled.
    `capability` is the GPU's, such as 90, or None to interpret. With `in_place`, the first output
    is written over the first input.
    """
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs]
    if capability is None:
        from bertjax.kernels.triton.interpreter import interpret

        def run(context: Any, buffers: list[Any], *given: Any) -> None:
            results = interpret(kernel, settings, programs, shapes, in_place, *given)
            for buffer, result in zip(buffers, results, strict=True):
                np.asarray(buffer)[...] = result

        # pure_callback copies its arguments on the devices' own threads, so a mesh would deadlock.
        return buffer_callback(run, shapes)(*inputs)

    from jax_triton import triton_call

    return triton_call(
        *inputs,
        kernel=kernel,
        out_shape=shapes,
        grid=(programs,),
        name=kernel.__name__,
        num_warps=warps,
        num_stages=stages,
        compute_capability=capability,
        input_output_aliases={0: 0} if in_place else None,
        S=type(settings)(**{name: tl.constexpr(x) for name, x in vars(settings).items()}),
    )
