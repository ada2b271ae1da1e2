"""From --task and a path to data sets, whether of a named benchmark or the user's own."""

import dataclasses
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from bertjax.config import Kind, Reading
from bertjax.errors import UserError, did_you_mean
from bertjax.io import buckets, files
from bertjax.io.catalogue_rows import labelled_rows, open_catalogued
from bertjax.io.catalogues import Address, Listing, find_address, other_splits
from bertjax.io.cells import Table, TableRow
from bertjax.io.sources import list_splits
from bertjax.labelled import benchmark_readers, benchmarks
from bertjax.labelled.benchmark import Benchmark, Part, Split, looked_for
from bertjax.labelled.benchmarks import BENCHMARKS, find_benchmark, read_split
from bertjax.labelled.columns import UNKNOWN
from bertjax.labelled.items import Dataset, Item
from bertjax.labelled.user_files import SPLIT_NAMES, read_catalogued, read_own

# MERGED: A split of a TFDS or Hub data set, as a named benchmark's or as one of the user's own.

logger = logging.getLogger(__name__)


def read_kind(
    address: Address, kind: Kind, split: Split, reading: Reading, like: Reading
) -> list[Dataset]:
    """One data set, or none if the split is not there."""
    listing = list_splits(address)
    if not (name := address.split or _find(address, listing, split)):
        return []
    table = open_catalogued(replace(address, split=name), listing)
    return [read_catalogued(table, kind, reading, like)]


def read_benchmark(address: Address, benchmark: Benchmark, split: Split) -> list[Dataset]:
    """One data set for each official part that is there."""
    listing, parts = list_splits(address), benchmark.splits.get(split, ())
    found: dict[str, Part | None] = {}
    if not address.split:
        found = {name: p for p in parts if p.name and (name := _exactly(listing, p.name))}
    if not found and (name := address.split or _find(address, listing, split)):
        found = {name: None}
    datasets = []
    for name, part in found.items():
        table = open_catalogued(replace(address, split=name), listing)
        title = part.name if part else table.path
        sizes = [each.size for each in ([part] if part else parts) if each.size]
        items = _items(benchmark, table)
        datasets += benchmarks.checked_sets(benchmark, items, table.path, title, split, sizes, None)
    return datasets


def lacks_split(address: Address, split: Split) -> UserError:
    return UserError(f"{address} has no {split} set. {other_splits(address, list_splits(address))}")


def _exactly(listing: Listing, name: str) -> str | None:
    """dev_matched may be called validation_matched."""
    split, mark, part = name.partition("_")
    spellings = [each + mark + part for each in SPLIT_NAMES.get(split, split).split("|")]
    return next((each for each in spellings if each in listing.splits), None)


def _find(address: Address, listing: Listing, split: Split) -> str | None:
    if name := _exactly(listing, split):
        return name
    alike = [name for name in listing.splits if re.match(rf"({SPLIT_NAMES[split]})[._-]", name)]
    if len(alike) > 1:
        raise UserError(
            f"{address} has several {split} sets ({', '.join(alike)}). Give the one to use, as in "
            f"{replace(address, split=alike[0])}."
        )
    return next(iter(alike), None)


def _items(benchmark: Benchmark, table: Table) -> list[Item]:
    if benchmark.reader is not benchmark_readers.read_rows:
        if benchmark.document_context:
            logger.warning(
                "%s marks no documents, so each sentence is read alone, and scores will be lower "
                "than with the original files.",
                table.path,
            )
        return list(read_catalogued(table, benchmark.kind, Reading(), UNKNOWN).items)
    label = benchmark_readers.label_column(benchmark, table)
    labelled = labelled_rows(table, label)
    names = table.class_names.get(label, ()) if benchmark.kind == "classify" else ()

    def cells(record: TableRow) -> dict[str, str]:
        value = record.values.get(label) if labelled else None
        if isinstance(value, int) and 0 <= value < len(names):
            value = names[value]
        return benchmark_readers.as_cells(
            {**record.values, label: value}, benchmark.columns, table.place(record)
        )

    records = ((record.number, cells(record)) for record in (labelled or table).rows())
    return benchmark_readers.items_of(benchmark, records, table.path, table.path, "row")


