"""A user's own labelled file as a data set."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.config import Kind, Reading
from bertjax.errors import UserError, some_of
from bertjax.io import cells, files, tables, text
from bertjax.io.catalogue_rows import labelled_rows, open_catalogued
from bertjax.io.catalogues import find_address, with_split
from bertjax.io.cells import Record, Table, is_known, key
from bertjax.io.sources import find_sources, list_splits
from bertjax.io.text import decoded_lines, find_encoding, mended
from bertjax.labelled.columns import UNKNOWN, Columns, find_columns
from bertjax.labelled.conll import is_column, read_conll, tag_names
from bertjax.labelled.items import Dataset, Item
from bertjax.labelled.labels import (
    Cell,
    choices,
    class_sets,
    classes,
    decimal_mark,
    in_order,
    numbers,
    spans,
    tagged,
    ticked,
)
from bertjax.labelled.squad import read_squad
from bertjax.metrics import is_entity_scheme

# MERGED: What a .txt or .tsv file holds: CoNLL, a table, or plain text.


def is_conll(
    path: str, form: str, reading: Reading, like: Reading, tags: Collection[str] | None = None
) -> bool:
    """Such a file has no header. Where it may also be plain text, give the model's `tags`."""
    if form not in ("text", "delimited") or reading.text_column or reading.header:
        return form == "conll"
    if text.source_of(path).suffix == ".csv" or not (lines := _head(path, reading)):
        return False
    # With tabs, a cell of several words is a sentence.
    sentences = sum(" " in line.partition("\t")[0].strip() for line in lines if "\t" in line)
    if _is_header(lines[0], like) or sentences > len(lines) / 2:
        return False
    return tags is None or _has_tags(lines, tags)


def is_table(path: str, reading: Reading, like: Reading) -> bool:
    """Whether a file that may be plain text has a header, or a tab within most lines."""
    lines = _head(path, reading)
    tabbed = sum("\t" in line for line in lines)
    return bool(lines) and (tabbed > len(lines) / 2 or _is_header(lines[0], like))


def _head(path: str, reading: Reading) -> list[str]:
    lines = map(str.strip, text.head_text(path, reading.encoding).split("\n"))
    return [line for line in lines if line]


def _is_header(line: str, like: Reading) -> bool:
    expected = like.text_column + like.label_column + like.choice_column
    return sum(is_known(cell, expected) for cell in re.split("[\t,;|]", line)) > 1


def _has_tags(lines: list[str], tags: Collection[str]) -> bool:
    """Whether some column after the first is nearly all tags. A model may have learnt any."""

    def is_tag(cell: str) -> bool:
        # A file may mark entities in another scheme than the model's.
        return cell in tags or cell == "O" or ("-" in cell and is_entity_scheme([cell]))

    rows = [line.split() for line in lines if not line.startswith(("# ", "-DOCSTART-"))]
    for column in range(1, len(rows[0]) if rows else 0):
        found = [row[column] for row in rows if len(row) > column and is_tag(row[column])]
        # A full stop is a part of speech, but it also ends a plain sentence.
        if len(found) > 0.75 * len(rows) and any(map(str.isalnum, "".join(found))):
            return True
    return False


# MERGED: A file as a stream of rows to predict, in which a bad row keeps its place.

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    values: dict[str, Any]
    item: Item | None
    problem: str | None = None


@dataclass(frozen=True)
class Inputs:
    path: str
    columns: tuple[str, ...]
    rows: Callable[[], Iterator[Row]]
    types: Mapping[str, Any] = field(default_factory=dict)
    """As in Table."""

    def __iter__(self) -> Iterator[Row]:
        return self.rows()


def open_inputs(
    path: str,
    kind: Kind,
    reading: Reading,
    texts: int,
    like: Reading = UNKNOWN,
    labels: Sequence[str] = (),
) -> Inputs:
    """`texts` is how many the model reads, or 0 if unknown; `like` is how it was trained, and
    `labels` are its own."""
    address = find_address(path)
    form = "rows" if address else tables.format_of(path, reading)
    if form == "squad" and kind == "span":
        items = read_squad(path, reading.encoding).items
        return _loaded(path, ("id", "question", "context"), items)
    if kind == "tag" and is_conll(path, form, reading, like, labels):
        items = read_conll(path, reading.encoding).items
        return _loaded(path, ("id", "text"), items)
    is_one_text = texts < 2 and kind not in ("span", "choice")
    # As in training, a language model's text file is never a table.
    plain = form == "text" and ((kind == "lm" and is_one_text) or not is_table(path, reading, like))
    if plain and is_one_text:
        table, columns = _plain_text(path, reading), Columns(("text",))
    elif plain:
        raise UserError(
            f"{path} is plain text, with one text a line, and the model reads more. Give a CSV, "
            "TSV or JSONL file with a column for each."
        )
    else:
        if address:
            listing = list_splits(address)
            table = open_catalogued(with_split(address, listing, "test"), listing)
        else:
            table = tables.open_table(path, reading, like)
        columns = find_columns(table, kind, reading, like, texts, labelled=False)
        logger.info("%s: %s.", path, columns.describe(table))

    def rows() -> Iterator[Row]:
        yield from table_rows(table, kind, columns)
        if table.notes:
            logger.info("%s: %s.", path, "; ".join(table.notes.values()))

    return Inputs(path, table.columns, rows, table.types)


