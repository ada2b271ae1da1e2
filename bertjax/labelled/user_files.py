"""Reads a user's own labelled file, folder or table as a data set."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertjax.config import Reading
from bertjax.errors import UserError, some_of
from bertjax.io import files, text
from bertjax.io.catalogue_rows import labelled_rows
from bertjax.io.column_names import key
from bertjax.io.sources import find_sources
from bertjax.io.tables import Table
from bertjax.labelled import inputs
from bertjax.labelled.columns import UNKNOWN, Columns, find_columns
from bertjax.labelled.conll import is_column, read_conll
from bertjax.labelled.in_memory import Rows, as_table
from bertjax.labelled.items import Dataset, Item
from bertjax.labelled.labels import LabelCells, Labelled
from bertjax.labelled.schemas import Schema
from bertjax.labelled.squad import read_squad

log = logging.getLogger(__name__)

SPLIT_NAMES = {
    "train": "train|training",
    "dev": "validation|dev|valid|val|development",
    "test": "test",
}
"""For each split, a pattern of the names that its file may have."""


def read_own(path: str, schema: Schema, reading: Reading, like: Reading = UNKNOWN) -> Dataset:
    """The examples in a file or folder.

    `like` is how a model's training file was read. Its columns and settings hold here too, unless
    the file lacks them or `reading` gives others.
    """
    if schema.read_folder == "as texts" and files.local_path(path).is_dir():
        sources = [source for source in find_sources([path]) if source.size]
        parts = [_read_path(source.name, schema, reading, like) for source in sources]
        items = [item for part in parts for item in part.items]
        numbered = [replace(item, id=str(index)) for index, item in enumerate(items)]
        dataset = Dataset(Path(path).name, schema.kind, numbered)
    else:
        dataset = _read_path(path, schema, reading, like)
    return _checked(dataset, schema, path)


def read_rows(
    rows: Rows, name: str, schema: Schema, reading: Reading, like: Reading = UNKNOWN
) -> Dataset:
    """`read_own` for a DataFrame, an Arrow table or a list of dicts, which is called `name`."""
    table = as_table(rows, name)
    columns = find_columns(table, schema, reading, like)
    return _checked(_from_table(table, schema, reading, like, columns), schema, name)


def read_catalogued(table: Table, schema: Schema, reading: Reading, like: Reading) -> Dataset:
    """`read_own` for a split of a TFDS or Hub data set, where the label -1 means no label."""
    columns = find_columns(table, schema, reading, like)
    if not (labelled := labelled_rows(table, columns.labels[0]) if columns.labels else table):
        raise UserError(
            f"{table.path} has no labels: {columns.labels[0]} is -1 in every row. Give another "
            "split, or use predict."
        )
    dataset = _from_table(labelled, schema, reading, like, columns)
    return _checked(replace(dataset, name=table.path), schema, table.path)


def _read_path(path: str, schema: Schema, reading: Reading, like: Reading) -> Dataset:
    form = inputs.format_of(path, schema, reading)
    if form == "squad":
        if not schema.has_answers:
            raise UserError(f"{path} is in SQuAD's format. Give --task span.")
        return read_squad(path, reading.encoding)
    if schema.has_words and inputs.is_conll(path, form, reading, like):
        return _from_conll(path, reading, like)
    if form == "conll":
        raise UserError(f"{path} is in CoNLL's format. Give --task tag.")
    if form == "text" and schema.read_labels is None:
        item = Item((text.read_text(path, reading.encoding),), id="0", place=path)
        return Dataset(Path(path).name, schema.kind, [item])
    table = inputs.open_table(path, form, reading, like)
    return _from_table(table, schema, reading, like, find_columns(table, schema, reading, like))


def _from_conll(path: str, reading: Reading, like: Reading) -> Dataset:
    column = next(iter(reading.label_column), None)
    # If training read a table, the names of its columns mean nothing here.
    if not column and not like.text_column:
        column = next(filter(is_column, like.label_column), None)
        if column:
            log.info("%s: tags from column %s, as in training (see --label-column).", path, column)
    dataset = read_conll(path, reading.encoding, column)
    return replace(dataset, read_as=Reading(label_column=(column,) if column else ()))


def _from_table(
    table: Table, schema: Schema, reading: Reading, like: Reading, columns: Columns
) -> Dataset:
    like = _if_same_labels(like, table, reading, columns)
    items, problems = {}, {}
    cells: dict[str, dict[int, Any]] = {name: {} for name in columns.labels}
    class_names = {} if schema.has_choices or schema.has_numbers else table.class_names
    for index, row in enumerate(inputs.table_rows(table, schema, columns)):
        if row.item is None:
            problems[index] = str(row.problem)
            continue
        items[index] = row.item
        for name, column in cells.items():
            column[index] = _class_name(row.values.get(name), class_names.get(name))
    total = len(items) + len(problems)
    log.info("%s: %s.", table.path, "; ".join([columns.describe(table), *table.notes.values()]))
    separator = reading.label_separator
    read_as = Reading(
        # A column's number says little about another file, unless the user chose it for labels.
        text_column=columns.texts if table.named else (),
        label_column=columns.labels if table.named or reading.label_column else (),
        choice_column=columns.choices if table.named else (),
        label_separator=like.label_separator if separator is None else separator,
        decimal=reading.decimal,
        choice_label=reading.choice_label or like.choice_label,
    )
    labelled = Labelled(list(items.values()))
    stored_names = tuple(table.class_names.get(columns.labels[0], ()) if columns.labels else ())
    if schema.read_labels:
        # A model from before keep_labels has "all", which says nothing about this file.
        keep = (*reading.keep_labels, *(name for name in like.keep_labels if name != "all"))
        settings = replace(read_as, keep_labels=keep)
        if stored_names:
            # The file itself says that each of these is one class.
            settings = replace(settings, label_separator="none", keep_labels=keep + stored_names)
        rows = LabelCells(items, cells, settings, like.decimal)
        labelled = schema.read_labels(rows)
        problems |= {n: f"{items[n].place}, {problem}" for n, problem in rows.problems.items()}
    _stop_or_skip(table.path, problems, total, reading)
    spellings = {str(n): name for n, name in enumerate(stored_names) if name in labelled.names}
    read_as = replace(read_as, **labelled.settled)
    name = Path(table.path).name
    return Dataset(name, schema.kind, labelled.items, labelled.names, spellings, read_as=read_as)


def _if_same_labels(like: Reading, table: Table, reading: Reading, columns: Columns) -> Reading:
    """How training was read, unless its labels came from other columns than these."""
    if not like.label_column or list(map(key, columns.labels)) == list(map(key, like.label_column)):
        return like
    if not reading.label_column:
        log.warning(
            "The model was trained on the labels in %s, which %s lacks, so %s stands in. If that "
            "is wrong, give --label-column.",
            *(", ".join(like.label_column), table.path, ", ".join(columns.labels)),
        )
    return UNKNOWN


def _class_name(value: Any, names: Sequence[str] | None) -> Any:
    """A class number's name, if the file has names. Hugging Face's -1 is a missing label."""
    if names and isinstance(value, list):
        return [_class_name(part, names) for part in value]
    if names and isinstance(value, int):
        return names[value] if 0 <= value < len(names) else None
    return value


def _stop_or_skip(path: str, problems: Mapping[int, str], total: int, reading: Reading) -> None:
    """Raises if any row has a problem, unless --bad-rows skip has them listed and left out."""
    if not (listed := [problems[index] for index in sorted(problems)]):
        return
    first_few = inputs.bad_rows_listing(path, listed, total, 3)
    if len(listed) == total:
        raise UserError(first_few)
    if reading.bad_rows != "skip":
        raise UserError(f"{first_few}\nTo leave out such rows, give --bad-rows skip.")
    listing = inputs.bad_rows_listing(path, listed, total, len(listed))
    log.warning("%s\nThese are left out (--bad-rows skip).", listing)


def _checked(dataset: Dataset, schema: Schema, path: str) -> Dataset:
    if not dataset.items:
        raise UserError(f"{path} has no examples. Check the path.")
    if schema.read_labels and (bare := next((i for i in dataset.items if i.label is None), None)):
        raise UserError(f"{bare.place}, has no label. Give a labelled file, or use predict.")
    log.info("%s: %s.", path, _summary(dataset, schema))
    return replace(dataset, kind=schema.kind)


def _summary(dataset: Dataset, schema: Schema) -> str:
    labels = [item.label for item in dataset.items]
    parts = [f"{len(labels):,} {'example' if len(labels) == 1 else 'examples'}"]
    if counts := Counter(name for item in dataset.items for name in item.label_names):
        shown = [f"{name} {count:,}" for name, count in counts.most_common()]
        parts.append(f"labels: {some_of(shown)}")
    if schema.has_numbers:
        parts.append(f"labels from {min(labels):g} to {max(labels):g}")
    if bare := labels.count(()):
        parts.append(f"{bare:,} with no {'answer' if schema.has_answers else 'label'}")
    return "; ".join(parts)
