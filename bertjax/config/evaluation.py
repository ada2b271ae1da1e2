"""The settings of evaluate and predict."""

from dataclasses import dataclass
from typing import Literal

from bertjax.config.fields import as_tuples, within
from bertjax.config.finetuning import Overlap, Windowing, threshold_values
from bertjax.config.inference import Retrieval, UseConfig
from bertjax.config.pretraining import CorpusConfig
from bertjax.config.reading import InputReading, Reading
from bertjax.config.training import ClusterConfig
from bertjax.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Predicting(Windowing):
    """How a fine-tuned model is run."""

    labels: tuple[str, ...] = ()
    """Names for the model's outputs, in order, in place of its own."""
    threshold: tuple[float | str, ...] = ()
    """In place of the model's own: the probability from which the positive class, or a label of
    multilabel, is given. LABEL=0.3 sets one label's. evaluate also takes f1, precision:0.9 or
    recall:0.9, and tunes for that. For span: abstain if no answer outscores the best span by more
    than this."""
    batch_size: int | None = None
    """Rows in a batch. None suits the device. It changes no result."""
    pack: bool = True
    """Let short sequences share a row. It changes no result."""
    top_k: int | None = None
    """For predict with span: also list this many of the best distinct answers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "threshold", threshold_values(self.threshold))
        within(self, "", "batch_size top_k", 1)


@dataclass(frozen=True, kw_only=True)
class ZeroShot:
    """For GPT-2's zero-shot tasks. None leaves each to the task."""

    variant: str | None = None
    """For WikiText: whole, articles or joined-rows. For cnn-dailymail: tldr, no-hint, random-3 or
    lead-3."""
    detokenize: bool | None = None
    """Undo the data set's spacing before the model reads it."""
    max_new_tokens: int | None = None
    """For a task that generates: the most tokens in each text."""
    seed: int = 0
    """The seed for sampling summaries, stories and completions, and for the masks of mlm."""


@dataclass(frozen=True, kw_only=True)
class Completing:
    """For lm on prompts and their completions: how the model writes its own."""

    completions: bool | None = None
    """Generate completions, for exact match and ROUGE. None does so wherever there are prompts."""
    temperature: float = 0.0
    """The softmax temperature of the completions. 0 is greedy decoding."""
    stop: tuple[str, ...] = ()
    """End a completion before the first of these strings. In a flag, \\n is a newline."""


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(Retrieval, Completing, ZeroShot, Predicting, Reading, UseConfig):
    """Score a model on labelled data, or on a zero-shot task such as lambada or wikitext2."""

    task: str | None = None
    """A benchmark, the kind of your own file, retrieval, or mlm for a BERT's masked loss on a
    corpus. None is the model's own task."""
    data: str = ""
    """The labelled file, or a folder that holds the split."""
    split: Literal["train", "dev", "test"] | None = None
    """The split to score. None is dev or, for a zero-shot task, the paper's."""
    language: str | None = None
    """For a benchmark in several languages: score only this one."""
    limit: int | None = None
    """Score a sample of this many examples, or this many first lines of a running text."""
    overlap: Overlap | None = None
    """Whether examples that the run trained on, or chose its checkpoint by, count in the scores.
    drop scores them apart. None drops them from your own data, and keeps a benchmark's."""
    answer_rule: Literal["squad", "squad2", "mixed"] | None = None
    """How answers are compared. mixed suits Chinese. None is the data set's official rule."""
    submission: str | None = None
    """For GLUE and SQuAD: a folder for the files that their servers take."""
    other_models: tuple[str, ...] = ()
    """Further models to score on the same examples, each with its difference from the first.
    --model A B is short for this."""
    report: str | None = None
    """An .html file for a page of the scores, their curves and the worst mistakes."""
    errors: str | None = None
    """A .csv, .tsv, .jsonl or .parquet file for all the mistakes, worst first."""
    overwrite: bool = False
    """Replace the files of --report and --errors if they exist."""
    corpus: CorpusConfig = CorpusConfig()
    hosts: ClusterConfig = ClusterConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k is not None:
            raise UserError(
                "--top-k lists answers for predict, and changes no score. Leave it out."
            )
        within(self, "", "limit max_new_tokens", 1)
        within(self, "", "seed", 0, 2**32)
        within(self, "", "temperature", 0)
        as_tuples(self, "other_models stop")


@dataclass(frozen=True, kw_only=True)
class PredictConfig(Predicting, InputReading, UseConfig):
    """Label texts with a fine-tuned model: one result for each input, in order."""

    text: str | None = None
    """The text to label, or a question's context."""
    pair: str | None = None
    """The second text, for a model that reads pairs."""
    question: str | None = None
    """A question about the text."""
    choices: tuple[str, ...] = ()
    """For choice: the texts to choose among."""
    input: str | None = None
    """A table (CSV, TSV, JSON, JSONL, Parquet, .xlsx), CoNLL, or text with one input a line."""
    out: str | None = None
    """A .csv, .tsv, .jsonl or .parquet file for the input's columns and the results."""
    overwrite: bool = False
    """Replace the output file if it exists."""
