"""Labelled examples and data sets, and the matching of their labels to a model's."""

import itertools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from bertjax.config import Reading
from bertjax.errors import UserError, some_of
from bertjax.io.cells import as_name
from bertjax.upgrades import added_to_hash

log = logging.getLogger(__name__)

NO_START = -1
"""The start of an answer that was given without one."""
MATCH = True
"""The label of a pair that belongs together, and has no score."""
FEW_UNKNOWN = 0.2
"""The share of a data set's labels that a model may lack. More suggests the wrong model or file."""


class Answer(NamedTuple):
    """An answer to a question, as a span of its context."""

    text: str
    start: int
    """In code points of the context."""

    def hashed(self) -> list[Any]:
        """The values that a data set's fingerprint covers."""
        return [self.text, self.start, *sorted(added_to_hash(self).items())]


@dataclass(frozen=True, slots=True)
class Item:
    """One example, whatever file it came from.

    | kind | texts | label |
    |---|---|---|
    | classify | a text, or a pair | a class's name |
    | multilabel | the same | a tuple of names |
    | regress | the same | a float |
    | tag | the words joined by spaces, but see `bounds` | a tuple of tags; entities are IOB2 |
    | span | the question and the context | a tuple of Answers, empty if there is none |
    | choice | the context, and perhaps a question | the right choice's index, from 0 |
    | embed | a pair; `choices` has any hard negatives | a score, or MATCH |
    | lm | a text, or a prompt and its completion | None |
    """

    texts: tuple[str, ...]
    label: Any = None
    """None if the file gives none."""
    id: str = ""
    """The id that the file gives, or else the example's index from 0."""
    place: str = ""
    """For messages, such as "train.tsv, line 4"."""
    choices: tuple[str, ...] = ()
    words: tuple[str, ...] | None = None
    """For tag. None leaves it to the tokenizer to find the words of the text."""
    document: tuple[str, ...] = ()
    """For tag, if the file marks documents: all the words of this item's document."""
    offset: int = 0
    """Where `words` begin in `document`."""
    part: str = ""
    """A part of the set that is also scored alone, such as RACE's high and middle."""
    bounds: tuple[tuple[int, int], ...] | None = None
    """For tag, if the file gives spans of characters: where each word lies in the text."""
    group: str = ""
    """The cell of --group-column. A group's items stay on one side of every split."""

    @property
    def word_bounds(self) -> tuple[tuple[int, int], ...]:
        """The start and end of each of `words` in the text."""
        if self.bounds is not None:
            return self.bounds
        starts = itertools.accumulate((len(word) + 1 for word in self.words or ()), initial=0)
        return tuple((start, following - 1) for start, following in itertools.pairwise(starts))

    @property
    def label_names(self) -> tuple[str, ...]:
        """The classes or tags in the label. A number, a choice or an answer has none."""
        parts = self.label if isinstance(self.label, tuple) else (self.label,)
        return tuple(part for part in parts if isinstance(part, str))

    def hashed(self) -> list[Any]:
        """The values that a data set's fingerprint covers. Runs store that, so this is fixed."""
        label = self.label
        if isinstance(label, tuple):
            label = [each.hashed() if hasattr(each, "hashed") else each for each in label]
        return [self.texts, self.choices, self.words, label, *sorted(added_to_hash(self).items())]


@dataclass(frozen=True)
class Dataset:
    """The examples of one file or split, and the names of their labels."""

    name: str
    """For messages and results: the file's name, or a split's, such as dev_mismatched."""
    kind: str
    items: Sequence[Item]
    labels: tuple[str, ...] = ()
    """The names of the classes or tags, in a fixed order."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Other names that a model may have for a label, such as "1" for "positive"."""
    open_labels: bool = False
    """Whether many of the labels may be new to a model, as in a benchmark with rare classes."""
    read_as: Reading = Reading()
    """The columns and settings with which a user's file was read. Later files follow them."""


def text_key(text: str) -> str:
    """A text without its case or spacing, by which its copies are recognised."""
    # str.split would make an object of every word of a long text.
    return re.sub(r"\s{2,}|[^\S ]", " ", unicodedata.normalize("NFKC", text).casefold()).strip()