def table_rows(table: Table, kind: Kind, columns: Columns) -> Iterator[Row]:
    """Each row with its item, which has no label yet."""
    for index, record in enumerate(table.records()):
        values, place, item, problem = record.values, table.place(record), None, record.problem
        if not problem:
            try:
                item = _item(values, kind, columns, index, place)
            except cells.BadCell as error:
                problem = str(error)
        yield Row(values, item, problem and f"{place}, {problem}")


def _item(values: dict[str, Any], kind: Kind, columns: Columns, index: int, place: str) -> Item:
    first = columns.texts[0]
    words = cells.as_words(values.get(first), first) if kind == "tag" else None
    given = [" ".join(words)] if words else map(values.get, columns.texts)
    texts = map(cells.as_text, given, columns.texts)
    own_id = values.get(columns.id) if columns.id else None
    return Item(
        # Offsets count outer spaces, and a completion needs its first one.
        tuple(texts if kind in ("tag", "span", "lm") else map(str.strip, texts)),
        id=str(index if cells.is_empty(own_id) else own_id).strip(),
        place=place,
        choices=cells.as_choices(values, columns.choices) if columns.choices else (),
        words=words,
    )


def _plain_text(path: str, reading: Reading) -> Table:
    encoding = find_encoding(path, reading.encoding)

    def records() -> Iterator[Record]:
        for number, line in decoded_lines(path, encoding):
            text, problem = mended(line, encoding)
            yield Record(number, {"text": text}, problem)

    return Table(path, ("text",), records)


def _loaded(path: str, columns: tuple[str, ...], items: Sequence[Item]) -> Inputs:
    def rows() -> Iterator[Row]:
        for item in items:
            values = dict(zip(columns, (item.id, *item.texts), strict=True))
            yield Row(values, replace(item, label=None))

    return Inputs(path, columns, rows)


SPLIT_NAMES = {
    "train": "train|training",
    "dev": "validation|dev|valid|val|development",
    "test": "test",
}


def read_own(path: str, kind: Kind, reading: Reading, like: Reading = UNKNOWN) -> Dataset:
    """The columns of `like` are preferred if the file has them, unless `reading` names others."""
    if kind == "lm" and files.local_path(path).is_dir():
        sources = [source for source in find_sources([path]) if source.size]
        parts = [_read(source.name, kind, reading, like) for source in sources]
        items = [item for part in parts for item in part.items]
        numbered = [replace(item, id=str(index)) for index, item in enumerate(items)]
        dataset = Dataset(Path(path).name, kind, numbered)
    else:
        dataset = _read(path, kind, reading, like)
    return _checked(dataset, path)


def read_catalogued(table: Table, kind: Kind, reading: Reading, like: Reading) -> Dataset:
    """The same for a split of a TFDS or Hub data set, where the label -1 is none."""
    columns = find_columns(table, kind, reading, like)
    if not (labelled := labelled_rows(table, columns.labels[0]) if columns.labels else table):
        raise UserError(
            f"{table.path} has no labels: {columns.labels[0]} is -1 in every row. Give another "
            "split, or use predict."
        )
    dataset = _from_table(labelled, kind, reading, like, columns)
    return _checked(replace(dataset, name=table.path), table.path)


def _checked(dataset: Dataset, path: str) -> Dataset:
    if not dataset.items:
        raise UserError(f"{path} has no examples. Check the path.")
    if dataset.kind != "lm" and (bare := next((i for i in dataset.items if i.label is None), None)):
        raise UserError(f"{bare.place}, has no label. Give a labelled file, or use predict.")
    logger.info("%s: %s.", path, _summary(dataset))
    return dataset


def _read(path: str, kind: Kind, reading: Reading, like: Reading) -> Dataset:
    form = tables.format_of(path, reading)
    if form == "squad" or (form == "conll" and kind != "tag"):
        if (form, kind) != ("squad", "span"):
            name, task = ("SQuAD", "span") if form == "squad" else ("CoNLL", "tag")
            raise UserError(f"{path} is in {name}'s format. Give --task {task}.")
        return read_squad(path, reading.encoding)
    if kind == "tag" and is_conll(path, form, reading, like):
        return _from_conll(path, reading, like)
    if kind == "lm" and form == "text":
        item = Item((text.read_text(path, reading.encoding),), id="0", place=path)
        return Dataset(Path(path).name, kind, [item])
    table = tables.open_table(path, reading, like)
    columns = find_columns(table, kind, reading, like)
    return _from_table(table, kind, reading, like, columns)


