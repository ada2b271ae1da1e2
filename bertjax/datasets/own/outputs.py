"""Predictions written beside their inputs, a row at a time."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertjax import files
from bertjax.data import decoding
from bertjax.data.catalogues.addresses import find_address
from bertjax.datasets.own.inputs import Inputs, Row
from bertjax.datasets.tables import writers
from bertjax.datasets.text_files import source_of
from bertjax.errors import UserError

Fields = Mapping[str, type | tuple[str, ...]]
"""Each result's type or, for a dict with a number for each label, the labels."""
Result = Mapping[str, Any] | None

_ARROW = {int: "int64", float: "float64", bool: "bool"}


@dataclass(frozen=True)
class Outputs:
    write: Callable[[Row, Result], None]


def merged(row: Row, result: Result, columns: Iterable[str] = ()) -> dict[str, Any]:
    """The row's values, the result's and `error`, fit for JSON.

    Give the input's `columns` so that a result has one name in all rows, whatever keys they have.
    """
    added = {**(result or {}), "error": row.problem}
    names = _free_names(added, (*columns, *row.values))
    return writers.plain({**row.values, **dict(zip(names, added.values(), strict=True))})


@contextlib.contextmanager
def open_outputs(path: str, inputs: Inputs, fields: Fields, overwrite: bool) -> Iterator[Outputs]:
    """The file appears only if the block ends without an error."""
    target, form, zipped = _target(path, inputs, overwrite)
    # A spreadsheet that saved the input with a byte-order mark needs one to read UTF-8.
    head = b"" if find_address(inputs.path) else decoding.read_head(source_of(inputs.path), 4)
    marked = bool(decoding.marked_encoding(head))
    # A slot is a result's name and, if it is one of a dict's, its label.
    slots = [
        (name, label)
        for name, kind in fields.items()
        for label in (kind if isinstance(kind, tuple) and form != "jsonl" else [None])
    ]
    wanted = [name if label is None else f"{_singular(name)}_{label}" for name, label in slots]
    names = _free_names([*wanted, "error"], inputs.columns)
    types = {name: inputs.types.get(name) for name in inputs.columns} | dict.fromkeys(names)
    for column, (name, label) in zip(names, slots, strict=False):
        types[column] = _ARROW.get(fields[name] if label is None else float)  # type: ignore[arg-type]

    def values(row: Row, result: Result) -> dict[str, Any]:
        added = [(result or {}).get(name) for name, _ in slots]
        added = [
            value if label is None or value is None else value.get(label)
            for value, (_, label) in zip(added, slots, strict=True)
        ]
        return {**row.values, **dict(zip(names, (*added, row.problem), strict=True))}

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(files.output_file(target, overwrite))
        write = stack.enter_context(writers.open_writer(file, form, zipped, types, marked))
        yield Outputs(lambda row, result: write(values(row, result)))


def _target(path: str, inputs: Inputs, overwrite: bool) -> tuple[Path, str, bool]:
    target = files.local_path(path)
    match = re.search(r"\.(?:(csv|tsv|jsonl)(\.gz)?|parquet)$", target.name.lower())
    if not match:
        raise UserError(
            f"Cannot tell what format to write {path} in. End its name with .csv, .tsv or .jsonl "
            "(each perhaps with .gz), or with .parquet."
        )
    files.check_output_file(target, overwrite, [inputs.path])
    return target, match[1] or "parquet", bool(match[2])


def _singular(name: str) -> str:
    return re.sub("ies$", "y", name).removesuffix("s")


def _free_names(names: Iterable[str], columns: Iterable[str]) -> list[str]:
    """Case is ignored, as spreadsheets and databases ignore it."""
    taken = {column.casefold() for column in columns}
    free: list[str] = []
    for name in names:
        prefix = "prediction_" if name == "error" else "predicted_"
        while name.casefold() in taken or name in free:
            name = prefix + name
        free.append(name)
    return free
