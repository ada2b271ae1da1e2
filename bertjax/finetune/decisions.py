"""A run's positive class, threshold and calibration: from its settings, and in its messages."""

import dataclasses
import logging
from collections import Counter

from bertjax.config import FinetuneConfig, TaskSpec
from bertjax.errors import UserError
from bertjax.finetune.data import Splits
from bertjax.labelled.items import model_name
from bertjax.tasks.decisions import has_positive, label_named, positive_by_name

log = logging.getLogger(__name__)


def with_decisions(spec: TaskSpec, config: FinetuneConfig, splits: Splits) -> TaskSpec:
    """Returns a new run's spec with its positive class."""
    if not has_positive(spec):
        if config.positive is not None:
            found = f"there are {len(spec.labels):,}"
            found = found if spec.kind == "classify" else f"this task is {spec.kind}"
            raise UserError(
                f"--positive is for classify with two classes, and {found}. Leave it out."
            )
        return spec
    positive, reason = _positive(spec, config, splits)
    log.info(f"The positive class is {positive}, {reason} (--positive).")
    return dataclasses.replace(spec, positive=positive)


def _positive(spec: TaskSpec, config: FinetuneConfig, splits: Splits) -> tuple[str, str]:
    """Returns the positive one of two classes, and the reason."""
    train, benchmark = splits.train, splits.subject.benchmark
    official = (
        benchmark and benchmark.positive and model_name(benchmark.positive, train, spec.labels)
    )
    if config.positive is not None:
        name = model_name(config.positive, train, spec.labels) or config.positive
        given = label_named(name, spec.labels, "--positive")
        if official and given != official:
            raise UserError(
                f"{splits.subject.name} is scored with {official} as its positive class. Leave out "
                "--positive, or read its files as your own, with --task classify."
            )
        return given, "as given"
    if official:
        return official, f"as in {splits.subject.name}"
    if named := positive_by_name(spec.labels):
        return named, "by the labels' names"
    # With the rows that were held out, so that every fold has the same one.
    counts = Counter(item.label for item in train.items)
    counts.update(item.label for item in splits.dev[0].items if splits.is_held_out)
    first, second = spec.labels
    if counts[first] == counts[second]:
        return second, "the second of two equally common ones"
    return min(spec.labels, key=counts.__getitem__), "the rarer one"
