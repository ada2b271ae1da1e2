"""One form for a table, whatever file it came from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Record(NamedTuple):
    number: int
    """The line that it starts on, or its place among the rows, from 1."""
    values: dict[str, Any]
    problem: str | None = None
    """What is wrong with it and the remedy, worded to follow its place."""


@dataclass(frozen=True)
class Table:
    path: str
    columns: tuple[str, ...]
    records: Callable[[], Iterator[Record]]
    """Each call reads from the start."""
    unit: str = "line"
    named: bool = True
    """Whether the file names its columns."""
    types: Mapping[str, Any] = field(default_factory=dict)
    """Arrow types, or their names, for the columns that are not to be written as text."""
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names that the file itself gives to a column's class numbers."""
    notes: dict[str, str] = field(default_factory=dict)
    """What was unusual, by subject. Reading the records to the end may add to it."""

    def place(self, record: Record) -> str:
        return f"{self.path}, {self.unit} {record.number:,}"


def unique_names(names: Sequence[str]) -> tuple[str, ...]:
    """A name for every column, so that none hides another."""
    unique: list[str] = []
    for number, given in enumerate(names, 1):
        name = given.strip() or f"column_{number}"
        while name in unique:
            name += "_"
        unique.append(name)
    return tuple(unique)