def label_key(name: str) -> str:
    """A label without its case, or any space, - or _ between words. -1 is not 1, nor 1-2 12."""
    key = as_name(unicodedata.normalize("NFKC", name)).casefold()
    return re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W_])|(?<=\d)[ _-]+(?=[^\W\d_])", "", key)


def match_labels(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """The data set with its labels spelled and ordered as in a model's `names`.

    Labels match by name, never by position. A few that match none stay, and so count as mistakes.
    """
    counts = Counter(label for item in dataset.items for label in item.label_names)
    if not counts:
        return dataset
    own = set(names)
    found = {x: x if x in own else model_name(x, dataset, names) for x in counts}
    renamed = {label: name for label, name in found.items() if name is not None}
    if unknown := [label for label in counts if label not in renamed]:
        _report_unknown(dataset, names, unknown, counts)
    items = dataset.items
    if any(label != name for label, name in renamed.items()):
        items = [_renamed(item, renamed) for item in items]
    spellings = {other: renamed.get(label, label) for other, label in dataset.spellings.items()}
    return replace(dataset, items=items, labels=tuple(names), spellings=spellings)


def _renamed(item: Item, renamed: dict[str, str]) -> Item:
    if item.label is None:
        return item
    labels = tuple(renamed.get(label, label) for label in item.label_names)
    return replace(item, label=labels[0] if isinstance(item.label, str) else labels)


def model_name(label: str, dataset: Dataset, names: Sequence[str]) -> str | None:
    """Which of a model's `names` stands for one of the data set's labels, if any does."""
    if label in names:
        return label
    others = [other for other, own in dataset.spellings.items() if own == label]
    for spelling in (label, *others, f"__label__{label}"):
        key = label_key(spelling)
        for wanted in (key, f"label{key}" if key.isdecimal() else key):
            if len(matches := [name for name in names if label_key(name) == wanted]) == 1:
                return matches[0]
    # A spelling may also stand in the data, as XNLI's "contradictory" does.
    meant = dataset.spellings.get(label)
    return meant and model_name(meant, replace(dataset, spellings={}), names)


def _report_unknown(
    dataset: Dataset, names: Sequence[str], unknown: list[str], counts: Counter[str]
) -> None:
    first = next(item for item in dataset.items if unknown[0] in item.label_names)
    missed = sum(counts[label] for label in unknown)
    # Most words are O under any scheme, so that says nothing about the match.
    telling = counts.total() - (counts["O"] if "O" not in unknown else 0)
    if dataset.open_labels or first.words is not None:
        too_many = missed > 0.9 * telling >= 9
    else:
        too_many = missed > FEW_UNKNOWN * telling
    if too_many or len(unknown) == len(counts):
        raise UserError(
            f"{first.place or dataset.name}, has the label {unknown[0]!r}, which is not one of the "
            f"model's: {some_of(names)}. The model lacks {missed:,} of the file's "
            f"{counts.total():,} labels. Correct the file, or train with those labels. If the "
            "model's outputs only have other names, evaluate takes those in order as --labels."
        )
    log.warning(
        "%s has labels that the model lacks, which count as mistakes: %s (%s of %s).",
        *(dataset.name, some_of(unknown), f"{missed:,}", f"{counts.total():,}"),
    )


def placed(items: Iterable[Item]) -> list[Item]:
    """The items with each answer's start at a match of its text in the context.

    A wrong start moves to the nearest match, and a missing one becomes the first match.
    """
    moved: list[Item] = []
    repeated = 0

    def place(item: Item, answer: Answer) -> Answer:
        nonlocal repeated
        if answer.start >= 0 and item.texts[1].startswith(answer.text, answer.start):
            return answer
        found = _occurrences(item, answer.text)
        if answer.start == NO_START:
            repeated += len(found) > 1
        else:
            moved.append(item)
        return Answer(answer.text, min(found, key=lambda at: abs(at - answer.start)))

    result = [
        replace(item, label=item.label and tuple(place(item, a) for a in item.label))
        for item in items
    ]
    if moved:
        log.warning(
            f"Answers that were not at their start, and were moved to the nearest match: "
            f"{len(moved):,}. The first is {_name(moved[0])}."
        )
    if repeated:
        log.info(f"Answers with no start and several matches, given the first: {repeated:,}.")
    return result


def _occurrences(item: Item, text: str) -> list[int]:
    """Where `text` starts in the context. Whole words come first: "ten" is not in "often"."""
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
