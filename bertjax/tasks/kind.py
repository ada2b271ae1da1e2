"""The record that describes a kind of task to finetune, evaluate, predict and export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bertjax.config import TaskSpec, Windowing
from bertjax.families.family import HfTask
from bertjax.labelled.benchmark import Recipe
from bertjax.labelled.items import Dataset, Item
from bertjax.labelled.schemas import Schema
from bertjax.tasks.labelled import LabelledTask, Setting, TaskClass
from bertjax.tasks.tuning import Tuning

Values = Mapping[str, Any]
"""A prediction or a report, whose keys depend on the kind."""


class InputForm(NamedTuple):
    """What `model.predict` takes as one input."""

    keys: tuple[str, ...] = ("text", "pair")
    """A dict's keys, with the texts in order. A tuple of two fills the first and the last."""
    texts: int | None = None
    """How many texts. 0 is any number, and None as many as the model was trained on."""
    usage: str = ""
    """The form in words, for errors. Empty describes one text or a pair."""


@dataclass(frozen=True, kw_only=True)
class TaskKind:
    """One value of --task. To add one, define it beside its class and list it in tasks/kinds.py."""

    schema: Schema
    """The kind's name, the columns that it reads, and how a dev set is held out."""
    summary: str
    """What the model predicts, for the model card."""
    task: TaskClass
    """The class that encodes the texts, and gives the loss, the predictions and the scores."""
    objective: Callable[[LabelledTask], Tuning] = Tuning
    """Gives the task its heads and its training loss."""
    hf_task: HfTask | None
    """The class that an export has in transformers, less the family's name. With None, only a kind
    that makes vectors can export."""
    problem_type: str | None = None
    """The key of that name in an export's config.json, for kinds that share a class."""
    show: Callable[[Values], str]
    """Formats a prediction for the terminal."""
    recipe: Recipe = Recipe(epochs=3, batch_size=32, learning_rate=3e-5, length=128)
    """The defaults for a user's own files. A benchmark has its own. The length is only for running
    text, which would fill any length."""
    plan: Callable[[TaskSpec, Dataset], TaskSpec] = lambda spec, train: spec
    """Adds to the spec what the training set decides, such as the labels."""
    fit: Callable[[Setting, Dataset, Windowing], TaskSpec] = lambda setting, *_: setting.spec
    """Fits the spec's limits to the tokens of a user's training set, where none were given."""
    inputs: InputForm = InputForm()
    settings: tuple[str, ...] = ()
    """The optional settings that apply, of stride, document_context, answer_length, answer_rule,
    threshold, calibrate and both_orders. The others are refused."""
    has_head: bool = True
    """False trains a left-to-right model to predict its own vocabulary, with no special tokens."""
    makes_vectors: bool = False
    """Whether the model is a sentence embedder: it starts from, and exports as, a folder for
    sentence-transformers, and reads texts with no tokens added for the task."""
    has_head_dropout: bool = True
    """False refuses --head.dropout for a linear head, where it would have no effect."""
    independent_labels: bool = False
    """Whether each label is a yes or no, which --class-weights balances against its absence."""
    weighted_metric: Callable[[TaskSpec], str | None] = lambda spec: None
    """The score that picks a checkpoint under --class-weights. None is the task's usual one."""
    keeps_unused_labels: bool = False
    """Whether an earlier head is trained further even if the data lacks some of its labels."""
    unscored_key: str | None = None
    """A prediction's key with a value for every label. An evaluation keeps those as an array, and
    drops them if examples x labels is very large."""
    notes: Callable[[Values], list[str]] = lambda report: []
    """Lines to print under a report's metrics."""
    learned_nothing: Callable[[Values, Sequence[Item], Sequence[Values]], str | None] = (
        lambda report, items, predictions: None
    )
    """Says how a model is no better than a constant answer on a dev set, or returns None."""

    @property
    def name(self) -> str:
        return self.schema.kind
