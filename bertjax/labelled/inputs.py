"""Opens a user's file, folder or table as a stream of rows, each with its unlabelled item.

A bad row keeps its place in the stream, with its problem in place of an item.
"""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.config import Reading
from bertjax.errors import UserError, some_of
from bertjax.io import cells, file_formats, files, tables, text
from bertjax.io.catalogue_rows import open_catalogued
from bertjax.io.catalogues import find_address, with_split
from bertjax.io.column_names import LEADS, QUERIES, is_known, is_pair, key
from bertjax.io.inputs import plain_table
from bertjax.io.sources import list_splits
from bertjax.io.tables import Table, TableRow
from bertjax.io.templates import completion_of, parse_template, prompt_of
from bertjax.labelled.columns import UNKNOWN, Columns, find_columns
from bertjax.labelled.conll import read_conll
from bertjax.labelled.groups import group_of
from bertjax.labelled.in_memory import Rows, as_table
from bertjax.labelled.items import Item
from bertjax.labelled.schemas import Schema
from bertjax.labelled.squad import read_squad
from bertjax.labelled.tag_tables import by_sentence, unnested
from bertjax.metrics import is_entity_scheme

log = logging.getLogger(__name__)


class InputRow(NamedTuple):
    """A row's cells by column, and either its item or its problem."""

    values: dict[str, Any]
    item: Item | None
    problem: str | None = None
    """Where the row is, what is wrong with it, and the remedy."""


@dataclass(frozen=True)
class Inputs:
    """The rows to predict. Each iteration reads from the start."""

    path: str
    columns: tuple[str, ...]
    rows: Callable[[], Iterator[InputRow]]
    types: Mapping[str, Any] = field(default_factory=dict)
    """The columns' Arrow types, as in Table."""

    def __iter__(self) -> Iterator[InputRow]:
        return self.rows()


def open_inputs(
    path: str,
    schema: Schema,
    reading: Reading,
    texts: int,
    like: Reading = UNKNOWN,
    labels: Sequence[str] = (),
) -> Inputs:
    """The rows of a file for a model that reads `texts` texts, or 0 if that is not known.

    `like` is how the model's training file was read, and `labels` are the model's.
    """
    if table := catalogued_table(path):
        return _table_inputs(table, schema, reading, texts, like)
    form = format_of(path, schema, reading)
    problems: dict[int, str] = {}
    if form == "squad" and schema.has_answers:
        items = read_squad(path, reading.encoding, problems, labelled=False).items
        return _item_inputs(path, ("id", "question", "context"), items, problems)
    if schema.has_words and is_conll(path, form, reading, like, labels):
        items = read_conll(path, reading.encoding, problems=problems).items
        return _item_inputs(path, ("id", "text"), items, problems)
    if form != "text":
        return _table_inputs(open_table(path, form, reading, like), schema, reading, texts, like)
    if texts > 1 or 1 not in schema.text_counts or schema.has_choices:
        raise UserError(
            f"{path} is plain text, with one text a line, and the model reads more. Give a CSV, "
            "TSV or JSONL file with a column for each."
        )
    lines = plain_table(path, reading.encoding)
    return Inputs(path, lines.columns, lambda: table_rows(lines, schema, Columns(lines.columns)))


def catalogued_table(path: str) -> Table | None:
    """The rows of a TFDS or Hub data set, by default of its test split. None for a file's path."""
    if not (address := find_address(path)):
        return None
    listing = list_splits(address)
    return open_catalogued(with_split(address, listing, "test"), listing)


def table_inputs(
    rows: Rows, schema: Schema, reading: Reading, texts: int, like: Reading = UNKNOWN
) -> Inputs:
    """`open_inputs` for a DataFrame, an Arrow table or a list of dicts."""
    table = as_table(rows, "the table")
    if not table.columns:
        return Inputs(table.path, (), lambda: iter(()))
    return _table_inputs(table, schema, reading, texts, like)


def bad_rows_listing(name: str, problems: Sequence[str], total: int, most: int) -> str:
    """How many rows cannot be used, and a line for each of the first few problems."""
    rows = "row" if len(problems) == 1 else "rows"
    heading = f"{name} has {len(problems):,} {rows}, of {total:,}, that cannot be used:"
    more = [f"and {len(problems) - most:,} more."] if len(problems) > most else []
    return "\n  ".join([heading, *problems[:most], *more])


