"""Parses the names of data sets, and chooses the files and rows of a split or its slice.

A name is tfds:NAME[/CONFIG][:VERSION][#SPLIT], or hf:OWNER/NAME with the same endings.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bertjax.errors import UserError, suggestion
from bertjax.io import files

TFDS_RECORDS = ("dataset_info.json", "features.json")

_WORD = r"\w[\w.+-]*"
_FORMS = {
    "tfds": (
        rf"(\w+)(?:/({_WORD}))?(?::([\d*.]+))?(?:#(.+))?",
        "tfds:NAME[/CONFIG][:VERSION][#SPLIT], as in tfds:glue/mrpc, or only a built folder",
    ),
    "hf": (
        rf"({_WORD}/{_WORD})(?:/({_WORD}))?(?::(\w[\w./-]*))?(?:#(.+))?",
        "hf:OWNER/NAME[/CONFIG][:REVISION][#SPLIT], as in hf:nyu-mll/glue/mrpc",
    ),
}
_END = r"-?\d+(?:%|shard)?"
_SLICE = re.compile(rf"([\w.-]+)(?:\[({_END})?:({_END})?\])?")


@dataclass(frozen=True)
class Address:
    """A data set's name, parsed."""

    catalogue: str
    """tfds or hf."""
    name: str
    config: str | None = None
    version: str | None = None
    """For hf, a branch, a tag or a commit."""
    split: str | None = None
    """A split's name, perhaps with a slice, or several joined by +."""
    is_folder: bool = False
    """Whether the name is the path of a folder that TFDS built."""

    def __str__(self) -> str:
        start = self.name if self.is_folder else f"{self.catalogue}:{self.name}"
        separated = zip("/:#", (self.config, self.version, self.split), strict=True)
        return start + "".join(sign + part for sign, part in separated if part)


def find_address(entry: str) -> Address | None:
    """Returns the data set that an entry of --data names, or None for an ordinary path."""
    catalogue, colon, rest = entry.partition(":")
    if colon and catalogue in _FORMS:
        pattern, form = _FORMS[catalogue]
        if not (match := re.fullmatch(pattern, rest)):
            raise UserError(f"{entry} is not a data set's name. Give {form}.")
        return Address(catalogue, match[1], match[2], match[3], match[4])
    folder, _, split = entry.rpartition("#")
    for name, part in ((entry, ""), (folder, split)):
        if name and is_built(files.any_path(name)):
            return Address("tfds", name, split=part or None, is_folder=True)
    return None


def is_built(folder: Path) -> bool:
    # Unlike pathlib's, this one takes an unreadable folder or an overlong name for a no.
    exists = (lambda path: path.exists()) if files.is_remote(folder) else os.path.isfile
    return all(exists(folder / name) for name in TFDS_RECORDS)


@dataclass(frozen=True)
class DataFile:
    """One file of a data set, or some of its rows. Making one reads none of it."""

    catalogue: str
    home: str
    """The built folder, or the Hub's OWNER/NAME@COMMIT."""
    file: str
    size: int
    """The size in bytes. For TFDS, it is estimated from the split's."""
    stamp: str
    """The Hub's hash of the file, or a hash of TFDS's record of the data set."""
    rows: int | None = None
    """The number of rows in the whole file, if they have been counted."""
    part: tuple[int, int] | None = None
    """The first row to read and the one after the last, unless all are read."""

    @property
    def span(self) -> tuple[int, int]:
        """The rows to read, once they have been counted."""
        return self.part or (0, self.rows or 0)

    @property
    def path(self) -> str:
        return "hf://datasets/" * (self.catalogue == "hf") + f"{self.home}/{self.file}"

    @property
    def name(self) -> str:
        return self.path + ("[{}:{}]".format(*self.part) if self.part else "")


@dataclass(frozen=True)
class Listing:
    """A data set's files by split."""

    splits: Mapping[str, Sequence[DataFile]]
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The classes' names, for each column of class numbers."""


def with_split(address: Address, listing: Listing, usual: str) -> Address:
    """Returns the address with the `usual` split, unless it names one."""
    if address.split or usual in listing.splits:
        return replace(address, split=address.split or usual)
    raise UserError(f"{address} has no {usual} split. {other_splits(address, listing)}")


def other_splits(address: Address, listing: Listing) -> str:
    names = list(listing.splits)
    remedy = f"Name one of {', '.join(names)}, as in {replace(address, split=names[0])}."
    if any(name.startswith("partial-") for name in names):
        remedy += " Of a partial split, the Hub has converted only the start to Parquet."
    return remedy


def choose(address: Address, listing: Listing, count: Callable[[DataFile], int]) -> list[DataFile]:
    """Returns the files of the address's split or slice.

    `count` gives a file's rows, and is called only for a slice that needs them.
    """
    chosen: list[DataFile] = []
    for term in (address.split or "").split("+"):
        if not (match := _SLICE.fullmatch(term.strip())):
            raise UserError(
                f"Cannot read the split of {address}. Give one such as train, train[:1000], "
                "train[10%:20%], train[:8shard] or train+test."
            )
        name, *ends = match.groups()
        if name not in listing.splits:
            raise UserError(f"{address} has no split {name}. {suggestion(name, listing.splits)}")
        data_files = listing.splits[name]
        if all(end is None or end.endswith("shard") for end in ends):
            first, last = (int(end.removesuffix("shard")) if end else None for end in ends)
            chosen += data_files[first:last]
        else:
            counted = [s if s.rows is not None else replace(s, rows=count(s)) for s in data_files]
            chosen += _rows(counted, ends, address)
    if not (chosen := [file for file in chosen if file.rows != 0]):
        raise UserError(f"{address} holds no examples. Give another split, or a wider slice.")
    return chosen


def _rows(
    data_files: Sequence[DataFile], ends: Sequence[str | None], address: Address
) -> Iterator[DataFile]:
    counts = [file.rows or 0 for file in data_files]
    wanted = range(sum(counts))[slice(*(_row(end, sum(counts), address) for end in ends))]
    before = 0
    for file, rows in zip(data_files, counts, strict=True):
        start, stop = max(0, wanted.start - before), min(rows, wanted.stop - before)
        if stop - start == rows:
            yield file
        elif start < stop:
            yield replace(file, part=(start, stop), size=1 + file.size * (stop - start) // rows)
        before += rows


def _row(end: str | None, total: int, address: Address) -> int | None:
    if end is None:
        return None
    if end.endswith("shard"):
        raise UserError(f"{address} mixes shards with rows. Give both ends in shards, or neither.")
    if not end.endswith("%"):
        return int(end)
    if abs(percent := int(end[:-1])) > 100:
        raise UserError(f"{address} goes past 100%. Give a narrower slice.")
    # To the nearest row, as TFDS and the Hub's own library round.
    row = round(percent * total / 100)
    return total + row if percent < 0 else row
