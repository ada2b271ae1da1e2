"""A run's positive class, calibration and threshold: from its settings, and in its messages."""

import dataclasses
import logging
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bertjax.checkpoints.records import is_finished
from bertjax.config import FinetuneConfig, TaskSpec
from bertjax.errors import UserError, some_of
from bertjax.finetune.data import Splits
from bertjax.io import files
from bertjax.io.models import folds_around
from bertjax.labelled.items import label_key, model_name
from bertjax.tasks.classify import ranks_above_chance
from bertjax.tasks.decisions import (
    has_positive,
    label_named,
    positive_by_name,
    positive_of,
    read_goals,
    shortfalls,
    warn_of_shortfalls,
)
from bertjax.tasks.kinds import check_setting_applies, kind_named

log = logging.getLogger(__name__)

_RARE = 1 / 3
"""A label is rare if it has under this share of the commonest class's examples, or of all."""


def with_decisions(spec: TaskSpec, config: FinetuneConfig, splits: Splits) -> TaskSpec:
    """Returns a new run's spec with its positive class, what to fit, and the metric for that."""
    spec = as_configured(spec, config, splits)
    if has_positive(spec):
        given = "as in every fold" if folds_around(files.any_path(config.out)) else "as given"
        positive, reason = (spec.positive, given) if spec.positive else _usual(spec, splits)
        log.info(f"The positive class is {positive}, {reason} (--positive).")
        spec = dataclasses.replace(spec, positive=positive)
    scores = {goal.score for goal in read_goals(spec.goals, spec).values()}
    if scores & {"precision", "recall"}:
        # Either alone is best at a useless step: the one that misses the other's wanted value.
        return dataclasses.replace(spec, metric="average_precision")
    if scores and has_positive(spec):
        return dataclasses.replace(spec, metric="f1")
    return dataclasses.replace(spec, metric="macro_f1") if "f1" in scores else spec


def as_configured(spec: TaskSpec, config: FinetuneConfig, splits: Splits) -> TaskSpec:
    """Returns the spec with --positive, --calibrate and --threshold, or refuses them."""
    applies = "calibrate" in kind_named(spec.kind).settings and not spec.own_task
    if spec.own_task and (config.calibrate or config.threshold):
        raise UserError(
            "A task of your own makes its own predictions, so leave out --threshold and "
            "--calibrate. Give its class a calibrate method."
        )
    if config.calibrate:
        check_setting_applies("calibrate", spec.kind)
    if config.threshold and not applies:
        raise UserError(
            f"finetune's --threshold is for classify or multilabel, and this task is {spec.kind}. "
            "Leave it out."
        )
    is_usual = applies and not spec.benchmark
    return dataclasses.replace(
        spec,
        positive=spec.positive
        if config.positive is None
        else _given(spec, config.positive, splits),
        calibrates=is_usual if config.calibrate is None else config.calibrate,
        goals=tuple(map(str, config.threshold)),
    )


def _given(spec: TaskSpec, name: str, splits: Splits) -> str:
    if not has_positive(spec):
        found = f"there are {len(spec.labels):,}"
        found = found if spec.kind == "classify" else f"this task is {spec.kind}"
        raise UserError(f"--positive is for classify with two classes, and {found}. Leave it out.")
    name = model_name(name, splits.train, spec.labels) or name
    positive = label_named(name, spec.labels, "--positive")
    if (official := _official(spec, splits)) not in (None, positive):
        raise UserError(
            f"{splits.subject.name} is scored with {official} as its positive class. Leave out "
            "--positive, or read its files as your own, with --task classify."
        )
    return positive


def _official(spec: TaskSpec, splits: Splits) -> str | None:
    name = splits.subject.benchmark and splits.subject.benchmark.positive
    return model_name(name, splits.train, spec.labels) if name else None


def _usual(spec: TaskSpec, splits: Splits) -> tuple[str, str]:
    """Returns the positive one of two classes, and the reason."""
    if official := _official(spec, splits):
        return official, f"as in {splits.subject.name}"
    if named := positive_by_name(spec.labels):
        return named, "by the labels' names"
    # With the rows that were held out, so that the choice does not depend on which those are.
    counts = Counter(item.label for item in splits.train.items)
    counts.update(item.label for item in splits.dev[0].items if splits.is_held_out)
    first, second = spec.labels
    if counts[first] == counts[second]:
        return second, "the second of two equally common ones"
    return min(spec.labels, key=counts.__getitem__), "the rarer one"


def with_changed_decisions(
    stored: FinetuneConfig, config: FinetuneConfig, run: Path
) -> FinetuneConfig:
    """Returns a stored config with the settings that a finished run may change. Before that they
    may not, since they decide the scores that choose the checkpoint."""
    names = ("positive", "calibrate", "threshold")
    changes = {name: getattr(config, name) for name in names}
    return dataclasses.replace(stored, **changes) if is_finished(run) else stored


def findings(spec: TaskSpec, report: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of a result that say where the decisions fall short on the dev set."""
    if spec.own_task or "calibrate" not in kind_named(spec.kind).settings or "mrr" in report:
        return {}
    rows, goals = report["per_class"], read_goals(spec.goals, spec)
    sizes = {label: rows[label]["support"] for label in spec.labels}
    most = report["n"] if spec.kind == "multilabel" else max(sizes.values())
    missed = [
        label
        for label, size in sizes.items()
        if 0 < size < _RARE * most and not rows[label]["recall"]
        if not (label in goals and goals[label].score)
    ]
    return shortfalls(spec, report) | ({"finds_none": missed} if missed else {})


def lacks_only_a_threshold(spec: TaskSpec, result: Mapping[str, Any]) -> bool:
    """Whether labels that are no better than a constant one are the threshold's doing."""
    labels = result.get("finds_none") or list(read_goals(spec.goals, spec))
    if not labels or (spec.kind == "classify" and positive_of(spec) is None):
        return False
    return ranks_above_chance(result, labels)


def warn_of_decisions(result: Mapping[str, Any], config: FinetuneConfig) -> None:
    """Logs a finished run's `findings`, each with what to do."""
    warn_of_shortfalls(result)
    if not (missed := result.get("finds_none")) or "learned_nothing" in result:
        return
    if "confusion" in result and len(result["per_class"]) > 2:
        remedy = "With another --out, try --class-weights balanced, or more examples."
    else:
        is_other = "confusion" in result and result.get("positive") != missed[0]
        flags = f"--positive {shlex.quote(missed[0])} " * is_other + "--threshold "
        flags += "f1" if "confusion" in result else shlex.join(_tuning(missed, config.threshold))
        if config.threshold:
            flags += f" in place of --threshold {shlex.join(map(str, config.threshold))}"
        remedy = f"Run the same command with {flags}, which trains nothing."
        if folds_around(files.any_path(config.out)):
            remedy = f"Run the command with {flags}, and another --out."
        elif config.sweep.is_on:
            remedy = "evaluate --threshold f1 finds one on a labelled file, with no training."
        remedy = f"A rare label needs a lower threshold. {remedy}"
    labels = some_of(missed, 5)
    log.warning(f"The model finds no example labelled {labels} in {result['data']}. {remedy}")


def _tuning(labels: Sequence[str], given: Sequence[float | str]) -> list[str]:
    """Returns multilabel's --threshold with these labels tuned, and the others as given."""
    keys = set(map(label_key, labels))
    kept = [word for word in map(str, given) if label_key(word.rpartition("=")[0]) not in keys]
    return [*kept, *(f"{label}=f1" for label in labels)] if given else ["f1"]
