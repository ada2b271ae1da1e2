"""Scores the dev sets: during a run to choose a checkpoint, and with the best one at its end."""

import dataclasses
import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax.sharding import Mesh

from bertjax.checkpoints import steps
from bertjax.checkpoints.decisions import write_decisions
from bertjax.config import FinetuneConfig
from bertjax.errors import UserError, suggestion
from bertjax.finetune import decisions, split_half
from bertjax.finetune.data import Splits
from bertjax.inference.network import Network
from bertjax.inference.predicting import (
    Evaluation,
    Predictor,
    evaluate,
    final_report,
    metrics_of,
    report_long_texts,
    scored_as,
)
from bertjax.labelled.items import Dataset, match_labels
from bertjax.labelled.splitting import halves
from bertjax.sharding import hosts
from bertjax.tasks.decisions import has_positive, read_goals
from bertjax.tasks.kinds import kind_named, make_task
from bertjax.tasks.labelled import LabelledTask, Scored, TaskClass
from bertjax.tasks.task import Params
from bertjax.terminal import quiet
from bertjax.training.log import Entry, Selection, read_entries
from bertjax.training.programs import Programs

log = logging.getLogger(__name__)

_LOWER_IS_BETTER = ("loss", "perplexity", "bits_per_byte", "mse", "mae")


class _Scores(NamedTuple):
    report: dict[str, Any]
    calibrated: dict[str, Any]
    """The fields of the task's spec that were fitted to the data set, such as a threshold."""
    predictions: list[Mapping[str, Any]]
    scored: list[Scored]
    """The head's outputs. They are kept only if what was fitted can change an answer."""


