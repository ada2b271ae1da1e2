"""The interface of a fine-tuning task, and the types that its methods take and return."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypedDict

import numpy as np
from jax import Array

from bertjax.config import ModelConfig, TaskSpec
from bertjax.labelled.items import Item
from bertjax.tasks.decisions import positive_of
from bertjax.tasks.task import Forward
from bertjax.tokenizer.compact import token_ids
from bertjax.tokenizer.frame import Frame, Marked, task_frame
from bertjax.tokenizer.tokenizer import Encoding, Tokenizer


class Entity(TypedDict):
    """An entity that a tagger found. `start` and `end` count characters of the input."""

    start: int
    end: int
    label: str
    text: str
    probability: float


class FoundAnswer(TypedDict):
    """One of a reader's best answers. `start` and `end` count characters of the context."""

    answer: str
    start: int
    end: int
    probability: float


class Prediction(TypedDict, total=False):
    """A fine-tuned model's result for one input: a dict with the keys of its kind of task."""

    label: str | float
    """For classify: the class. For regress: the number. For choice: the choice's index, from 0."""
    labels: list[str]
    """For multilabel: every label whose probability is over a half, or reaches its threshold."""
    probability: float
    """For classify, choice and span: the probability of the answer given."""
    probabilities: dict[str, float] | list[float]
    """For classify and multilabel: the probability of each label. For choice: of each choice."""
    choice: str
    """For choice: the text of the chosen one."""
    answer: str
    """For span: the answer, or "" if there is none."""
    start: int
    """For span: the answer's first character in the context."""
    end: int
    """For span: the character after the answer's last."""
    margin: float
    """For span: the score of giving no answer, less that of the best span."""
    top_answers: list[FoundAnswer]
    """For span, with top_k: the best distinct answers, best first."""
    entities: list[Entity]
    """For tag: the entities or, with tags such as parts of speech, every word."""
    words: list[str]
    """For tag: the words of the input. Raw text is split as the training data were."""
    tags: list[str]
    """For tag: the tag of each word."""
    cosine: float
    """For embed: the cosine between the vectors of a pair's two texts."""
    error: str
    """Why a row of a table could not be read. Such a row has no other key."""


Example = list[Marked]
"""The sequences that share one loss, such as a question's choices."""


@dataclass(frozen=True)
class Setting:
    """What a task is built from: its spec, the model and tokenizer, and the rules of scoring."""

    spec: TaskSpec
    model: ModelConfig
    tokenizer: Tokenizer
    positive: str | None = None
    """The class whose F1 is reported: a benchmark's own, or else the spec's if there are two."""
    answer_rule: str = "squad"
    ranked: bool = False
    """Whether pairs with one first text are candidates, to be ranked by the positive class."""

    def __post_init__(self) -> None:
        if self.positive is None:
            object.__setattr__(self, "positive", positive_of(self.spec))

    @functools.cached_property
    def frame(self) -> Frame:
        """The special tokens that go round a text or a pair."""
        return task_frame(self.model, self.tokenizer, self.spec.markers)

    @functools.cached_property
    def label_ids(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.spec.labels)}

    @property
    def cuts(self) -> bool:
        """Whether to read as the papers do, which cuts what is over the length."""
        return self.spec.cut != "never"

    def room(self, texts: int) -> int:
        """Returns how many tokens of text fit in a sequence of `texts` texts."""
        return self.spec.length - self.frame.overhead(texts)

    def stride(self, size: int) -> int:
        """Returns the step between windows that hold `size` tokens."""
        return self.spec.stride or max(1, size // 2)

    def tokenize(self, texts: Iterable[str]) -> dict[str, Encoding]:
        """Returns the encoding of each distinct text."""
        distinct = list(dict.fromkeys(texts))
        return dict(zip(distinct, self.tokenizer.encode_batch(distinct), strict=True))

    def token_ids(self, texts: Iterable[str]) -> dict[str, np.ndarray]:
        """Returns the ids of each distinct text, in far less memory than `tokenize`."""
        distinct = list(dict.fromkeys(texts))
        return dict(zip(distinct, token_ids(self.tokenizer, distinct), strict=True))

    def weights(self, labels: np.ndarray) -> np.ndarray:
        """Returns the class weight of each label id."""
        given = self.spec.class_weights
        return np.array(given)[labels] if given else np.ones(len(labels))


class Head(NamedTuple):
    """A task's output layer."""

    name: str
    """The name of its weights in a checkpoint."""
    outputs: int
    pooled: bool
    """Whether it reads one state for a whole sequence, rather than one for each token."""
    dropout: bool = True


class Encoded(NamedTuple):
    """One item as the model's input."""

    sequences: list[Marked]
    """Tokens with their marks: the positions at which the head's outputs are read."""
    cut: bool = False
    """Whether some of the text was left out."""
    windowed: bool = False
    """Whether the text is read in several windows."""
    detail: Any = None
    """Whatever else the task will need, such as offsets."""
    parts: Sequence[slice] = (slice(None),)
    """The sequences of each training example, if there are too many windows for one."""
    spellings: tuple[str, ...] = ()
    """For the log: the special tokens' spellings that were read as text. A task leaves it empty."""


class LabelledTask(Protocol):
    """A fine-tuning task: any class with these members that is built from a Setting.

    An optional method `calibrate(dev: Sequence[Scored])` may return new values for fields of the
    spec, such as `threshold`. They are used for the dev scores and saved with the checkpoint.
    """

    @property
    def setting(self) -> Setting: ...

    @property
    def head(self) -> Head | None:
        """The output layer. None predicts tokens through the tied embedding."""

    @property
    def metric(self) -> str:
        """The score that picks the best checkpoint, unless the user names another. The highest
        wins, but for losses, errors and any names in an optional tuple `lower_is_better`."""

    @property
    def fields(self) -> Mapping[str, Any]:
        """A prediction's keys with their types. A tuple of labels stands for a number for each."""

    def encode(self, items: Sequence[Item]) -> list[Encoded]:
        """Turns each item into token sequences."""

    def examples(self, item: Item, encoded: Encoded) -> list[Example]:
        """Returns an item's training examples: their sequences, with a label for each mark."""

    def losses(self, scores: Array, forward: Forward) -> Array:
        """Returns the loss at each of forward.batch.tables["marks"], [S, T]. A pooled head's scores
        are those at the marks, [S, T, C]; any other head's are those of whole rows, [R, L, C]."""

    def predict(self, item: Item, encoded: Encoded, outputs: list[np.ndarray]) -> Mapping[str, Any]:
        """Returns an item's prediction. `outputs` has the head's scores for each sequence, with a
        row for each mark."""

    def scores(self, items: Sequence[Item], predictions: Sequence[Any]) -> dict[str, Any]:
        """Scores a data set's predictions. The floats are metrics, and anything else is detail."""


TaskClass = Callable[[Setting], LabelledTask]


class Scored(NamedTuple):
    """An item with its encoding and the head's scores: the arguments of a task's `predict`."""

    item: Item
    encoded: Encoded
    outputs: list[np.ndarray]
