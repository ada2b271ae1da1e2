"""Reads SQuAD's JSON: versions 1.1 and 2.0, and XQuAD."""

from pathlib import Path
from typing import Any

from bertjax.errors import UserError
from bertjax.io import limits
from bertjax.io.text import read_text
from bertjax.labelled.items import Answer, Dataset, Item, placed

_TYPES: dict[type, str] = {list: "a list", str: "a string"}


def read_squad(path: str, encoding: str | None = None) -> Dataset:
    name = Path(path).name
    root = parse_json(read_text(path, encoding), path)
    items: dict[str, Item] = {}
    for a, article in enumerate(field(root, "data", list, path), 1):
        for p, paragraph in enumerate(field(article, "paragraphs", list, f"{path}, article {a}")):
            where = f"{path}, article {a}, paragraph {p + 1}"
            context = field(paragraph, "context", str, where)
            for entry in field(paragraph, "qas", list, where):
                question = field(entry, "question", str, f"{where}, one of its qas")
                key = str(len(items) if entry.get("id") is None else entry["id"])
                if key in items:
                    raise UserError(f"{where}: the id {key} is used twice. Give each its own.")
                answers = _answers(entry, f"{path}, question {key}")
                items[key] = Item((question, context), answers, key, f"{name}, question {key}")
    if not items:
        raise UserError(f"{path} holds no questions. Check that it is the right file.")
    return Dataset(name, "span", placed(items.values()))


def parse_json(text: str | bytes, where: str) -> Any:
    try:
        return limits.parse_json(text)
    except ValueError as error:
        raise UserError(f"{where} is not valid JSON: {error}. Repair it.") from None


def field(holder: Any, key: str, kind: type, where: str) -> Any:
    """The value of `key` in a JSON object, which must be of type `kind`."""
    if not isinstance(holder, dict) or not isinstance(holder.get(key), kind):
        raise UserError(f'{where} should be a JSON object whose "{key}" is {_TYPES[kind]}.')
    return holder[key]


def _answers(entry: dict[str, Any], where: str) -> tuple[Answer, ...] | None:
    if entry.get("is_impossible") is True:
        return ()
    if entry.get("answers") is None:
        return None
    inside = f"{where}: each answer"
    return tuple(
        Answer(field(answer, "text", str, inside), _start(answer, inside))
        for answer in field(entry, "answers", list, where)
    )


def _start(answer: dict[str, Any], where: str) -> int:
    # Annotation tools and data frames write 15 as "15" or 15.0.
    digits = str(answer.get("answer_start")).removesuffix(".0")
    if not digits.removeprefix("-").isdecimal():
        raise UserError(f'{where} should have a whole number as its "answer_start".')
    return int(digits)