class DevScorer:
    """The training loop's evaluation. It runs in float32, as `evaluate` does, so the two agree."""

    def __init__(
        self,
        config: FinetuneConfig,
        task: LabelledTask,
        own: TaskClass | None,
        splits: Splits,
        mesh: Mesh,
    ) -> None:
        setting, benchmark = task.setting, splits.subject.benchmark
        trained, spec = setting.spec, decisions.as_configured(setting.spec, config, splits)
        # Only a finished run can have other decisions than those that it was trained with.
        self._is_changed = spec != trained
        setting = dataclasses.replace(setting, spec=spec, positive=None)
        self._own, self._task = own, make_task(scored_as(setting, benchmark, splits.dev[0]), own)
        self._sets = [match_labels(each, setting.spec.labels) for each in splits.dev]
        self._halves = [] if benchmark else halves(self._sets[0], splits.subject.schema)
        model, kernels = setting.model, config.compute.kernels
        network = Network(config.out, model, {}, setting.tokenizer, mesh, jnp.float32, kernels)
        self._predictor = Predictor(network, task)
        usual = spec.metric or (benchmark.metric if benchmark and not own else task.metric)
        metric = config.evaluation.metric or usual
        if metric == "f1" and has_positive(trained) and not (trained.positive or benchmark or own):
            metric = "macro_f1"  # That is what f1 meant when this older run began.
        lower = metric in (*_LOWER_IS_BETTER, *getattr(task, "lower_is_better", ()))
        self.selection = Selection(metric, config.evaluation.patience, lower)
        self._best: _Scores | None = None
        self._logged: dict[str, float] = {}

    def check_metric(self, params: Params) -> None:
        """Scores a few examples, so that a wrong metric name shows before an epoch is spent."""
        dev, metric = self._sets[0], self.selection.metric
        with quiet("bertjax.metrics"):  # An untrained head's scores are often undefined.
            report = self._score(dataclasses.replace(dev, items=dev.items[:16]), params).report
            if _lacks_a_class(report, metric):
                report = self._score(dev, params).report
        if _lacks_a_class(report, metric):
            raise UserError(
                f"{metric} cannot choose a checkpoint, since the examples of {dev.name} are all of "
                "one class. Give a dev set with both."
            )
        if metric not in (known := metrics_of(report)):
            raise UserError(
                f"This task has no metric {metric} among its float scores. "
                + suggestion(metric, known)
            )

    def score_start(self, params: Params) -> dict[str, float]:
        """Returns the metrics to beat, of a model that can do the task before it is trained."""
        report, metric = self._score(self._sets[0], params).report, self.selection.metric
        log.info(f"Before training, {metric} is {report[metric]:.3f} on {report['data']}.")
        return metrics_of(report)

    def against_start(self, best: Mapping[str, Any], before: dict[str, float]) -> dict[str, Any]:
        """Returns the keys of a result that compare the best step with the starting model."""
        gains = self._merit({**best, **self._logged}) > self._merit(before)
        return {"before_training": before} | ({} if gains else {"no_gain": True})

    def __call__(self, programs: Programs, params: Params) -> Entry:
        """Scores the first dev set, and returns the figures to log."""
        whole = self._score(self._sets[0], params)
        report = whole.report
        if self._best is None or self._merit(report) >= self._merit(self._best.report):
            self._best = whole._replace(scored=[])
        scores = {f"eval_{name}": value for name, value in metrics_of(report).items()}
        return scores | whole.calibrated | self._score_halves(whole, params)

    def final(self, run: Path, like: Params, start: int, last: int) -> dict[str, Any]:
        """Returns the best checkpoint's report, with those of any further dev sets as `others`."""
        step = steps.candidates(run, None)[0]
        best, params = self._best if step > start else None, {}
        if best is None or self._sets[1:]:
            params = steps.restore(run, step, "params", like)
        best = best or self._score(self._sets[0], params)
        task = self._task_with(best.calibrated)
        scores = [best, *(self._score(each, params, best.calibrated) for each in self._sets[1:])]
        reports = [
            final_report(task, dataset, Evaluation(each.report, each.predictions))
            for dataset, each in zip(self._sets, scores, strict=True)
        ]
        for report in reports:
            report_long_texts(
                report, f"examples of {report['data']}", self._task.setting.spec.length
            )
        metric, lower = self.selection.metric, self.selection.lower_is_better
        chosen: dict[str, Any] = {"step": step, "metric": metric, "lower_is_better": lower}
        sizes, spec = [len(half.items) for half in self._halves], task.setting.spec
        halves = hosts.on_leader(
            lambda: (
                split_half.of_run(read_entries(run, last), self.selection, sizes) if sizes else None
            )
        )
        if self._is_changed:
            log.info(f"Step {step:,} stays the best. Its threshold and calibration are set anew.")
            self._logged = hosts.on_leader(lambda: {metric: _logged(run, step, metric)})
            entry = self._score_halves(best, params)
            if halves and not (halves := split_half.with_new_decisions(halves, step, entry)):
                log.info("There is no split-half score, since a half chose another step.")
        tuned = [label for label, goal in read_goals(spec.goals, spec).items() if goal.score]
        if halves and (reason := split_half.why_misleading(halves, reports[0], tuned)):
            log.info(f"There is no split-half score, since {reason}. Give --test for a fair score.")
            halves = None
        hosts.on_leader(lambda: write_decisions(run, step, spec if self._is_changed else None))
        result = chosen | ({"split_half": halves} if halves else {}) | reports[0]
        result |= decisions.findings(spec, best.report)
        if "learned_nothing" in result and decisions.lacks_only_a_threshold(spec, result):
            del result["learned_nothing"]
        return result | ({"others": reports[1:]} if reports[1:] else {})

    def _score(
        self, dataset: Dataset, params: Params, calibrated: dict[str, Any] | None = None
    ) -> _Scores:
        """Scores a data set with the `calibrated` figures, or else with some fitted to it."""
        setting, kept = self._task.setting, []
        scored: Iterable[Scored] = self._predictor.read(self._task, dataset.items, params)
        if calibrated is None and (calibrate := getattr(self._task, "calibrate", None)):
            scored = kept = list(scored)
            calibrated = calibrate(kept)
        task = self._task_with(calibrated) if calibrated else self._task
        report, predictions = evaluate(task, dataset, scored)
        # The kind cannot judge a user's own task, whose predictions have other keys.
        diagnose = kind_named(setting.spec.kind).learned_nothing
        if not self._own and (symptom := diagnose(report, dataset.items, predictions)):
            report["learned_nothing"] = symptom
        decides = calibrated and (setting.spec.goals or not setting.spec.calibrates)
        return _Scores(report, calibrated or {}, predictions, kept if decides else [])

    def _score_halves(self, whole: _Scores, params: Params) -> Entry:
        """Returns the halves' figures for the log, or none if a half has no score."""
        try:
            with quiet("bertjax.metrics"):
                entry = self._half_figures(whole, params) if self._halves else {}
        except (ValueError, ZeroDivisionError):
            if not self._own:  # A user's own metric may need more examples than a half has.
                raise
            return {}
        return entry if all(map(math.isfinite, entry.values())) else {}

    def _half_figures(self, whole: _Scores, params: Params) -> Entry:
        places = {id(item): at for at, item in enumerate(self._sets[0].items)}

        def part(half: Dataset) -> _Scores:
            if id(half.items[0]) not in places:  # One document was cut in two.
                return self._score(half, params)
            chosen = [places[id(item)] for item in half.items]
            scored = [whole.scored[at] for at in chosen] if whole.scored else []
            calibrated = cast(Any, self._task).calibrate(scored) if scored else {}
            return _Scores({}, calibrated, [whole.predictions[at] for at in chosen], scored)

        def metrics(half: Dataset, one: _Scores, calibrated: dict[str, Any]) -> dict[str, float]:
            task = self._task_with(calibrated)
            if one.scored:
                return metrics_of(evaluate(task, half, one.scored).report)
            return metrics_of(task.scores(half.items, one.predictions))

        entry: Entry = {}
        parts = list(map(part, self._halves))
        for at, (half, own, other) in enumerate(zip(self._halves, parts, parts[::-1], strict=True)):
            name, fair = self.selection.metric, metrics(half, own, other.calibrated)
            if name not in fair:
                return {}
            fitted = metrics(half, own, own.calibrated)[name] if own.scored else None
            entry |= split_half.half_entry(at, fair, fitted)
        return entry

    def _task_with(self, calibrated: dict[str, Any]) -> LabelledTask:
        setting = self._task.setting
        spec = dataclasses.replace(setting.spec, **calibrated)
        return make_task(dataclasses.replace(setting, spec=spec), self._own)

    def _merit(self, report: Mapping[str, Any]) -> float:
        return self.selection.merit(report[self.selection.metric])


def _lacks_a_class(report: Mapping[str, Any], metric: str) -> bool:
    """Returns whether the positive class has no such score, as it has no ROC AUC by itself."""
    own = report.get("per_class", {}).get(report["positive"], {}) if "positive" in report else {}
    return own.get(metric, 0) is None


def _logged(run: Path, step: int, metric: str) -> float:
    """Returns the score by which a step was chosen."""
    return next(x[key] for x in read_entries(run, step)[::-1] if (key := f"eval_{metric}") in x)
