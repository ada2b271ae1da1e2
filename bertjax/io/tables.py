"""The one reader of tables: CSV, TSV, JSON, JSONL, Parquet and workbooks.

A row that cannot be read is yielded in its place, with the reason. The caller decides whether to
stop, to leave it out or to keep its place.
"""

import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.config.reading import InputReading, Reading
from bertjax.errors import UserError
from bertjax.io import delimited, limits, parquet, text, workbooks
from bertjax.io.column_names import is_known, unique_names
from bertjax.io.delimited import Dialect, RawRow
from bertjax.io.file_formats import format_of
from bertjax.io.grid import Grid, body_rows, find_grid
from bertjax.io.templates import parse_template

UNREAD = "unread"
"""The column that keeps a row of JSON that is broken, or is not an object."""

_SAMPLE = 300
"""Rows from which a table's header and columns are found."""
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)
_ARROW = {bool: "bool", int: "int64", float: "float64"}


class TableRow(NamedTuple):
    number: int
    """The line that the row starts on, or its place among the rows, from 1."""
    values: dict[str, Any]
    """The cells by their columns' names. A bad row has what could be read."""
    problem: str | None = None
    """Why the row is bad and the remedy, worded to follow its place: "has 3 cells ..."."""


@dataclass(frozen=True)
class Table:
    """Named columns and a stream of rows, whatever the file's format."""

    path: str
    columns: tuple[str, ...]
    rows: Callable[[], Iterator[TableRow]]
    """Each call reads from the start."""
    unit: str = "line"
    """What a row's number counts: "line" or "row"."""
    named: bool = True
    """Whether the file names its columns."""
    types: Mapping[str, Any] = field(default_factory=dict)
    """Arrow types, or their names, for the columns that are not to be written as text."""
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names that the file itself gives to a column's class numbers."""
    notes: dict[str, str] = field(default_factory=dict)
    """Phrases for the log on what was unusual, by subject. Reading all rows may add some."""

    def place(self, row: TableRow) -> str:
        """Where a row is, for a message."""
        return f"{self.path}, {self.unit} {row.number:,}"


def open_table(path: str, reading: InputReading, like: InputReading | None = None) -> Table:
    """Opens a user's file. The columns that `reading` and `like` name help to find its header."""
    named = (_columns_named(each) for each in (reading, like) if each)
    match format_of(path, reading):
        case "parquet":
            return open_parquet(path)
        case "json" | "squad":
            return _open_json(path, reading.encoding)
        case "workbook":
            return _open_workbook(path, reading, sum(named, ()))
        case _:
            return _open_delimited(path, reading, sum(named, ()))


def _columns_named(reading: InputReading) -> tuple[str, ...]:
    names = reading.text_column + reading.label_column + reading.choice_column
    if isinstance(reading, Reading):
        names += (reading.group_column,) if reading.group_column else ()
        names += template.names if (template := parse_template(reading.template)) else ()
    return names


def open_declared(
    path: str, encoding: str | None, dialect: Dialect, columns: Sequence[str] = ()
) -> Table:
    """Opens a CSV or TSV file whose dialect is known, as a benchmark's is. Nothing is guessed.

    The first row is the header, unless `columns` are given.
    """

    def split() -> Iterator[RawRow]:
        rows = delimited.split_rows(text.numbered_lines(path, encoding), dialect)
        return (row for row in rows if "".join(row.cells).strip())

    header = None if columns else next(split(), None)
    names = unique_names(header.cells if header else columns)
    return _grid_table(path, Grid(names, header, dialect.delimiter, sys.maxsize), split)


def open_parquet(path: str) -> Table:
    source = text.source_of(path)
    with parquet.opened(source) as file:
        schema = file.schema
    columns = unique_names(schema.names)

    def rows() -> Iterator[TableRow]:
        with parquet.opened(source) as file:
            for number, cells in enumerate(file.values(), 1):
                yield TableRow(number, dict(zip(columns, cells, strict=True)))

    types = dict(zip(columns, schema.types, strict=True))
    return Table(path, columns, rows, "row", types=types, class_names=parquet.class_names(schema))


