"""Reads --group-column, whose rows stay together on one side of every split."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bertjax.config import Reading
from bertjax.errors import UserError
from bertjax.io import cells
from bertjax.io.column_names import key
from bertjax.io.tables import Table
from bertjax.labelled.prose import other_prose
from bertjax.labelled.schemas import Schema


class GroupColumn(NamedTuple):
    name: str
    is_needed: bool
    """Whether every row must have a group. In a file after the training file, none has to."""


def needs_groups(reading: Reading, like: Reading) -> bool:
    """Whether the flag asks more of this file than to follow the training file, `like`."""
    if reading.group_column is None or like.group_column is None:
        return reading.group_column is not None
    is_same = key(reading.group_column) == key(like.group_column)
    return not (is_same or reading.group_column.isdecimal())


def refuse_groups(reading: Reading, like: Reading, what: str) -> None:
    """Raises if groups are asked of a format that has no columns."""
    if needs_groups(reading, like):
        raise UserError(
            f"--group-column does not apply to {what}, and has no named columns. Leave it out, or "
            "give a table such as CSV or JSONL."
        )


def check_group(
    table: Table,
    schema: Schema,
    group: GroupColumn | None,
    texts: Sequence[str],
    labels: Sequence[str],
    are_chosen: bool,
) -> None:
    """Raises if the groups are the labels, or are prose that the user may expect to be read.

    `are_chosen` is whether a flag or the model's training has named the `texts`.
    """
    if group and group.name in labels:
        raise UserError(
            f"{group.name} cannot be both the group and the label, since no label would then be "
            "on both sides of a split. Check --group-column."
        )
    if not group or not group.is_needed or are_chosen:
        return
    if other_prose(table, schema, tuple(texts), [group.name], tuple(labels)):
        both = [name for name in table.columns if name == group.name or name in texts]
        raise UserError(
            f"{table.path} has prose in {group.name}, which as the --group-column is not read. To "
            f"read it too, give --text-column {shlex.join(both)}. To leave it out, give "
            f"--text-column {shlex.join(texts)}."
        )


def group_of(row: Mapping[str, Any], column: GroupColumn | None) -> str:
    """A row's group, in which 7 and 7.0 are the same. Empty if it has none and needs none."""
    if column is None:
        return ""
    cell = row[column.name] if column.name in row else cells.text_at(row, column.name)
    # A table with a word on each row has been joined, so that a sentence has a list of cells.
    parts = cell if isinstance(cell, list) else [cell]
    names = {cells.as_name(part) for part in parts if not cells.is_empty(part)}
    if len(names) == 1 and not isinstance(parts[0], dict):
        return names.pop()
    if not column.is_needed:
        return ""
    if names:
        raise cells.BadCell(
            f"has {cell!r:.60} in {column.name!r}, which is not one group. Give one name or "
            "number, or check --group-column."
        )
    raise cells.BadCell(f"has no group in {column.name!r}. Fill it in, or check --group-column.")