_ALSO_CALLED = {"ner": "tag", "pos": "tag", "qa": "span", "sentiment": "classify"}


@dataclass(frozen=True)
class Subject:
    """What --task names."""

    kind: Kind
    benchmark: Benchmark | None = None

    @property
    def name(self) -> str:
        return self.benchmark.name if self.benchmark else self.kind


def find_subject(name: str) -> Subject:
    for kind in get_args(Kind):
        if name.lower() == kind:
            return Subject(kind)
    if benchmark := find_benchmark(name):
        return Subject(benchmark.kind, benchmark)
    choices = (
        f"For your own files, give one of {', '.join(get_args(Kind))}. The benchmarks are "
        f"{', '.join(BENCHMARKS)}."
    )
    if not name:
        raise UserError(f"No --task was given. {choices}")
    nearest = did_you_mean(_ALSO_CALLED.get(name.lower(), name), [*get_args(Kind), *BENCHMARKS])
    raise UserError(f"There is no task {name}. {nearest}".rstrip() + f"\n{choices}")


def open_split(
    subject: Subject,
    path: str,
    split: Split,
    reading: Reading,
    language: str | None = None,
    like: Reading = UNKNOWN,
) -> list[Dataset]:
    """`path` is the split's own file, or a folder or a data set, which may lack the split."""
    address = find_address(path)
    if not address and not files.any_path(path).exists():
        raise UserError(f"{path} does not exist.")
    if subject.benchmark:
        for field in dataclasses.fields(Reading):
            if field.name != "encoding" and getattr(reading, field.name) != field.default:
                raise UserError(
                    f"--{field.name.replace('_', '-')} is for your own files, and {subject.name} "
                    f"has a fixed layout. Leave it out, or give --task {subject.kind}."
                )
    if address:
        if language:
            raise UserError(f"In {address}, the config chooses the language. Leave out --language.")
        if subject.benchmark:
            return read_benchmark(address, subject.benchmark, split)
        return read_kind(address, subject.kind, split, reading, like)
    if files.is_remote(path):
        path = str(buckets.local_copy(files.any_path(path)))
    if subject.benchmark:
        return read_split(subject.benchmark, path, split, reading.encoding, language)
    if language:
        raise UserError("--language is for a benchmark in several languages. Leave it out.")
    if not is_one_set(subject, path):
        found = _named(files.local_path(path), split)
        if len(found) > 1:
            names = ", ".join(file.name for file in found)
            raise UserError(f"{path} has several {split} files ({names}). Give the one to use.")
        return [read_own(str(file), subject.kind, reading, like) for file in found]
    return [read_own(path, subject.kind, reading, like)]


def is_one_set(subject: Subject, path: str) -> bool:
    """Whether a path is one split, and so holds no other. A folder of plain texts is, for lm."""
    if address := find_address(path):
        return address.split is not None
    place = files.any_path(path)
    if not place.is_dir():
        return True
    return subject.kind == "lm" and not any(_named(place, split) for split in SPLIT_NAMES)


def no_such_split(subject: Subject, path: str, split: Split) -> UserError:
    if address := find_address(path):
        return lacks_split(address, split)
    names = (
        looked_for(subject.benchmark, split) if subject.benchmark else f"{split}.csv or the like"
    )
    return UserError(f"{path} has no {split} set for {subject.name}: no {names}. Give its file.")


def require_labels(dataset: Dataset, remedy: str) -> None:
    if not dataset.items:
        raise UserError(f"{dataset.name} has no examples.")
    if not is_labelled(dataset):
        place = next(item.place for item in dataset.items if item.label is None)
        raise UserError(f"{place} has no label. {remedy}")


def is_labelled(dataset: Dataset) -> bool:
    return dataset.kind == "lm" or all(item.label is not None for item in dataset.items)


def _named(folder: Path, split: str) -> list[Path]:
    pattern = re.compile(rf"({SPLIT_NAMES[split]})([._-].*)?", re.IGNORECASE)
    return sorted(file for file in folder.glob("*") if pattern.fullmatch(file.name))
