"""Writes each row of a user's file with its result, for predict and generate."""

import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from bertjax.errors import UserError
from bertjax.io import files, table_writers
from bertjax.io.catalogues import find_address
from bertjax.labelled.inputs import InputRow, Inputs

log = logging.getLogger(__name__)

ROWS_TOGETHER, CHARACTERS_TOGETHER = 8192, 2**19
"""The most that is held in memory at once."""

Result = Mapping[str, Any] | None
"""A row's prediction, or None for a bad row."""
Fields = Mapping[str, type | tuple[str, ...]]
"""Each prediction field's type or, for a dict with a number for each label, the labels."""

_ARROW = {int: "int64", float: "float64", bool: "bool"}


def file_version(path: str) -> tuple[int, ...] | None:
    """What changes when a local file is written or replaced. None for any other input."""
    if not os.path.isfile(local := os.path.expanduser(path)):
        return None
    status = os.stat(local)
    return status.st_ino, status.st_size, status.st_mtime_ns


def unchanging(inputs: Inputs, version: tuple[int, ...] | None) -> Inputs:
    """Makes it an error if the input is no longer at `version` once some of its rows are read."""

    def check() -> None:
        if file_version(inputs.path) != version:
            raise UserError(
                f"{inputs.path} changed while it was being read, so the results would mix two "
                "versions or lack rows. Run the command again when nothing writes to it."
            )

    def rows() -> Iterator[InputRow]:
        try:
            for group in row_groups(inputs):
                check()
                yield from group
        except UserError:
            check()  # The change is the cause of whatever else went wrong.
            raise

    return dataclasses.replace(inputs, rows=rows)


def row_groups(inputs: Inputs) -> Iterator[list[InputRow]]:
    group: list[InputRow] = []
    size = 0
    for row in inputs:
        group.append(row)
        size += sum(len(str(cell)) for cell in row.values.values())
        if len(group) == ROWS_TOGETHER or size >= CHARACTERS_TOGETHER:
            yield group
            group, size = [], 0
    yield group


def report_bad_rows(bad: int, rows: int) -> None:
    if bad:
        log.warning(f"{bad:,} of the {rows:,} rows have an error in place of a result.")


def merged(row: InputRow, result: Result, columns: Iterable[str] = ()) -> dict[str, Any]:
    """The row's cells, the result's fields and `error`, in JSON's types.

    With the input's `columns`, a field has one name in all rows, whatever keys each row has.
    """
    added = {**(result or {}), "error": row.problem}
    names = _free_names(added, (*columns, *row.values))
    return table_writers.plain({**row.values, **dict(zip(names, added.values(), strict=True))})


@contextlib.contextmanager
def open_outputs(
    path: str, inputs: Inputs, fields: Fields, overwrite: bool
) -> Iterator[Callable[[InputRow, Result], None]]:
    """Gives a function that writes a row. The file appears only if the block raises no error."""
    target, form, zipped = table_writers.table_target(path, [inputs.path], overwrite)
    is_file = not find_address(inputs.path) and not files.any_path(inputs.path).is_dir()
    marked = is_file and table_writers.is_marked(inputs.path)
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

    def values(row: InputRow, result: Result) -> dict[str, Any]:
        added = [(result or {}).get(name) for name, _ in slots]
        added = [
            value if label is None or value is None else value.get(label)
            for value, (_, label) in zip(added, slots, strict=True)
        ]
        return {**row.values, **dict(zip(names, (*added, row.problem), strict=True))}

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(files.output_file(target, overwrite))
        write = stack.enter_context(table_writers.open_writer(file, form, zipped, types, marked))
        yield lambda row, result: write(values(row, result))


def _singular(name: str) -> str:
    return re.sub("ies$", "y", name).removesuffix("s")


def _free_names(names: Iterable[str], columns: Iterable[str]) -> list[str]:
    """The names, prefixed where a column has one. As in a spreadsheet, case is ignored."""
    taken = {column.casefold() for column in columns}
    free: list[str] = []
    for name in names:
        prefix = "prediction_" if name == "error" else "predicted_"
        while name.casefold() in taken or name in free:
            name = prefix + name
        free.append(name)
    return free
