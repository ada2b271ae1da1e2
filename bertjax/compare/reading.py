"""Reads a run's settings, curves and final figures. Writes nothing, and imports no JAX."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertjax.checkpoints import records
from bertjax.checkpoints.optimizer_record import settings_in_effect
from bertjax.checkpoints.records import FinetuneRecord, RunRecord
from bertjax.compare.finding import Found
from bertjax.config.fields import flatten, is_among
from bertjax.errors import UserError
from bertjax.training.entries import Entry, parse_lines, split_name, totals

_NOT_SETTINGS = ("out", "hosts")
# These can be drawn, but say nothing of how good a model is.
_NOT_FIGURES = (
    *("step", "time", "tokens", "total_tokens", "total_seconds", "tokens_per_second", "mfu"),
    *("compile_seconds", "learning_rate", "gradient_norm", "threshold", "held_out_examples"),
    "eval_nsp_random_share",
)


class Curve(NamedTuple):
    """One logged figure, with the step, the tokens and the seconds of training at each value."""

    steps: np.ndarray
    tokens: np.ndarray
    seconds: np.ndarray
    values: np.ndarray

    def at(self, step: int) -> float | None:
        found = self.values[self.steps == step]
        return float(found[0]) if len(found) else None


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    record: RunRecord | FinetuneRecord
    settings: dict[str, Any]
    """By their dotted names."""
    curves: dict[str, Curve]
    """Everything that was logged. A branch's curves begin with its parent's."""
    branch_step: int
    """The last step that is the parent's, or 0."""
    steps: int | None
    """The length of the schedule. A fine-tune records it only when it pauses or ends."""
    finished: bool
    scored_step: int | None
    """The step of the held-out figures: a finished fine-tune's best, or else the latest."""
    metric: str | None
    """The held-out figure that the run is judged by, without its eval_."""
    figures: dict[str, float]
    is_estimated: bool
    """Whether some tokens and seconds come from a log that has no totals."""
    test_set: str | None
    """The fingerprint of the examples that a figure test_METRIC is of."""

    @property
    def end(self) -> tuple[int, int, float]:
        """The last logged step, and the tokens and seconds up to it."""
        if "step" not in self.curves:
            return 0, 0, 0.0
        steps, tokens, seconds, _ = self.curves["step"]
        return int(steps[-1]), int(tokens[-1]), float(seconds[-1])


def read_run(name: str, found: Found) -> Run:
    folder, body = found.folder, records.read_body(found.folder)
    is_tuned = body["command"] == "finetune"
    record = (records.read_finetune_record if is_tuned else records.read_run_record)(folder)
    branch_step = record.branch.step if isinstance(record, RunRecord) and record.branch else 0
    if branch_step and found.last_step is not None and found.last_step <= branch_step:
        raise UserError(
            f"{folder} branched at step {branch_step:,}, so step {found.last_step:,} had its "
            "parent's settings. Give the parent, or a later step."
        )
    # Before the log, so that a run which ends meanwhile has every step that its results name.
    results = records.read_results(folder) if is_tuned else {}
    entries = _entries(folder, found.last_step)
    last = entries[-1]["step"] if entries else 0
    steps: int | None
    metric: str | None
    if isinstance(record, RunRecord):
        steps, skipped, metric = record.config.steps, record.config.skipped, "loss"
        finished = last >= record.config.steps
    else:
        steps, skipped = results.get("steps", record.config.steps), []
        metric = results.get("metric", record.config.evaluation.metric or record.task.metric)
        finished = bool(results.get("finished")) and last >= results["last_step"]
    curves = _curves(entries, skipped)

    ends = (int(curve.steps[-1]) for key, curve in curves.items() if key.startswith("eval_"))
    scored = max((step for step in ends if step > branch_step), default=None)
    scored = results["step"] if is_tuned and finished else scored
    figures = _figures(curves, branch_step, scored)
    if finished and (unbiased := results.get("split_half", {}).get(metric)) is not None:
        figures[f"split_half_{metric}"] = unbiased
    test = results.get("test", {}) if finished else {}
    figures |= {f"test_{metric}": test[metric]} if test.get(metric) is not None else {}
    settings = settings_in_effect(folder, _settings(body["command"], record))
    is_estimated = bool(entries) and "total_tokens" not in entries[0]
    return Run(
        *(name, folder, record, settings, curves, branch_step),
        *(steps, finished, scored, metric, figures, is_estimated),
        test_set=test.get("fingerprint"),
    )


def _entries(folder: Path, last_step: int | None) -> list[Entry]:
    """Returns the log without a half-written last line, or steps that were run again later."""
    path, kept = folder / "metrics.jsonl", list[Entry]()
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    for entry, _ in parse_lines(lines, path):
        while kept and kept[-1]["step"] >= entry["step"]:
            kept.pop()
        kept.append(entry)
    return kept if last_step is None else [entry for entry in kept if entry["step"] <= last_step]


def _curves(entries: list[Entry], skipped: Sequence[range]) -> dict[str, Curve]:
    steps = np.array([entry["step"] for entry in entries])
    tokens, seconds = np.array([*totals(entries, skipped)], float).reshape(-1, 2).T
    rows_by_names = collections.defaultdict(list)  # A log has only a few kinds of line.
    for row, entry in enumerate(entries):
        rows_by_names[tuple(entry)].append(row)
    curves = {}
    for name in dict.fromkeys(name for names in rows_by_names for name in names):
        rows = sorted(row for names, some in rows_by_names.items() if name in names for row in some)
        values, at = np.array([entries[row][name] for row in rows]), np.array(rows)
        if values.dtype.kind in "if" and values.ndim == 1:
            curves[name] = Curve(steps[at], tokens[at], seconds[at], values.astype(float))
    return curves


def _figures(curves: dict[str, Curve], branch_step: int, scored: int | None) -> dict[str, float]:
    """Returns the held-out figures of one step, and the latest value of each other figure."""
    figures = {}
    for name, curve in curves.items():
        if split_name(name)[0] in _NOT_FIGURES or name.startswith(("half_", "unigram_")):
            continue
        step = scored or 0 if name.startswith("eval_") else curve.steps[-1]
        if step > branch_step and (value := curve.at(step)) is not None:
            figures[name] = value
    return figures


def _settings(command: str, record: RunRecord | FinetuneRecord) -> dict[str, Any]:
    settings = {"command": command} | flatten(record.config)
    if isinstance(record, FinetuneRecord):
        settings = flatten(record.model, "model.") | settings | {"own_task": record.task.own_task}
    else:
        settings["own_task"] = record.task
    settings |= {f"own_task.{name}": x for name, x in (record.task_settings or {}).items()}
    settings |= {f"versions.{name}": x for last in record.versions[-1:] for name, x in last.items()}
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in settings.items()
        if not is_among(name, _NOT_SETTINGS)
    }