def _open_delimited(path: str, reading: InputReading, names: Sequence[str]) -> Table:
    encoding = text.find_encoding(path, reading.encoding)
    sep_line = _SEP_LINE.fullmatch(next(text.decoded_lines(path, encoding))[1])

    def lines() -> Iterator[tuple[int, str]]:
        return itertools.islice(text.decoded_lines(path, encoding), bool(sep_line), None)

    filled = (text.mended(line, encoding)[0] for _, line in lines() if line.strip())
    head = list(itertools.islice(filled, _SAMPLE))
    usual = "," if text.source_of(path).suffix == ".csv" else "\t"
    if spelled := reading.delimiter or (sep_line and sep_line[1]):
        delimiter = delimited.parse_delimiter(spelled)
    else:
        delimiter = delimited.find_delimiter(path, head, usual, names)
    dialect = Dialect(delimiter, spaced=delimited.is_spaced(head, delimiter))
    are_rows = None
    if reading.quoting is not None:
        dialect = dialect._replace(quoting=reading.quoting)
    elif delimiter == "\t":
        dialect = dialect._replace(quoting=delimited.is_quoted(path, lines, dialect))
    else:
        first_rows = _sample(delimited.split_rows(lines(), dialect))
        are_rows = delimited.separate_rows_test(first_rows, dialect)

    def split() -> Iterator[RawRow]:
        for row in delimited.split_rows(lines(), dialect, are_rows):
            if problem := text.mended("".join(row.lines), encoding)[1]:
                cells = [text.mended(cell, encoding)[0] for cell in row.cells]
                row = row._replace(cells=cells, problem=problem)
            yield row

    grid = find_grid(path, _sample(split()), delimiter, reading.header, names)
    if delimiter != usual:
        grid.notes["delimiter"] = f"cells are split at {delimiter!r}"
    if delimiter == "\t" and any('"' in line for line in head):
        meaning = "enclose cells" if dialect.quoting else "are part of the text"
        grid.notes["quoting"] = f"quotation marks {meaning} (see --quoting)"
    return _grid_table(path, grid, split)


def _open_workbook(path: str, reading: InputReading, names: Sequence[str]) -> Table:
    """Cells are text, as in a CSV file, but a column that holds only numbers keeps them."""
    sheet, cells = workbooks.read_sheet(Path(text.source_of(path).name), reading.sheet)
    grid = find_grid(path, _sample(iter(cells)), "", reading.header, names)
    grid.notes["sheet"] = f"sheet {sheet!r}"
    rows = list(_grid_table(path, grid, lambda: iter(cells)).rows())
    for name in grid.columns:
        if all(isinstance(r.values[name], workbooks.Number) for r in rows if r.values[name]):
            for row in rows:
                row.values[name] = json.loads(row.values[name] or "null")
        else:
            for row in rows:
                row.values[name] = str(row.values[name])
    _, types = _columns_and_types(iter(rows))
    named = grid.header is not None
    return Table(path, grid.columns, lambda: iter(rows), "row", named, types, notes=grid.notes)


def _sample(rows: Iterator[RawRow]) -> list[RawRow]:
    return list(itertools.islice((row for row in rows if row.filled), _SAMPLE))


def _grid_table(path: str, grid: Grid, split: Callable[[], Iterator[RawRow]]) -> Table:
    def rows() -> Iterator[TableRow]:
        for number, cells, _, problem in body_rows(grid, split()):
            yield TableRow(number, dict(zip(grid.columns, cells, strict=False)), problem)

    return Table(path, grid.columns, rows, named=grid.header is not None, notes=grid.notes)


def _open_json(path: str, given_encoding: str | None) -> Table:
    encoding = text.find_encoding(path, given_encoding)
    if _has_a_row_per_line(path, encoding):
        return _json_table(path, lambda: _jsonl_rows(path, encoding), "line")
    values = _list_of_rows(path, _load_json(path, encoding))
    rows = _with_task_labels(list(map(_json_row, itertools.count(1), values)))
    return _json_table(path, lambda: iter(rows), "row")


def _has_a_row_per_line(path: str, encoding: str) -> bool:
    """Tells JSONL from one JSON value by content, since either may have the other's suffix."""
    lines = (line.strip() for _, line in text.decoded_lines(path, encoding) if line.strip())
    first, second = next(lines, ""), next(lines, "")
    if first.startswith("[") and first.endswith("]") and second.startswith("["):
        return True
    if first.startswith("[") or first == "{":
        return False
    if text.source_of(path).suffix in (".jsonl", ".ndjson"):
        return True
    return first.endswith(("}", '"')) and second.startswith(("{", '"'))


def _jsonl_rows(path: str, encoding: str) -> Iterator[TableRow]:
    undecoded: dict[int, str] = {}

    def lines() -> Iterator[tuple[int, str]]:
        for number, raw in text.decoded_lines(path, encoding):
            line, problem = text.mended(raw, encoding)
            if problem:
                undecoded[number] = problem
            yield number, line

    for number, value, broken in text.parse_json_lines(lines()):
        row = TableRow(number, {UNREAD: value}, broken) if broken else _json_row(number, value)
        yield row._replace(problem=undecoded.pop(number)) if number in undecoded else row


def _load_json(path: str, encoding: str) -> Any:
    lines = text.decoded_lines(path, encoding, strict=True)
    try:
        return limits.parse_json("\n".join(line for _, line in lines))
    except ValueError as error:
        where, reason = "", str(error)
        if isinstance(error, json.JSONDecodeError):
            where = f", line {error.lineno:,},"
            reason = f"{error.msg}, near {error.doc[max(0, error.pos - 15) : error.pos + 15]!r}"
        raise UserError(f"{path}{where} is not valid JSON ({reason}). Repair it.") from None