def _from_conll(path: str, reading: Reading, like: Reading) -> Dataset:
    column = next(iter(reading.label_column), None)
    # The names of a table's columns mean nothing here.
    if not column and not like.text_column:
        column = next(filter(is_column, like.label_column), None)
        if column:
            logger.info(
                "%s: tags from column %s, as in training (see --label-column).", path, column
            )
    dataset = read_conll(path, reading.encoding, column)
    return replace(dataset, read_as=Reading(label_column=(column,) if column else ()))


def _as_trained(table: Table, reading: Reading, like: Reading, columns: Columns) -> Reading:
    """`like`, unless it speaks of other labels than these."""
    if not like.label_column or list(map(key, columns.labels)) == list(map(key, like.label_column)):
        return like
    if not reading.label_column:
        logger.warning(
            "The model was trained on the labels in %s, which %s lacks, so %s stands in. If that "
            "is wrong, give --label-column.",
            *(", ".join(like.label_column), table.path, ", ".join(columns.labels)),
        )
    return UNKNOWN


def _from_table(
    table: Table, kind: Kind, reading: Reading, like: Reading, columns: Columns
) -> Dataset:
    like = _as_trained(table, reading, like, columns)
    items = []
    found: dict[str, list[Cell]] = {name: [] for name in columns.labels}
    for row in table_rows(table, kind, columns):
        if row.item is None:
            raise UserError(row.problem)
        items.append(row.item)
        for name, column in found.items():
            names = None if kind in ("choice", "regress") else table.class_names.get(name)
            column.append(Cell(row.item.place, _named(row.values.get(name), names)))
    logger.info("%s: %s.", table.path, "; ".join([columns.describe(table), *table.notes.values()]))
    separator, decimal = reading.label_separator, reading.decimal
    if kind == "regress" and not decimal:
        decimal = decimal_mark(found[columns.labels[0]], like.decimal)
    reading = Reading(
        # A column's number says little about another file, unless the user chose it for labels.
        text_column=columns.texts if table.named else (),
        label_column=columns.labels if table.named or reading.label_column else (),
        choice_column=columns.choices if table.named else (),
        label_separator=like.label_separator if separator is None else separator,
        decimal=decimal,
        choice_label=reading.choice_label or like.choice_label,
    )
    dataset = Dataset(Path(table.path).name, kind, items, read_as=reading)
    if kind == "lm":
        return dataset
    name = columns.labels[0]
    if kind == "tag":
        items = tagged(items, found[name], name)
    else:
        if name in table.class_names and kind == "classify":  # These are one class each.
            reading = replace(reading, label_separator="none")
        labels = _labels(items, kind, reading, found)
        items = [replace(item, label=label) for item, label in zip(items, labels, strict=True)]
    dataset = replace(dataset, items=items)
    names = in_order(found if len(found) > 1 and kind != "span" else _counts(dataset))
    names = tag_names(items) if kind == "tag" else names
    spellings = {str(n): label for n, label in enumerate(table.class_names.get(name, ()))}
    spellings = {number: label for number, label in spellings.items() if label in names}
    return replace(dataset, labels=names, spellings=spellings)


def _named(value: Any, names: Sequence[str] | None) -> Any:
    """A class number's name. Hugging Face's -1 is a label that is missing."""
    if names and isinstance(value, list):
        return [_named(part, names) for part in value]
    if names and isinstance(value, int):
        return names[value] if 0 <= value < len(names) else None
    return value


def _labels(
    items: Sequence[Item], kind: Kind, reading: Reading, found: dict[str, list[Cell]]
) -> Sequence[Any]:
    (name, column), *others = found.items()
    match kind:
        case "classify":
            return classes(column, name, reading)
        case "multilabel" if others:
            return ticked(found)
        case "multilabel":
            return class_sets(column, name, reading)
        case "regress":
            return numbers(column, name, reading)
        case "choice":
            return choices(items, column, name, reading)
        case _:
            return spans(items, column, others[0][1] if others else None)


def _counts(dataset: Dataset) -> Counter[str]:
    if dataset.kind == "classify":
        return Counter(item.label for item in dataset.items)
    if dataset.kind in ("multilabel", "tag"):
        return Counter(name for item in dataset.items for name in item.label or ())
    return Counter()


def _summary(dataset: Dataset) -> str:
    labels = [item.label for item in dataset.items]
    parts = [f"{len(labels):,} {'example' if len(labels) == 1 else 'examples'}"]
    if counts := _counts(dataset):
        shown = [f"{name} {count:,}" for name, count in counts.most_common()]
        parts.append(f"labels: {some_of(shown)}")
    if dataset.kind == "regress":
        parts.append(f"labels from {min(labels):g} to {max(labels):g}")
    if dataset.kind in ("multilabel", "span") and (bare := labels.count(())):
        parts.append(f"{bare:,} with no {'answer' if dataset.kind == 'span' else 'label'}")
    return "; ".join(parts)
