"""The classes, sets of classes and numbers in a user's label columns."""

import dataclasses
import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from bertjax.config import Reading
from bertjax.config.reading import Decimal
from bertjax.errors import UserError, some_of
from bertjax.io import cells
from bertjax.labelled.conll import with_iob2
from bertjax.labelled.items import UNKNOWN, Answer, Item, placed

logger = logging.getLogger(__name__)

_SEPARATORS = ";|,；，、"
_NO_VALUE = re.compile(r"#?n/a|nan|null|#[a-z/0]+[!?]", re.IGNORECASE)
_MARKS: tuple[tuple[Decimal, str, str], ...] = (("point", ".", ","), ("comma", ",", "."))
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(\d+|[1-9]\d?\d?([{thousands} ']\d{{3}})+|(?=[{point}]\d))"
        rf"([{point}]\d*)?(e[-+]?\d+)?"
    )
    for mark, point, thousands in _MARKS
}


class Cell(NamedTuple):
    place: str
    value: Any


def required(cell: Cell, column: str) -> Any:
    if cells.is_empty(cell.value):
        raise UserError(f"{cell.place}, has no label in {column!r}. Fill it in, or remove the row.")
    if isinstance(cell.value, dict):
        raise UserError(f"{cell.place}, has an object in {column!r}. Check --label-column.")
    return cell.value


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    unique = sorted(set(names), key=lambda name: (name.casefold(), name))
    is_numeric = all(re.fullmatch(r"[-+]?\d+(\.\d+)?", name) for name in unique)
    return tuple(sorted(unique, key=float) if is_numeric else unique)


def classes(column: Sequence[Cell], name: str, reading: Reading) -> list[str]:
    separator = reading.label_separator
    whole = separator in ("none", "")
    labels = []
    for cell in column:
        value = required(cell, name)
        if not whole and (listed := cells.as_list(value)) is not None:
            if len(listed) > 1:
                raise _several(cell)
            value = required(Cell(cell.place, listed[0] if listed else None), name)
        labels.append(cells.as_name(value))
    known = {label.casefold() for label in labels}
    for label in () if whole else dict.fromkeys(labels):
        parts = re.split(r"\s*[/+&]\s*", label.casefold())
        joined = len(parts) > 1 and known.issuperset(parts)
        if joined or any(mark in label for mark in ([separator] if separator else _SEPARATORS)):
            raise _several(column[labels.index(label)])
    _point_out_strays(column, labels)
    spelling = _spellings(labels)
    return [spelling[label] for label in labels]


def _point_out_strays(column: Sequence[Cell], labels: Sequence[str]) -> None:
    """A spreadsheet's mark for no value, or a word among numbers, is rarely meant as a class."""
    counts = Counter(labels)
    numeric = sum(count for label, count in counts.items() if cells.is_number(label))
    among_numbers = numeric > len(labels) / 2
    strays = [
        label
        for label in counts
        if _NO_VALUE.fullmatch(label) or (among_numbers and not cells.is_number(label))
    ]
    if strays:
        logger.warning(
            "These labels may stand for missing ones, but are read as classes: %s. The first is in "
            "%s.",
            *(some_of(list(map(repr, strays))), column[labels.index(strays[0])].place),
        )
    elif all(label.isdecimal() for label in counts):
        _point_out_total(column, list(map(float, labels)))


def _point_out_total(column: Sequence[Cell], values: Sequence[float]) -> None:
    earlier = values[:-1]
    if earlier and values[-1] not in earlier and math.isclose(values[-1], sum(earlier)):
        logger.warning(
            "%s, has the sum of the labels above it. If it is a total, remove the row.",
            column[-1].place,
        )


def _several(cell: Cell) -> UserError:
    return UserError(
        f"{cell.place}, seems to have several labels: {cell.value!r}. Give --task multilabel or, "
        "if that is the name of one class, --label-separator none."
    )


def class_sets(column: Sequence[Cell], name: str, reading: Reading) -> list[tuple[str, ...]]:
    """An empty cell or list means that no label applies; a null is a label that is missing."""
    lists = [
        cells.as_list(c.value if isinstance(c.value, str) else required(c, name)) for c in column
    ]
    separator = reading.label_separator
    if separator is None:
        separator = _separator([c for c, listed in zip(column, lists, strict=True) if not listed])
    rows = []
    for cell, listed in zip(column, lists, strict=True):
        if listed is None:
            text = str(cell.value)
            listed = [text] if separator in ("none", "") else text.split(separator)
        if any(isinstance(part, list | dict) for part in listed):
            raise UserError(f"{cell.place}, has nested values in {name!r}. Give a list of names.")
        rows.append([cells.as_name(part) for part in listed if not cells.is_empty(part)])
    if width := _vector_width(rows):
        for cell, listed, row in zip(column, lists, rows, strict=True):
            if (row or listed) and not len(row) == len(listed or row) == width:
                raise UserError(
                    f"{cell.place}, has {cell.value!r} in {name!r}. Give a 0 or 1 for each of the "
                    f"{width} labels, or leave the cell empty."
                )
        logger.info("Each cell of %s has a 0 or 1 for every label. Labels are numbered.", name)
        return [
            tuple(str(n) for n, part in enumerate(row) if cells.TICKS[part.lower()]) for row in rows
        ]
    spelling = _spellings([part for row in rows for part in row])
    return [in_order(spelling[part] for part in row) for row in rows]


def _vector_width(rows: Sequence[list[str]]) -> int:
    """The number of labels if each row ticks them off, or 0 if it names those that apply."""
    if not any(rows) or not all(cells.is_tick(part) for row in rows for part in row):
        return 0
    (width, _), *others = Counter(len(row) for row in rows if row).most_common()
    repeats = any(len(set(row)) < len(row) for row in rows)
    return width if width > 1 and (repeats or not others) else 0


def _separator(column: Sequence[Cell]) -> str:
    first = {mark: next((c for c in column if mark in str(c.value)), None) for mark in _SEPARATORS}
    found = {mark: cell for mark, cell in first.items() if cell}
    if len(found) > 1:
        one, other, *_ = found
        raise UserError(
            f"{found[other].place}, has {other!r} in its labels, and {found[one].place}, has "
            f"{one!r}. Say which separates labels with --label-separator."
        )
    if not found:
        logger.info("No cell has labels joined by ; or | or a comma (see --label-separator).")
    return next(iter(found), "none")


def ticked(columns: dict[str, list[Cell]]) -> list[tuple[str, ...]]:
    """The names of the columns that hold a 1."""
    rows = []
    for row in zip(*columns.values(), strict=True):
        ticks = {}
        for name, cell in zip(columns, row, strict=True):
            if not cells.is_tick(required(cell, name)):
                raise UserError(
                    f"{cell.place}, has {cell.value!r} in {name!r}. Give 0 or 1, or name the "
                    "labels' columns with --label-column."
                )
            ticks[name] = cells.TICKS[cells.as_name(cell.value).lower()]
        rows.append(in_order(name for name in ticks if ticks[name]))
    return rows


def _spellings(labels: Sequence[str]) -> dict[str, str]:
    """Each spelling's most common form, among those that differ only in case."""
    counts = Counter(labels)
    forms: dict[str, list[str]] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label.swapcase())):
        forms.setdefault(unicodedata.normalize("NFKC", label).casefold(), []).append(label)
    stems: dict[str, str] = {}
    for form, (usual, *others) in forms.items():
        if others:
            logger.info("The label %r is also written %s.", usual, ", ".join(map(repr, others)))
        stem = re.sub(r"(?<=\D)[ _-](?=\D)|[.!?'\"]+$|^['\"]", "", form)
        if (alike := stems.setdefault(stem, usual)) != usual:
            logger.warning("The labels %r and %r look alike, and are two classes.", alike, usual)
    return {label: same[0] for same in forms.values() for label in same}