def _list_of_rows(path: str, content: Any) -> list[Any]:
    """The rows of a JSON file: a list, the one list inside an object, or a single object."""
    if isinstance(content, list):
        return content
    if isinstance(content, dict):
        data, names = content.get("data"), content.get("columns")
        if isinstance(data, list) and isinstance(names, list):  # pandas' orient="split".
            return [
                dict(zip(map(str, names), row, strict=True))
                if isinstance(row, list) and len(row) == len(names)
                else row
                for row in data
            ]
        if isinstance(data, list):
            return data
        if isinstance(pairs := content.get("annotations"), list) and "classes" in content:
            return [pair for pair in pairs if pair is not None]  # NER Annotator's export.
        if any(isinstance(content.get(name), str) for name in ("text", "body", "content")):
            return [content]
        lists = [v for v in content.values() if isinstance(v, list) and v and type(v[0]) is dict]
        if len(lists) == 1:
            return lists[0]
        if not lists and any(isinstance(value, str) for value in content.values()):
            return [content]
        if rows := _rows_of_frame(content):
            return rows
    raise UserError(
        f'{path} has no one list of rows. Give a list of objects, or {{"data": [...]}}.'
    )


def _rows_of_frame(content: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of an object of columns, as pandas writes by default, or of an object of rows."""
    parts = list(content.values())
    if all(isinstance(part, list) for part in parts) and len(set(map(len, parts))) == 1:
        return [dict(zip(content, row, strict=True)) for row in zip(*parts, strict=True)]
    if not all(isinstance(part, dict) for part in parts):
        return []
    inner = dict.fromkeys(name for part in parts for name in part)
    is_numbered = all(map(str.isdecimal, inner))
    if not is_numbered and not any(map(is_known, content)):
        return parts if any(map(is_known, inner)) or all(map(str.isdecimal, content)) else []
    return [{name: column.get(index) for name, column in content.items()} for index in inner]


def _with_task_labels(rows: list[TableRow]) -> list[TableRow]:
    """Gives columns to the texts and the labels of Label Studio's tasks, if they label whole texts.
    One control's column is `label`, and several keep their names."""
    answers = [_task_answers(row.values) for row in rows]
    names = dict.fromkeys(name for task in answers for each in task for name in each)
    columns = {name: name if len(names) > 1 else "label" for name in names}

    def flat(row: TableRow, given: list[dict[str, Any]]) -> TableRow:
        if not isinstance(data := row.values.get("data"), dict):
            return row
        labels = {to: given[0].get(name, []) if given else None for name, to in columns.items()}
        row = row._replace(values=data | row.values | labels)
        if any(each != given[0] for each in given):
            return row._replace(problem="has annotations that differ. Mark one as ground truth.")
        return row

    return list(map(flat, rows, answers)) if names else rows


def _task_answers(task: dict[str, Any]) -> list[dict[str, Any]]:
    """What each annotator of a task chose, by the control's name. Ground truth stands alone."""
    listed = task.get("annotations")
    done = [
        each
        for each in (listed if isinstance(listed, list) else ())
        if isinstance(each, dict) and not each.get("was_cancelled")
    ]
    answers: list[dict[str, Any]] = []
    for each in [each for each in done if each.get("ground_truth")] or done:
        answers.append({})
        for found in each["result"] if isinstance(each.get("result"), list) else ():
            match found:
                case {"value": {"start": _}}:
                    pass
                case {"from_name": str(name), "value": {"choices": list(chosen)}}:
                    answers[-1][name] = sorted(chosen, key=str)
                case {"from_name": str(name), "value": {"rating": x} | {"number": x}}:
                    answers[-1][name] = x
    return answers


def _json_row(number: int, value: Any) -> TableRow:
    if isinstance(value, dict):
        return TableRow(number, value)
    if isinstance(value, str):
        return TableRow(number, {"text": value})
    problem = "is not a JSON object. Give an object for each row."
    return TableRow(number, {UNREAD: json.dumps(value, ensure_ascii=False)}, problem)


def _json_table(path: str, rows: Callable[[], Iterator[TableRow]], unit: str) -> Table:
    columns, types = _columns_and_types(rows())
    return Table(path, columns, rows, unit, types=types)


def _columns_and_types(rows: Iterator[TableRow]) -> tuple[tuple[str, ...], dict[str, str]]:
    """Reads all the rows, since the last may bring a new column or a new type."""
    seen: dict[str, set[type]] = {}
    for row in rows:
        for name, value in row.values.items():
            # A long id would lose digits as a float, and may not fit an int64.
            is_long = type(value) is int and abs(value) > 2**53
            seen.setdefault(name, set()).add(str if is_long else type(value))
    types = {}
    for name, found in seen.items():
        found -= {type(None), int} if float in found else {type(None)}
        if len(found) == 1 and (only := found.pop()) in _ARROW:
            types[name] = _ARROW[only]
    return tuple(seen), types