def _table_inputs(
    table: Table, schema: Schema, reading: Reading, texts: int, like: Reading
) -> Inputs:
    table = unnested(table) if schema.has_words else table
    columns = find_columns(table, schema, reading, like, texts, labelled=False)
    if schema.has_words:
        table = by_sentence(table, columns.texts[0], None)
    log.info("%s: %s.", table.path, columns.describe(table))

    def rows() -> Iterator[InputRow]:
        yield from table_rows(table, schema, columns)
        if table.notes:
            log.info("%s: %s.", table.path, "; ".join(table.notes.values()))

    return Inputs(table.path, table.columns, rows, table.types)


def _item_inputs(
    path: str, columns: tuple[str, ...], items: Sequence[Item], problems: Mapping[int, str]
) -> Inputs:
    def rows() -> Iterator[InputRow]:
        usable = iter(items)
        for index in range(len(items) + len(problems)):
            if index in problems:
                yield InputRow(dict.fromkeys(columns), None, problems[index])
                continue
            item = next(usable)
            values = dict(zip(columns, (item.id, *item.texts), strict=True))
            yield InputRow(values, replace(item, label=None))

    return Inputs(path, columns, rows)


def table_rows(table: Table, schema: Schema, columns: Columns) -> Iterator[InputRow]:
    """Each row of a table, with an item made of the given columns."""
    for index, row in enumerate(table.rows()):
        place, item, problem = table.place(row), None, row.problem
        if not problem:
            try:
                item = _item(row.values, schema, columns, index, place)
            except cells.BadCell as error:
                problem = str(error)
        yield InputRow(row.values, item, problem and f"{place}, {problem}")


def _item(values: dict[str, Any], schema: Schema, columns: Columns, index: int, place: str) -> Item:
    first = columns.texts[0]
    words = cells.as_words(values.get(first), first) if schema.has_words else None
    texts = [cells.as_text(" ".join(words), first)] if words else _texts(values, schema, columns)
    own_id = values.get(columns.id) if columns.id else None
    return Item(
        tuple(texts if schema.keeps_outer_spaces else map(str.strip, texts)),
        id=str(index if cells.is_empty(own_id) else own_id).strip(),
        place=place,
        choices=cells.as_choices(values, columns.choices) if columns.choices else (),
        words=words,
        group=group_of(values, columns.group),
    )


def _texts(row: dict[str, Any], schema: Schema, columns: Columns) -> list[str]:
    """A row's text or pair. Of a title and its text, or of joined columns, some may be empty."""
    names = columns.texts
    if columns.template:
        return [prompt_of(row, names[:-1], columns.template), completion_of(row, names[-1])]
    # A list is read only beside another text. Alone, it is more likely a mistake.
    is_joined = len(names) > 1
    values = {n: cells.text_at(row, n) if is_joined or n not in row else row[n] for n in names}
    filled = [name for name in names if not cells.is_empty(values[name])]
    is_titled = key(names[0]) in LEADS and key(names[0]) not in QUERIES
    if schema.grouped_by_text is None and not (is_pair(names) or schema.has_negatives):
        needed = filled or list(names)
    elif len(names) > 2 and {*filled} - {names[-1]}:
        needed = [*filled, names[-1]]
    else:
        needed = filled if is_titled and filled else list(names)
    texts = {name: cells.as_text(values.get(name), name) for name in needed}
    first = "\n".join(texts[name] for name in names[:-1] if name in texts)
    return [first, texts.get(names[-1], "")][-len(names) :]


# The formats that only labelled data comes in.

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".json", ".jsonl", ".parquet", ".xlsx")


def format_of(path: str, schema: Schema, reading: Reading) -> str:
    """One of the formats in io/file_formats.py, "fasttext" or "class folders"."""
    if schema.read_folder == "as classes" and os.path.isdir(os.path.expanduser(path)):
        return "class folders"
    form = file_formats.format_of(path, reading)
    if schema.read_labels is None:
        # A language model learns a text file whole, even one that looks like a table.
        flagged = reading.delimiter or reading.text_column or reading.header
        flagged = bool(flagged or reading.group_column or parse_template(reading.template))
        by_look = not flagged and text.source_of(path).suffix not in _TABLE_SUFFIXES
        return "text" if form == "delimited" and by_look else form
    if form in ("text", "delimited") and not reading.delimiter:
        # With a comma after the label, a header or a third cell, it is a table like any other.
        lines = _head(path, reading)
        marked = [re.search(r"^__label__[^\s,;]+ | __label__\S+$", line) for line in lines]
        tabbed = [
            re.fullmatch(r"(__label__\S+\t)+[^\t]*|[^\t]*(\t__label__\S+)+", x) for x in lines
        ]
        if any(tabbed[:1]) and "all" not in reading.keep_labels:
            marked = [one or other for one, other in zip(marked, tabbed, strict=True)]
        if sum(map(bool, marked)) > len(marked) / 2:
            return "fasttext"
    return form


