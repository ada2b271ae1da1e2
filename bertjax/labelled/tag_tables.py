"""Reshapes the tables that tagged text comes in, so that each row is one text."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from bertjax.io import cells
from bertjax.io.column_names import key
from bertjax.io.tables import UNREAD, Table, TableRow

_SAMPLE = 1000
_WORD = re.compile(r"(word|token|form)s?")
_SENTENCE = re.compile(
    r"(sent|sentence|utterance|doc|document|text|paragraph)(id|idx|index|no|nr|num|number)?|id"
)


def unnested(table: Table) -> Table:
    """Gives a column to the texts of Label Studio's tasks, and of spaCy's pairs."""
    first = list(itertools.islice(table.rows(), _SAMPLE))
    if any(map(_spacy_pair, first)):
        columns = (*(name for name in table.columns if name != UNREAD), "text", "entities")

        def pairs() -> Iterator[TableRow]:
            return (_spacy_pair(row) or row for row in table.rows())

        return replace(table, columns=tuple(dict.fromkeys(columns)), rows=pairs)
    inner = [row.values["data"] for row in first if isinstance(row.values.get("data"), dict)]
    if not inner or "text" in table.columns:
        return table
    fields = tuple(dict.fromkeys(name for data in inner for name in data))

    def tasks() -> Iterator[TableRow]:
        for row in table.rows():
            data = row.values.get("data")
            yield row._replace(values=data | row.values) if isinstance(data, dict) else row

    return replace(table, columns=tuple(dict.fromkeys(table.columns + fields)), rows=tasks)


def _spacy_pair(row: TableRow) -> TableRow | None:
    match cells.as_object(row.values.get(UNREAD) or ""):
        case [str(text), {"entities": list(entities)}]:
            return TableRow(row.number, {"text": text, "entities": entities})
    return None


def with_annotations(table: Table) -> Table:
    """Reduces the `annotations` of Label Studio's tasks to their spans. Its `predictions` are a
    model's, and are not read."""
    if not {"data", "annotations"} <= set(table.columns):
        return table

    def reduced(row: TableRow) -> TableRow:
        if row.problem or not isinstance(row.values.get("data"), dict):
            return row
        try:
            done = [each for each in row.values["annotations"] if not each.get("was_cancelled")]
            versions = [
                [found["value"] for found in each["result"] if "start" in found.get("value", ())]
                for each in [each for each in done if each.get("ground_truth")] or done
            ]
        except (LookupError, TypeError, AttributeError):
            return row._replace(problem="has no annotations in Label Studio's form. Repair it.")
        if not versions:
            return row._replace(problem="was skipped or never annotated. Annotate it.")
        marked = [{(s["start"], s.get("end"), str(s.get("labels"))) for s in v} for v in versions]
        if any(each != marked[0] for each in marked):
            return row._replace(problem="has annotations that differ. Mark one as ground truth.")
        return row._replace(values=row.values | {"annotations": versions[0]})

    return replace(table, rows=lambda: map(reduced, table.rows()))


def by_sentence(table: Table, words: str, tags: str | None, group: str | None = None) -> Table:
    """Joins a table with a word on each row into one with a list of words on each row.

    A sentence ends where a column such as sentence_id has a new value, or else at a blank line.
    The `group` column does not mark sentences, unless nothing else does. Any other table is
    returned as it is.
    """
    first = [row for row in itertools.islice(table.rows(), _SAMPLE) if not row.problem]
    singles = [_is_single(row.values.get(tags or words)) for row in first]
    is_words = tags or _WORD.fullmatch(key(words))
    if not is_words or sum(singles) < 0.95 * len(first) or len(first) < 2:
        return table
    if sum(_is_single(row.values.get(words)) for row in first) < 0.8 * len(first):
        return table
    others = {n: [r.values.get(n) for r in first] for n in table.columns if n not in (words, tags)}
    has_gaps = any(b.number != a.number + 1 for a, b in itertools.pairwise(first))
    if group and (has_gaps or any(_groups(others[name]) for name in others if name != group)):
        others.pop(group, None)
    named = [name for name in others if _SENTENCE.fullmatch(key(name)) and _groups(others[name])]
    unnamed = [name for name in others if _groups(others[name]) and _never_returns(others[name])]
    marking = named or (unnamed if len(unnamed) == 1 and _WORD.fullmatch(key(words)) else [])
    if not marking and not has_gaps:
        return table
    sparse = {name for name in marking if any(map(cells.is_empty, others[name]))}

    def sentences() -> Iterator[list[TableRow]]:
        rows: list[TableRow] = []
        for row in table.rows():
            if rows and _begins(row, rows[-1], marking, sparse):
                yield rows
                rows = []
            rows.append(row)
        yield rows

    def joined(rows: list[TableRow]) -> TableRow:
        values: dict[str, Any] = {
            name: [row.values.get(name) for row in rows] for name in table.columns
        }
        blank = [row for row in rows if row.values.get(words) in (None, "")]
        problems = [row._replace(problem=f"has no word in {words!r}. Fill it in.") for row in blank]
        values[words] = list(map(str, values[words]))
        values |= {name: rows[0].values.get(name) for name in marking}
        bad = next((row for row in rows + problems if row.problem), rows[0])
        return TableRow(bad.number, values, bad.problem)

    table.notes["sentences"] = (
        f"a word a row, in sentences by {', '.join(marking) or 'blank lines'}"
    )
    return replace(table, rows=lambda: map(joined, sentences()), types={})


def _is_single(cell: Any) -> bool:
    if isinstance(cell, str):
        return len(cell.split()) <= 1 and not re.match(r"\s*[\[{].*[\]}]\s*$", cell)
    return not isinstance(cell, list | dict)


def _groups(column: Sequence[Any]) -> bool:
    """Whether a column is filled on the first row, and some rows carry on from the one above."""
    carried = (cells.is_empty(b) or a == b for a, b in itertools.pairwise(column))
    return not cells.is_empty(column[0]) and any(carried)


def _never_returns(column: Sequence[Any]) -> bool:
    runs = Counter(value for value, _ in itertools.groupby(map(str, column)))
    return len(runs) > 1 and all(runs[str(v)] == 1 for v in column if not cells.is_empty(v))


def _begins(row: TableRow, last: TableRow, marking: Sequence[str], sparse: set[str]) -> bool:
    if not marking:
        return row.number > last.number + 1
    filled = (name for name in marking if not cells.is_empty(row.values.get(name)))
    return any(name in sparse or row.values[name] != last.values.get(name) for name in filled)
