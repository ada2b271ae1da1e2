"""Chooses the length of packed rows. Short rows waste more room, and long ones more attention."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bertjax.data.packing import best_fit

PACKED_ROW = 128
"""What the fast attention kernels want, and enough for short texts to fill a row well."""


class Packed(NamedTuple):
    """Some sequences, by their numbers, in rows of one length."""

    length: int
    numbers: np.ndarray
    rows: np.ndarray
    offsets: np.ndarray


def apart(sizes: np.ndarray, bucket: Callable[[int], int]) -> list[Packed]:
    numbers = np.arange(len(sizes))
    return [Packed(bucket(int(sizes.max())), numbers, numbers, np.zeros_like(numbers))]


def together(
    sizes: np.ndarray, bucket: Callable[[int], int], hidden: int, worth_a_shape: float
) -> list[Packed]:
    """`bucket` rounds a length up to one that may be compiled. Only `worth_a_shape` tokens or more
    get rows of any length but the one that the longest sequence needs."""

    def packed(length: int, numbers: np.ndarray) -> Packed:
        return Packed(length, numbers, *np.array(best_fit(sizes[numbers], length)))

    def cost(plan: list[Packed]) -> int:
        # On a CPU, attention over about twice the hidden size costs as much as all the rest.
        return sum((p.rows.max() + 1) * p.length * (p.length + 2 * hidden) for p in plan)

    length = bucket(int(max(sizes.max(), min(sizes.sum(), PACKED_ROW))))
    whole = packed(length, np.arange(len(sizes)))
    plans = [[whole]]
    if sizes.sum() >= worth_a_shape:
        plans.append([packed(bucket(2 * length), whole.numbers)])
    for shorter in (PACKED_ROW, 2 * PACKED_ROW):
        free = ~np.isin(whole.rows, whole.rows[sizes > shorter])
        if sizes[free].sum() >= worth_a_shape and not free.all():
            stay, move = whole.numbers[~free], whole.numbers[free]
            plans.append([packed(length, stay), packed(shorter, move)])
    return min(plans, key=cost)
