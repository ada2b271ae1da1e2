"""Streams items through a fine-tuned model."""

import collections
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from bertjax.config import ModelConfig, Predicting, TaskSpec, Windowing
from bertjax.errors import DivergedError, UserError
from bertjax.inference.forward import Reader
from bertjax.inference.network import Network
from bertjax.inference.scoring import score_reader
from bertjax.labelled.benchmark import Benchmark
from bertjax.labelled.items import Dataset, Item, label_key, model_name
from bertjax.metrics import best_threshold
from bertjax.tasks.labelled import Encoded, LabelledTask, Prediction, Setting
from bertjax.tasks.span import Span, gold_answers
from bertjax.tasks.task import Params
from bertjax.tasks.tuning import Tuning

log = logging.getLogger(__name__)

ENCODED_TOGETHER = 256
_ONLY_FOR = {
    "stride": ("tag", "span", "lm"),
    "document_context": ("tag",),
    "answer_length": ("span",),
}


class Read(NamedTuple):
    """An item, and all that the model made of it."""

    item: Item
    encoded: Encoded
    outputs: list[np.ndarray]


class Predictor:
    """Holds compiled programs, which depend only on the task's head."""

    def __init__(
        self, network: Network, task: LabelledTask, rows: int | None = None, pack: bool = True
    ) -> None:
        tuning = Tuning(task)

        def features(params: Params, *rows: Array) -> Array:
            states = network.transform(params, *rows, keep_states=True).states
            return tuning.features(params, network.backend, states, rows)

        def head(params: Params, x: Array, labels: Array) -> Array:
            return tuning.head_scores(params, network.backend, x)

        make = functools.partial(Reader, network, features, head)
        self._reader = make(rows, pack) if task.head else score_reader(network, rows, pack)

    def read(
        self, task: LabelledTask, items: Iterable[Item], params: Params | None = None
    ) -> Iterator[Read]:
        jobs = ((pair, len(pair[1].sequences), pair[1].sequences) for pair in encoded(task, items))
        for pair, outputs in self._reader.read(jobs, params):
            read = Read(*pair, list(outputs))
            if not all(np.isfinite(output).all() for output in read.outputs):
                raise DivergedError(
                    f"The model's output is not finite for {read.item.place or 'an input'}. Its "
                    "weights are damaged, or its training diverged: try a lower learning rate."
                )
            yield read

    def predict(self, task: LabelledTask, items: Iterable[Item]) -> Iterator[Prediction]:
        counts: collections.Counter[str] = collections.Counter()
        for read in self.read(task, items):
            count(counts, read.encoded)
            yield task.predict(*read)
        report_long_texts(counts, "inputs", task.setting.spec.length)


def encoded(task: LabelledTask, items: Iterable[Item]) -> Iterator[tuple[Item, Encoded]]:
    stream = iter(items)
    while group := list(itertools.islice(stream, ENCODED_TOGETHER)):
        yield from zip(group, task.encode(group), strict=True)


def count(counts: collections.Counter[str], one: Encoded) -> None:
    counts.update(n=1, cut=one.cut, windowed=one.windowed)


def report_long_texts(counts: Mapping[str, Any], what: str, length: int) -> None:
    of = f"of the {counts['n']:,} {what}"
    if counts["cut"]:
        log.warning(f"{counts['cut']:,} {of} were cut to fit {length} tokens (--length).")
    if counts["windowed"]:
        log.info(f"{counts['windowed']:,} {of} are over {length} tokens, and are read in windows.")


def with_windowing(spec: TaskSpec, settings: Windowing, model: ModelConfig) -> TaskSpec:
    names = (field.name for field in dataclasses.fields(Windowing))
    given = {name: value for name in names if (value := getattr(settings, name)) is not None}
    if given.get("length", 0) > model.max_positions:
        raise UserError(
            f"--length is {settings.length}, and the model reads {model.max_positions} at most."
        )
    for name, kinds in _ONLY_FOR.items():
        if given.get(name) and spec.kind not in kinds:
            flag = name.replace("_", "-")
            raise UserError(f"--{flag} is for {' or '.join(kinds)}, and this task is {spec.kind}.")
    return dataclasses.replace(spec, **given)


def with_settings(spec: TaskSpec, settings: Predicting, model: ModelConfig) -> TaskSpec:
    if settings.labels and not len(settings.labels) == len({*settings.labels}) == len(spec.labels):
        raise UserError(
            f"--labels must give {len(spec.labels)} different names, one for each of the model's: "
            f"{', '.join(spec.labels) or 'its outputs are not classes'}."
        )
    own = [label_key(name) for name in spec.labels]
    for old, new in zip(spec.labels, settings.labels, strict=False):
        if label_key(new) != label_key(old) and label_key(new) in own:
            log.warning(f"--labels goes by position, so what the model calls {old} is now {new}.")
    if settings.threshold is not None and spec.kind != "span":
        raise UserError(f"--threshold is for answering questions, and this task is {spec.kind}.")
    threshold = spec.threshold if settings.threshold is None else settings.threshold
    spec = dataclasses.replace(spec, labels=settings.labels or spec.labels, threshold=threshold)
    return with_windowing(spec, settings, model)


# MERGED: A data set's scores, from every one of its predictions.


class Evaluation(NamedTuple):
    report: dict[str, Any]
    predictions: list[Prediction]


def scored_as(setting: Setting, benchmark: Benchmark | None, dataset: Dataset) -> Setting:
    """With the benchmark's rules for scoring, in the model's names for the labels."""
    if benchmark is None:
        return setting
    positive = benchmark.positive and model_name(benchmark.positive, dataset, setting.spec.labels)
    return dataclasses.replace(
        setting, positive=positive, ranked=benchmark.ranked, answer_rule=benchmark.answer_rule
    )


def evaluate(
    task: LabelledTask, dataset: Dataset, reads: Iterable[Read], tune: bool = False
) -> Evaluation:
    """With `tune`, a no-answer threshold is first fitted to this very set, as in the paper."""
    items = dataset.items
    if tune and isinstance(task, Span) and task.setting.spec.threshold is not None:
        reads = list(reads)
        task = _tuned(task, reads)
    counts: collections.Counter[str] = collections.Counter()
    predictions = []
    for read in reads:
        count(counts, read.encoded)
        predictions.append(task.predict(*read))
    report = {"data": dataset.name, **task.scores(items, predictions), **counts}
    if task.setting.spec.threshold is not None:
        report["threshold"] = task.setting.spec.threshold
    for part in sorted({item.part for item in items} - {""}):
        chosen = [at for at, item in enumerate(items) if item.part == part]
        scores = task.scores([items[at] for at in chosen], [predictions[at] for at in chosen])
        report.setdefault("parts", {})[part] = metrics_of(scores) | {"n": len(chosen)}
    return Evaluation(report, predictions)


def metrics_of(report: dict[str, Any]) -> dict[str, float]:
    return {k: v for k, v in report.items() if isinstance(v, float) and k != "threshold"}


def _tuned(task: Span, reads: Sequence[Read]) -> Span:
    def with_threshold(threshold: float | None) -> Span:
        spec = dataclasses.replace(task.setting.spec, threshold=threshold)
        return dataclasses.replace(task, setting=dataclasses.replace(task.setting, spec=spec))

    answering = with_threshold(None)
    best = [answering.predict(*read) for read in reads]
    gold = gold_answers([read.item for read in reads])
    answers, margins = ([each[key] for each in best] for key in ("answer", "margin"))
    return with_threshold(best_threshold(gold, answers, margins, task.setting.answer_rule))
