"""One form for a labelled example, whatever file it came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bertjax.config import Kind, Reading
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