def open_table(path: str, form: str, reading: Reading, like: Reading) -> Table:
    """The rows of a file or folder whose format is `form`."""
    if form == "fasttext":
        return _open_fasttext(path, reading)
    if form == "class folders":
        return _open_class_folders(path, reading)
    return tables.open_table(path, reading, like)


def _open_fasttext(path: str, reading: Reading) -> Table:
    """Each line is a text, with a word such as __label__spam for each of its labels."""
    lines = plain_table(path, reading.encoding)

    def rows() -> Iterator[TableRow]:
        for row in lines.rows():
            if line := row.values["text"].strip():
                labels = _FASTTEXT_LABEL.findall(line)
                label = labels if len(labels) > 1 else next(iter(labels), None)
                yield row._replace(values={"text": _FASTTEXT_LABEL.sub("", line), "label": label})

    return Table(path, ("text", "label"), rows, notes={"format": "fastText's format"})


def _open_class_folders(path: str, reading: Reading) -> Table:
    """Each subfolder is a class, and each file below it is one text, as in aclImdb/train."""
    root = files.local_path(path)
    entries = sorted(entry for entry in root.iterdir() if not entry.name.startswith((".", "__")))
    folders = [entry for entry in entries if entry.is_dir()]
    notes = {}
    if loose := [entry.name for entry in entries if entry not in folders]:
        notes["loose"] = f"not read, since they are in no class's folder: {some_of(loose, 5)}"
    if root / "unsup" in folders and "unsup" not in reading.keep_labels:
        folders.remove(root / "unsup")
        if {folder.name for folder in folders} != {"neg", "pos"}:
            raise UserError(
                f"{root / 'unsup'} may be a class, or unlabelled texts as in aclImdb. If it is a "
                "class, give --keep-labels unsup. If not, move it away."
            )
        log.warning(
            "%s is not read, since aclImdb keeps unlabelled texts under that name. If it is a "
            "class, give --keep-labels unsup.",
            root / "unsup",
        )
    below = (file.relative_to(root) for folder in folders for file in folder.rglob("*"))
    shown = (name for name in below if not any(part.startswith(".") for part in name.parts))
    names = sorted(name for name in shown if (root / name).is_file())
    if not names:
        raise UserError(
            f"{path} has no train file, and no subfolder of texts for each class. Give one file."
        )

    def row(number: int, name: Path) -> TableRow:
        values = {"id": name.as_posix(), "text": "", "label": name.parts[0]}
        try:
            if name.suffix.lower() in _TABLE_SUFFIXES:
                raise UserError(f"{name} is a table. Give it alone, or move it away.")
            values["text"] = text.read_text(str(root / name), reading.encoding)
            if not values["text"].strip():
                raise UserError(f"{name} is empty.")
        except UserError as error:
            return TableRow(number, values, f"cannot be read: {error}")
        return TableRow(number, values)

    def rows() -> Iterator[TableRow]:
        return (row(number, name) for number, name in enumerate(names, 1))

    return Table(path, ("id", "text", "label"), rows, "file", notes=notes)


def is_conll(
    path: str, form: str, reading: Reading, like: Reading, tags: Collection[str] | None = None
) -> bool:
    """Whether a file has a word on each line. If it may be plain text, give the model's `tags`."""
    if form not in ("text", "delimited") or reading.text_column or reading.header:
        return form == "conll"
    if text.source_of(path).suffix == ".csv" or not (lines := _head(path, reading)):
        return False
    # With tabs, a cell of several words is a sentence.
    sentences = sum(" " in line.partition("\t")[0].strip() for line in lines if "\t" in line)
    expected = like.text_column + like.label_column
    if sum(is_known(cell, expected) for cell in re.split("[\t,;|]", lines[0])) > 1:
        # Under a header, only single words with blank lines between sentences are CoNLL.
        words = all("\t" in line and " " not in line for line in lines[1:-1])
        if not (words and re.search(r"\S\s*\n\s*\n\S", text.head_text(path, reading.encoding))):
            return False
    if sentences > len(lines) / 2:
        return False
    return tags is None or _has_tags(lines, tags)


def _has_tags(lines: list[str], tags: Collection[str]) -> bool:
    """Whether some column after the first is nearly all tags. A model may have learned any."""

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


def _head(path: str, reading: Reading) -> list[str]:
    lines = map(str.strip, text.head_text(path, reading.encoding).split("\n"))
    return [line for line in lines if line]
