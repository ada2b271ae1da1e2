"""Makes sure that each answer stands where it is said to stand in its context."""

import dataclasses
import logging
import re
from collections.abc import Iterable

from bertjax.datasets.items import Answer, Item
from bertjax.errors import UserError

logger = logging.getLogger(__name__)

UNKNOWN = -1
"""The start of an answer that was given without one."""


def placed(items: Iterable[Item]) -> list[Item]:
    """A wrong start is moved to the nearest match, and an unknown one becomes the first."""
    moved: list[Item] = []
    repeated = 0

    def place(item: Item, answer: Answer) -> Answer:
        nonlocal repeated
        if answer.start >= 0 and item.texts[1].startswith(answer.text, answer.start):
            return answer
        found = _occurrences(item, answer.text)
        if answer.start == UNKNOWN:
            repeated += len(found) > 1
        else:
            moved.append(item)
        return Answer(answer.text, min(found, key=lambda at: abs(at - answer.start)))

    result = [
        dataclasses.replace(item, label=item.label and tuple(place(item, a) for a in item.label))
        for item in items
    ]
    if moved:
        logger.warning(
            f"Answers that were not at their start, and were moved to the nearest match: "
            f"{len(moved):,}. The first is {_name(moved[0])}."
        )
    if repeated:
        logger.info(f"Answers with no start and several matches, given the first: {repeated:,}.")
    return result


def _occurrences(item: Item, text: str) -> list[int]:
    """As whole words if it is there so: "ten" is not meant inside "often"."""
    for pattern in (rf"(?<!\w){re.escape(text)}(?!\w)", re.escape(text)):
        if found := [match.start() for match in re.finditer(pattern, item.texts[1])]:
            return found
    raise UserError(
        f"{_name(item)}, has the answer {text!r}, which is not in its context. Copy it exactly, or "
        "leave it empty if there is none."
    )


def _name(item: Item) -> str:
    question = f"question {item.id}"
    return item.place if item.place.endswith(question) else f"{item.place}, {question}"
