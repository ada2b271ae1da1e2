"""Overlapping windows over a text that is longer than a model reads."""

from typing import NamedTuple


class Window(NamedTuple):
    """Tokens start to end are read, and the outputs of first to last are kept."""

    start: int
    end: int
    first: int
    last: int


def windows(count: int, size: int, stride: int, direction: str) -> list[Window]:
    """Windows that start `stride` apart and keep each token once, where it sees the most.

    A stride above the size would skip tokens, so it is capped.
    """
    stride = min(stride, size)
    starts = list(range(0, max(count - size, 0) + stride, stride))
    ends = [min(start + size, count) for start in starts]
    overlaps = zip(starts[1:], ends, strict=False)
    cuts = [
        {"left": end, "right": start}.get(direction, (start + end) // 2) for start, end in overlaps
    ]
    return list(map(Window, starts, ends, [0, *cuts], [*cuts, count]))
