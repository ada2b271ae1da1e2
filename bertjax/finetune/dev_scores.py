"""Scores the dev sets: in the course of a run, and with the best weights at its end."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from bertjax.checkpoints import steps
from bertjax.config import FinetuneConfig
from bertjax.errors import UserError, suggestion
from bertjax.finetune.data import Splits
from bertjax.inference.network import Network
from bertjax.inference.predicting import (
    Predictor,
    evaluate,
    metrics_of,
    report_long_texts,
    scored_as,
)
from bertjax.labelled.items import Dataset, match_labels
from bertjax.tasks.kinds import make_task
from bertjax.tasks.labelled import LabelledTask, TaskClass
from bertjax.tasks.task import Params
from bertjax.training.log import Entry, Selection
from bertjax.training.programs import Programs

LOWER_IS_BETTER = ("loss", "perplexity", "mse", "mae")


class Judge:
    """It reads in float32, as `evaluate` does, so that the two give one number."""

    def __init__(
        self,
        config: FinetuneConfig,
        task: LabelledTask,
        own: TaskClass | None,
        splits: Splits,
        mesh: Mesh,
    ) -> None:
        setting, benchmark = task.setting, splits.subject.benchmark
        self._task = make_task(scored_as(setting, benchmark, splits.dev[0]), own)
        self._sets = [match_labels(each, setting.spec.labels) for each in splits.dev]
        model, kernels = setting.model, config.compute.kernels
        network = Network(config.out, model, {}, setting.tokenizer, mesh, jnp.float32, kernels)
        self._predictor = Predictor(network, task)
        usual = benchmark.metric if benchmark and not own else task.metric
        metric = config.evaluation.metric or usual
        lower = metric in (*LOWER_IS_BETTER, *getattr(task, "lower_is_better", ()))
        self.selection = Selection(metric, config.evaluation.patience, lower)
        self._best: dict[str, Any] | None = None

    def check_metric(self, params: Params) -> None:
        """On a few examples, so that a wrong name shows before an epoch has been spent."""
        few = dataclasses.replace(self._sets[0], items=self._sets[0].items[:16])
        quiet = logging.getLogger("bertjax.metrics")
        level = quiet.level
        quiet.setLevel(logging.ERROR)  # An untrained head's scores are often undefined.
        try:
            known = metrics_of(self._report(few, params))
        finally:
            quiet.setLevel(level)
        if (metric := self.selection.metric) not in known:
            raise UserError(
                f"This task gives no float {metric} to go by. {suggestion(metric, known)}"
            )

    def __call__(self, programs: Programs, params: Params) -> Entry:
        report = self._report(self._sets[0], params)
        if self._best is None or self._merit(report) >= self._merit(self._best):
            self._best = report
        entry: Entry = {f"eval_{name}": value for name, value in metrics_of(report).items()}
        return entry | {key: report[key] for key in ("threshold",) if key in report}

    def final(self, run: Path, like: Params, start: int) -> dict[str, Any]:
        """The report of the best checkpoint, with those of any further dev sets as `others`."""
        step = steps.candidates(run, None)[0]
        reports = [self._best] if self._best and step > start else []
        if remaining := self._sets[len(reports) :]:
            params = steps.restore(run, step, "params", like)
            reports += [self._report(each, params) for each in remaining]
        for report in reports:
            report_long_texts(
                report, f"examples of {report['data']}", self._task.setting.spec.length
            )
        metric, lower = self.selection.metric, self.selection.lower_is_better
        chosen = {"step": step, "metric": metric, "lower_is_better": lower}
        return chosen | reports[0] | ({"others": reports[1:]} if reports[1:] else {})

    def _report(self, dataset: Dataset, params: Params) -> dict[str, Any]:
        reads = self._predictor.read(self._task, dataset.items, params)
        return evaluate(self._task, dataset, reads, tune=True).report

    def _merit(self, report: dict[str, Any]) -> float:
        return self.selection.merit(report[self.selection.metric])