def numbers(column: Sequence[Cell], name: str, reading: Reading) -> list[float]:
    values = []
    for cell in column:
        text = _numeral(required(cell, name))
        own = reading.decimal if reading.decimal and isinstance(cell.value, str) else "point"
        digits = re.sub("[, ']" if own == "point" else "[. ']", "", text).replace(",", ".")
        if not _NUMBERS[own].fullmatch(text) or not math.isfinite(float(digits)):
            raise UserError(
                f"{cell.place}, has {cell.value!r} in {name!r}, which is not a finite number with "
                f"a decimal {own}. Repair it, or check --label-column and --decimal."
            )
        values.append(float(digits))
    _point_out_total(column, values)
    return values


def decimal_mark(column: Sequence[Cell], trained: Decimal | None) -> Decimal | None:
    """Whether 1,234 is about one or a thousand: as any other row shows, or else as in training."""
    written = [(cell, _numeral(cell.value)) for cell in column if isinstance(cell.value, str)]
    for _, text in written:
        fits = [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text)]
        if len(fits) == 1:
            return fits[0]
    for cell, text in () if trained else written:
        if "," in text and _NUMBERS["comma"].fullmatch(text):
            raise UserError(
                f"{cell.place}, has {cell.value!r}, whose comma may mark decimals or thousands. "
                "Give --decimal comma or --decimal point."
            )
    return trained


def _numeral(value: Any) -> str:
    return unicodedata.normalize("NFKC", str(value)).strip().lower().replace("−", "-")


# MERGED: The right choices, answer spans and tags in a user's label columns.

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
