"""Rows from a file of any table format."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

from bertjax.config import Reading
from bertjax.errors import UserError
from bertjax.io import delimited, limits, parquet, text
from bertjax.io.cells import Table, TableRow

# MERGED: Rows from JSON and JSONL.

UNREAD = "unread"
"""The column that keeps a row which is not an object."""

_ARROW = {bool: "bool", int: "int64", float: "float64"}


def open_json(path: str, given_encoding: str | None) -> Table:
    encoding = text.find_encoding(path, given_encoding)
    if _is_jsonl(path, encoding):
        return _table(path, lambda: _line_records(path, encoding), "line")
    rows = _rows_of(path, _load(path, encoding))
    return _table(path, lambda: map(_record, itertools.count(1), rows), "row")


def _is_jsonl(path: str, encoding: str) -> bool:
    """By content, since either is often saved under the other's suffix."""
    lines = (line.strip() for _, line in text.decoded_lines(path, encoding) if line.strip())
    first, second = next(lines, ""), next(lines, "")
    if first.startswith("[") or first == "{":
        return False
    if text.source_of(path).suffix in (".jsonl", ".ndjson"):
        return True
    return first.endswith(("}", '"')) and second.startswith(("{", '"'))


def _line_records(path: str, encoding: str) -> Iterator[TableRow]:
    for number, raw in text.decoded_lines(path, encoding):
        if not raw.strip():
            continue
        line, problem = text.mended(raw, encoding)
        try:
            record = _record(number, limits.parse_json(line))
        except ValueError as error:
            reason = getattr(error, "msg", error)
            broken = f"is not valid JSON ({reason}): {line[:30]!r}. Give one whole object a line."
            record = TableRow(number, {UNREAD: line}, broken)
        yield record._replace(problem=problem) if problem else record


def _load(path: str, encoding: str) -> Any:
    lines = text.decoded_lines(path, encoding, strict=True)
    try:
        return limits.parse_json("\n".join(line for _, line in lines))
    except ValueError as error:
        where, reason = "", str(error)
        if isinstance(error, json.JSONDecodeError):
            where = f", line {error.lineno:,},"
            reason = f"{error.msg}, near {error.doc[max(0, error.pos - 15) : error.pos + 15]!r}"
        raise UserError(f"{path}{where} is not valid JSON ({reason}). Repair it.") from None


def _rows_of(path: str, content: Any) -> list[Any]:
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
        if isinstance(content.get("text"), str):
            return [content]
        lists = [v for v in content.values() if isinstance(v, list) and v and type(v[0]) is dict]
        if len(lists) == 1:
            return lists[0]
        if not lists and any(isinstance(value, str) for value in content.values()):
            return [content]
    raise UserError(
        f'{path} has no one list of rows. Give a list of objects, or {{"data": [...]}}.'
    )


def _record(number: int, value: Any) -> TableRow:
    if isinstance(value, dict):
        return TableRow(number, value)
    if isinstance(value, str):
        return TableRow(number, {"text": value})
    problem = "is not a JSON object. Give an object for each row."
    return TableRow(number, {UNREAD: json.dumps(value, ensure_ascii=False)}, problem)


def _table(path: str, records: Callable[[], Iterator[TableRow]], unit: str) -> Table:
    """Reads everything once, since the last row may bring a new key or type."""
    kinds: dict[str, set[type]] = {}
    for record in records():
        for name, value in record.values.items():
            # A long id would lose digits as a float, and may not fit an int64.
            is_long = type(value) is int and abs(value) > 2**53
            kinds.setdefault(name, set()).add(str if is_long else type(value))
    types = {}
    for name, seen in kinds.items():
        seen -= {type(None), int} if float in seen else {type(None)}
        if len(seen) == 1 and (kind := seen.pop()) in _ARROW:
            types[name] = _ARROW[kind]
    return Table(path, tuple(kinds), records, unit, types=types)


Format = Literal["parquet", "squad", "json", "delimited", "conll", "text"]

_SUFFIXES: dict[Format, str] = {
    "json": ".json .jsonl .ndjson",
    "delimited": ".csv .tsv .tab .psv",
    "conll": ".conll .conllu .iob .iob2 .bio",
    "parquet": ".parquet .pq",
}


def format_of(path: str, reading: Reading) -> Format:
    """By content where that is sure, and else by suffix. "text" is whatever is left."""
    source = text.source_of(path)
    if text.read_head(source, 5)[:5] == b"PAR1\x15":
        return "parquet"
    head = text.head_text(path, reading.encoding)
    named = next((f for f, ends in _SUFFIXES.items() if source.suffix in ends.split()), None)
    if named == "json" or re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', head):
        return "squad" if re.search(r'"paragraphs"\s*:\s*\[\s*\{', head) else "json"
    flagged = reading.delimiter or reading.text_column or reading.header
    return named or ("delimited" if flagged else "text")


def open_table(path: str, reading: Reading, like: Reading | None = None) -> Table:
    """The columns that `reading` and `like` name help to find the header."""
    match format_of(path, reading):
        case "parquet":
            return parquet.open_parquet(path)
        case "json" | "squad":
            return open_json(path, reading.encoding)
        case _:
            named = (r.text_column + r.label_column + r.choice_column for r in (reading, like) if r)
            return delimited.open_delimited(path, reading, sum(named, ()))
