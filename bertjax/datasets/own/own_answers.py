"""The right choices, answer spans and tags in a user's label columns."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Any

from bertjax.config import Reading
from bertjax.datasets.answers import UNKNOWN, placed
from bertjax.datasets.conll import with_iob2
from bertjax.datasets.items import Answer, Item
from bertjax.datasets.own.own_labels import Cell, required
from bertjax.datasets.tables import cells
from bertjax.errors import UserError

logger = logging.getLogger(__name__)

_WAYS = {
    "from-0": "a number from 0",
    "from-1": "a number from 1",
    "letter": "a letter",
    "text": "the choice's text",
}


def choices(
    items: Sequence[Item], column: Sequence[Cell], name: str, reading: Reading
) -> list[Any]:
    """The one way of naming a choice that fits every row."""
    labels = [cells.as_name(required(cell, name)).casefold() for cell in column]
    readings = {
        way: [_index(way, label, item.choices) for label, item in zip(labels, items, strict=True)]
        for way in ([reading.choice_label] if reading.choice_label else _WAYS)
    }
    best = min(readings, key=lambda way: readings[way].count(None))
    if None in readings[best]:
        at = readings[best].index(None)
        raise UserError(
            f"{column[at].place}, has the label {column[at].value!r}, which as {_WAYS[best]} names "
            f"none of its {len(items[at].choices)} choices. Repair it, or give --choice-label."
        )
    for way, indices in readings.items():
        if None not in indices and indices != readings[best]:
            at = next(n for n, index in enumerate(indices) if index != readings[best][n])
            raise UserError(
                f"{column[at].place}, has the label {column[at].value!r}, and every label may be "
                f"{_WAYS[best]} or {_WAYS[way]}. Give --choice-label {best} or {way}."
            )
    logger.info("Each label in %s is %s.", name, _WAYS[best])
    return readings[best]


def _index(way: str, label: str, choices: Sequence[str]) -> int | None:
    index = -1
    if way == "text":
        names = [cells.as_name(choice).casefold() for choice in choices]
        index = names.index(label) if label in names else -1
    elif way == "letter":
        index = (
            ord(match[1]) - ord("a") if (match := re.fullmatch(r"\(?([a-z])[.)]?", label)) else -1
        )
    elif re.fullmatch("[0-9]{1,6}", label):
        index = int(label) - (way == "from-1")
    return index if 0 <= index < len(choices) else None


def spans(
    items: Sequence[Item], column: Sequence[Cell], starts: Sequence[Cell] | None
) -> list[tuple[Answer, ...]]:
    given = (
        dataclasses.replace(item, label=tuple(_answers(cell, starts[n].value if starts else None)))
        for n, (item, cell) in enumerate(zip(items, column, strict=True))
    )
    return [item.label for item in placed(given)]


def _answers(cell: Cell, start: Any) -> list[Answer]:
    value = cell.value
    if isinstance(value, str) and re.match(r"""\s*(\[\s*)?\{\s*['"](text|answer_start)""", value):
        value = cells.as_object(value)
    elif isinstance(value, str) and re.match(r"""\s*\[\s*['"\]]""", value):
        value = cells.as_list(value) if cells.as_list(value) is not None else value
    try:
        if isinstance(value, dict):
            value, start = value["text"], value.get("answer_start")
        texts = value if isinstance(value, list) else [value]
        starts = cells.as_list(start) or ([] if cells.is_empty(start) or start == [] else [start])
        if texts and isinstance(texts[0], dict):
            texts, starts = [t["text"] for t in texts], [t.get("answer_start") for t in texts]
        return [
            Answer(
                str(text).strip(),
                UNKNOWN if at is None else int(cells.as_name(at)) + _indent(str(text)),
            )
            for text, at in zip(texts, starts + [None] * len(texts), strict=False)
            if not cells.is_empty(text)
        ]
    except (LookupError, TypeError, ValueError):
        raise UserError(
            f"{cell.place}, has an answer or a start that cannot be read: {str(value)[:80]!r} at "
            f"{str(start)[:80]!r}. Give a text and a whole number, or "
            '{"text": [...], "answer_start": [...]}.'
        ) from None


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def tagged(items: Sequence[Item], column: Sequence[Cell], name: str) -> list[Item]:
    result = []
    for item, cell in zip(items, column, strict=True):
        words = item.words or tuple(item.texts[0].split())
        tags = cells.as_list(required(cell, name)) or str(cell.value).split()
        if len(tags) != len(words):
            raise UserError(
                f"{cell.place}, has {len(words)} words and {len(tags)} tags in {name!r}. Give one "
                "tag for each word."
            )
        label = tuple(cells.as_name(required(Cell(cell.place, tag), name)) for tag in tags)
        result.append(dataclasses.replace(item, texts=(" ".join(words),), words=words, label=label))
    if len(result) > 1 and all(len(item.label) == 1 for item in result):
        raise UserError(
            f"{items[0].place}, and the rows below have one word each. Give a sentence a row, or a "
            "CoNLL file: no header, a word and its tag a line, a blank line between sentences."
        )
    return with_iob2(result)
