"""Plans where each sequence lies in a batch, from lengths alone, the same on every host."""

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

BUCKET_GROWTH = 1.125
TABLE_MULTIPLE = 8
MOST_SHAPES = 8


@dataclass(frozen=True)
class Layout:
    length: int
    """Tokens in a row."""
    shards: int = 1
    """Parts that each micro-batch's rows are shared out in."""
    accumulation: int = 1
    pack: bool = True
    shape_cost: float = math.inf
    """The rows that one more shape must save in the mean step, to be worth compiling."""


class Shape(NamedTuple):
    """The room in one shard of one micro-batch."""

    rows: int
    slots: dict[str, int]


class Plan(NamedTuple):
    """Each sequence's place, and the room that this takes."""

    micro: np.ndarray
    shard: np.ndarray
    row: np.ndarray
    """Counted within the shard."""
    offset: np.ndarray
    needs: Shape
    most_rows: int
    """The rows that a shard would need with no packing."""


def plan(
    lengths: np.ndarray, owner: np.ndarray, slots: Mapping[str, np.ndarray], layout: Layout
) -> Plan:
    """An example's sequences stay in one micro-batch. Nothing is dropped or put off."""
    if not 0 < lengths.min() <= lengths.max() <= layout.length:
        raise ValueError(
            f"Sequences of {lengths.min()} to {lengths.max()} tokens do not suit rows of "
            f"{layout.length}."
        )
    # Dealing examples out by size gives each micro-batch about the same work.
    by_size = np.argsort(-np.bincount(owner, lengths), kind="stable")
    micro = (np.argsort(by_size) % layout.accumulation)[owner]
    row, offset = np.zeros_like(micro), np.zeros_like(micro)
    for number in range(layout.accumulation):
        members = np.flatnonzero(micro == number)
        if layout.pack:
            row[members], offset[members] = best_fit(lengths[members], layout.length)
        else:
            row[members] = np.arange(len(members))
    row, shard = np.divmod(row, layout.shards)
    group = micro * layout.shards + shard
    needs = {name: int(np.bincount(group, counts).max()) for name, counts in slots.items()}
    most_rows = -(-int(np.bincount(micro).max()) // layout.shards)
    return Plan(micro, shard, row, offset, Shape(int(row.max()) + 1, needs), most_rows)


def best_fit(lengths: np.ndarray, capacity: int) -> tuple[list[int], list[int]]:
    """Each sequence's row and offset: longest first, into the fullest row that has room."""
    sizes = lengths.tolist()
    rows, offsets = [0] * len(sizes), [0] * len(sizes)
    spaces: list[tuple[int, int]] = []
    for index in np.argsort(-lengths, kind="stable").tolist():
        at = bisect.bisect_left(spaces, (sizes[index], 0))
        space, row = spaces.pop(at) if at < len(spaces) else (capacity, len(spaces))
        rows[index], offsets[index] = row, capacity - space
        bisect.insort(spaces, (space - sizes[index], row))
    return rows, offsets


def usual_shapes(plans: Iterable[Plan], cost: float = math.inf) -> list[Shape]:
    """By ascending rows. The last holds every one of a sample of steps, and nearly every other.
    Each of the others saves that sample's mean step more than `cost` rows."""
    needs, most_rows = zip(*((plan.needs, plan.most_rows) for plan in plans), strict=True)
    needed = [shape.rows for shape in needs]

    def room(values: list[int], deviations: int) -> int:
        return max(1, *values, round(np.mean(values) + deviations * np.std(values)))

    def spent(*counts: int) -> float:
        return sum(min(count for count in counts if count >= rows) for rows in needed) / len(needed)

    # Spare rows cost far more than spare slots.
    counts = [min(room(needed, 3), max(most_rows))]
    while len(counts) < MOST_SHAPES:
        best = min(sorted(set(needed)), key=lambda rows: spent(*counts, rows))
        if spent(*counts) - spent(*counts, best) <= cost:
            break
        counts.append(best)
    slots = {name: room([shape.slots[name] for shape in needs], 4) for name in needs[0].slots}
    slots = {name: -(-size // TABLE_MULTIPLE) * TABLE_MULTIPLE for name, size in slots.items()}
    return [Shape(rows, slots) for rows in sorted(counts)]


def bucket(usual: Sequence[Shape], needs: Shape, most_rows: int) -> Shape:
    """The first shape that is large enough, of the usual ones and then of a fixed ladder."""

    def holds(shape: Shape) -> bool:
        return needs.rows <= shape.rows and all(needs.slots[k] <= n for k, n in shape.slots.items())

    shape = next(filter(holds, usual), usual[-1])
    while not holds(shape):
        shape = next_rung(shape, most_rows)
    return shape


def next_rung(shape: Shape, most_rows: int) -> Shape:
    rows = min(math.ceil(shape.rows * BUCKET_GROWTH), max(shape.rows, most_rows))
    return Shape(rows, {k: math.ceil(size * BUCKET_GROWTH) for k, size in shape.slots.items()})
