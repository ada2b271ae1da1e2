"""What finetune, evaluate and predict ask of a kind of task, and what they lend to one."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from bertjax.batching.examples import Marked
from bertjax.config import ModelConfig, TaskSpec
from bertjax.labelled.items import Item
from bertjax.tasks.task import Forward
from bertjax.tokenizer.tokenizer import Encoding, Tokenizer

# MERGED: Puts texts between control tokens: BERT's [CLS] and [SEP], or GPT's three of its own.

MARKERS = ("<|start|>", "<|delimiter|>", "<|extract|>")


def reads_like_bert(model: ModelConfig, tokenizer: Tokenizer) -> bool:
    has_tokens = tokenizer.specials.cls is not None and tokenizer.specials.sep is not None
    return has_tokens and (model.direction == "both" or model.token_types > 1)


@dataclass(frozen=True)
class Frame:
    """It is empty for a GPT that was fine-tuned elsewhere, on bare text."""

    before: tuple[int, ...]
    between: tuple[int, ...]
    after: tuple[int, ...]
    typed: bool
    """Whether a second text has a token type of its own."""
    ends_last: bool
    """Whether only the last token sees the whole sequence."""
    filler: int
    """Stands for a text or a word that has no pieces."""

    def overhead(self, texts: int) -> int:
        return len(self.before) + (texts - 1) * len(self.between) + len(self.after)

    def join(self, first: Sequence[int], second: Sequence[int] | None = None) -> Marked:
        """One sequence, marked at the token that sums it up."""
        start = [*self.before, *first] if second is None else [*self.before, *first, *self.between]
        tokens = np.array([*start, *(second or ()), *self.after] or [self.filler], np.int32)
        mark = np.array([len(tokens) - 1 if self.ends_last else 0])
        return Marked(
            tokens, mark, second=len(start) if self.typed and second is not None else None
        )


def frame_for(model: ModelConfig, tokenizer: Tokenizer, markers: tuple[int, ...]) -> Frame:
    specials = tokenizer.specials
    ids = markers
    if not markers and reads_like_bert(model, tokenizer):
        ids = tuple(i for i in (specials.cls, specials.sep, specials.sep) if i is not None)
    filler = next((i for i in (specials.unk, tokenizer.separator) if i is not None), 0)
    return Frame(
        ids[:1], ids[1:2], ids[2:], model.token_types > 1, model.direction == "left", filler
    )


def cut_pair(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """As if the longer lost its last token until both fit. On a tie, the second loses it."""
    kept = min(len(second), max(room // 2, room - len(first)))
    return first[: room - kept], second[:kept]


Prediction = dict[str, Any]
Example = list[Marked]


@dataclass(frozen=True)
class Setting:
    spec: TaskSpec
    model: ModelConfig
    tokenizer: Tokenizer
    positive: str | None = None
    """The class whose F1 is the data set's official one."""
    answer_rule: str = "squad"
    ranked: bool = False
    """Whether pairs with one first text are candidates, to be ranked by the positive class."""

    @functools.cached_property
    def frame(self) -> Frame:
        return frame_for(self.model, self.tokenizer, self.spec.markers)

    @functools.cached_property
    def label_ids(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.spec.labels)}

    def room(self, texts: int) -> int:
        """How many pieces of so many texts fit one sequence."""
        return self.spec.length - self.frame.overhead(texts)

    def stride(self, size: int) -> int:
        return self.spec.stride or max(1, size // 2)

    def tokenize(self, texts: Iterable[str]) -> dict[str, Encoding]:
        """Each text once, however often it is given."""
        distinct = list(dict.fromkeys(texts))
        return dict(zip(distinct, self.tokenizer.encode_batch(distinct), strict=True))

    def weights(self, labels: np.ndarray) -> np.ndarray:
        given = self.spec.class_weights
        return np.array(given)[labels] if given else np.ones(len(labels))


class Head(NamedTuple):
    name: str
    """Its subtree in a checkpoint."""
    outputs: int
    pooled: bool
    """Whether it reads one state for a whole sequence, rather than one for each token."""
    dropout: bool = True


class Encoded(NamedTuple):
    sequences: list[Marked]
    """Marked where a prediction needs the head's outputs."""
    cut: bool = False
    """Whether some of the text was left out."""
    windowed: bool = False
    detail: Any = None
    """Whatever else the task will need, such as offsets."""


class LabelledTask(Protocol):
    """A class with these members, made from a Setting. tasks/classify.py is a short example."""

    @property
    def setting(self) -> Setting: ...

    @property
    def head(self) -> Head | None:
        """None scores the vocabulary."""

    @property
    def metric(self) -> str:
        """The score that picks the best checkpoint, unless the user names another. The highest
        wins, but for losses, errors and any names in an optional tuple `lower_is_better`."""

    @property
    def fields(self) -> Mapping[str, Any]:
        """A prediction's keys with their types. A tuple of labels stands for a number for each."""

    def encode(self, items: Sequence[Item]) -> list[Encoded]: ...

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        """What to train on: the sequences of each example, with a label for each mark."""

    def losses(self, scores: Array, forward: Forward) -> Array:
        """The loss at each of forward.batch.tables["marks"], [S, T]. A pooled head's scores are
        those at the marks, [S, T, C]; any other's are those of the rows, [R, L, C]."""

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Prediction:
        """`outputs` has the head's scores for each sequence, with a row for each mark."""

    def scores(self, items: Sequence[Item], predictions: Sequence[Prediction]) -> dict[str, Any]:
        """The floats are metrics. Anything else is detail."""


TaskClass = Callable[[Setting], LabelledTask]
