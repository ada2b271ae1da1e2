"""The last step of the dropout hash, bit for bit as kernels/dropout.py computes it."""

import triton
import triton.language as tl

from bertjax.kernels import dropout

FIRST, SECOND = tl.constexpr(int(dropout.FIRST)), tl.constexpr(int(dropout.SECOND))


@triton.jit
def kept(left: tl.tensor, right: tl.tensor, threshold: tl.constexpr) -> tl.tensor:
    """The mask for each pair of an element of `left` and one of `right`."""
    bits = (left[:, None] ^ right[None, :]) * FIRST
    bits = (bits ^ (bits >> 15)) * SECOND
    return bits >= threshold
