"""One form for a labelled example, whatever file it came from."""

import dataclasses
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from bertjax.config import Kind, Reading
from bertjax.errors import UserError, some_of
from bertjax.io.cells import as_name
from bertjax.upgrades import added_to_hash


class Answer(NamedTuple):
    text: str
    start: int
    """In code points of the context."""

    def hashed(self) -> list[Any]:
        """Its part of a data set's fingerprint."""
        return [self.text, self.start, *sorted(added_to_hash(self).items())]


@dataclass(frozen=True, slots=True)
class Item:
    """
    | kind | texts | label |
    |---|---|---|
    | classify | a text, or a pair | a class's name |
    | multilabel | the same | a tuple of names |
    | regress | the same | a float |
    | tag | the words joined by spaces | a tuple with a tag for each word; entities are IOB2 |
    | span | the question and the context | a tuple of Answers, empty if there is none |
    | choice | the context, and perhaps a question | the right choice's index, from 0 |
    | lm | a text, or a prompt and its completion | None |
    """

    texts: tuple[str, ...]
    label: Any = None
    """None if the file gives none."""
    id: str = ""
    """The file's own id for it, or else its index from 0."""
    place: str = ""
    """For messages, such as "train.tsv, line 4"."""
    choices: tuple[str, ...] = ()
    words: tuple[str, ...] | None = None
    """For tag. None leaves it to the tokenizer to find the words of the text."""
    document: tuple[str, ...] = ()
    """For tag, if the file marks documents: all the words of this one, shared by its items."""
    offset: int = 0
    """Where `words` begin in `document`."""
    part: str = ""
    """A part of the set that is also scored alone, such as RACE's high and middle."""

    def hashed(self) -> list[Any]:
        """Its part of a data set's fingerprint, which runs store. So this list never changes."""
        label = self.label
        if isinstance(label, tuple):
            label = [each.hashed() if hasattr(each, "hashed") else each for each in label]
        return [self.texts, self.choices, self.words, label, *sorted(added_to_hash(self).items())]


@dataclass(frozen=True)
class Dataset:
    name: str
    """For messages and results: the file's name, or a split's, such as dev_mismatched."""
    kind: Kind
    items: Sequence[Item]
    labels: tuple[str, ...] = ()
    """The names of the classes or tags, in a fixed order."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Other names that a model may have for a label, such as "1" for "positive"."""
    open_labels: bool = False
    """Whether it may hold labels that a model never saw, which then count as mistakes."""
    read_as: Reading = Reading()
    """The columns of a user's file that it came from, and what was said about their labels."""


# MERGED: Matching a data set's labels to a model's, by name and never by position.

logger = logging.getLogger(__name__)


def label_key(name: str) -> str:
    """Ignores case, and spaces, - and _ between words. -1 is not 1, and 1-2 is not 12."""
    key = as_name(unicodedata.normalize("NFKC", name)).casefold()
    return re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W_])|(?<=\d)[ _-]+(?=[^\W\d_])", "", key)


def match_labels(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """The data set with its labels spelt, and ordered, as in `names`."""
    if dataset.kind not in ("classify", "multilabel", "tag"):
        return dataset
    counts = Counter(label for item in dataset.items for label in _labels_of(item))
    found = {label: model_name(label, dataset, names) for label in counts}
    renamed = {label: name for label, name in found.items() if name is not None}
    if unknown := [label for label in counts if label not in renamed]:
        _report(dataset, names, unknown, counts)
    items = dataset.items
    if any(label != name for label, name in renamed.items()):
        items = [_renamed(item, renamed) for item in items]
    spellings = {other: renamed.get(label, label) for other, label in dataset.spellings.items()}
    return replace(dataset, items=items, labels=tuple(names), spellings=spellings)


def _labels_of(item: Item) -> tuple[str, ...]:
    return (item.label,) if isinstance(item.label, str) else item.label or ()


def _renamed(item: Item, renamed: dict[str, str]) -> Item:
    if item.label is None:
        return item
    labels = tuple(renamed.get(label, label) for label in _labels_of(item))
    return replace(item, label=labels[0] if isinstance(item.label, str) else labels)


def model_name(label: str, dataset: Dataset, names: Sequence[str]) -> str | None:
    """Which of a model's `names` stands for one of the data set's labels, if any does."""
    if label in names:
        return label
    others = [other for other, own in dataset.spellings.items() if own == label]
    for spelling in (label, *others):
        key = label_key(spelling)
        for wanted in (key, f"label{key}" if key.isdecimal() else key):
            if len(matches := [name for name in names if label_key(name) == wanted]) == 1:
                return matches[0]
    # A spelling may also stand in the data, as XNLI's "contradictory" does.
    meant = dataset.spellings.get(label)
    return meant and model_name(meant, replace(dataset, spellings={}), names)


def _report(
    dataset: Dataset, names: Sequence[str], unknown: list[str], counts: Counter[str]
) -> None:
    first = next(item for item in dataset.items if unknown[0] in _labels_of(item))
    missed = sum(counts[label] for label in unknown)
    # Most words are O under any scheme, so that says nothing about the match.
    telling = counts.total() - (counts["O"] if "O" not in unknown else 0)
    if (
        not (dataset.open_labels or dataset.kind == "tag")
        or missed > 0.9 * telling >= 9
        or (len(unknown) == len(counts))
    ):
        raise UserError(
            f"{first.place or dataset.name}, has the label {unknown[0]!r}, which is not one of the "
            f"model's: {some_of(names)}. Correct the file, or train with that label. If the "
            "model's outputs only have other names, evaluate takes those in order as --labels."
        )
    logger.warning(
        "%s has labels that the model lacks, which count as mistakes: %s (%s of %s).",
        *(dataset.name, some_of(unknown), f"{missed:,}", f"{counts.total():,}"),
    )


# MERGED: Makes sure that each answer stands where it is said to stand in its context.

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
