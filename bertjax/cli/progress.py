"""A running count on a terminal, for work whose size is not known beforehand."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from bertjax.terminal import console

T = TypeVar("T")


def counted(items: Iterable[T], unit: str) -> Iterator[T]:
    if not console.is_terminal:
        yield from items
        return
    with console.status("compiling") as status:
        for count, item in enumerate(items, 1):
            status.update(f"{count:,} {unit}")
            yield item
