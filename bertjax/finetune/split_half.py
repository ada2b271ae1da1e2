"""The split-half score: each half of the dev set, scored with the choices that the other made.

The best of many scores is high partly by luck. Here no example helps to choose the step, the
threshold, the setting or the seed that it is scored with. It follows from the log alone.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from bertjax.training.log import Entry, Selection

Result = dict[str, Any]
_FEWEST_TO_TUNE = 20


def half_entry(half: int, scores: Mapping[str, float], fitted: float | None) -> Entry:
    """Returns a half's figures for the log. If a threshold is calibrated, `scores` are with the
    other half's, and `fitted` is the chosen metric with this half's own."""
    figures = {**scores, **({} if fitted is None else {"fitted": fitted})}
    return {_prefix(half) + name: value for name, value in figures.items()}


def of_run(entries: Sequence[Entry], selection: Selection, sizes: Sequence[int]) -> Result | None:
    """Returns a run's split-half scores, or None if some evaluation did not score the halves."""
    metric = selection.metric
    evaluations = {entry["step"]: entry for entry in entries if f"eval_{metric}" in entry}
    if not evaluations or any(_prefix(0) + metric not in each for each in evaluations.values()):
        return None
    halves = []
    for scored, chooser in ((0, 1), (1, 0)):
        own = {step: _figures(entry, _prefix(chooser)) for step, entry in evaluations.items()}
        merits = {step: each.get("fitted", each[metric]) for step, each in own.items()}
        step = _best_step(merits, selection)
        scores = _figures(evaluations[step], _prefix(scored))
        calibrated = scores.pop("fitted", None) is not None
        halves.append(
            {"n": sizes[scored], "step": step, "chosen_by": merits[step], "scores": scores}
        )
    if halves[0]["step"] == halves[1]["step"] and not calibrated:
        # Together the halves' predictions are then that step's, whose exact scores are known.
        return _mean(halves) | _figures(evaluations[step], "eval_")
    return _mean(halves)


def with_new_decisions(earlier: Result, step: int, entry: Entry) -> Result | None:
    """Returns a run's split-half scores, with the halves' figures from `entry`, which are of the
    kept `step` under another threshold. None if a half chose a step that is not kept."""
    if any(half["step"] != step for half in earlier["halves"]):
        return None
    halves = []
    for at, half in enumerate(earlier["halves"]):
        scores = {k: x for k, x in _figures(entry, _prefix(at)).items() if k != "fitted"}
        halves.append(half | {"scores": scores})
    return _mean(halves)


def why_misleading(scores: Result, whole: Result, tuned: Sequence[str]) -> str | None:
    """Says why the halves' thresholds for the `tuned` labels do not stand for the stored ones, if
    they do not. `whole` is the whole set's report."""
    if not tuned:
        return None
    sizes = (whole["per_class"][label]["support"] for label in tuned)
    if statistics.median(min(size, whole["n"] - size) for size in sizes) < _FEWEST_TO_TUNE:
        return (
            f"the dev set needs {_FEWEST_TO_TUNE} examples with a label and {_FEWEST_TO_TUNE} "
            "without it for each half to tune a threshold"
        )
    ends = whole.get("intervals", {})
    if any(scores[x] > ends[x][1] for x in ("accuracy", "f1", "precision", "recall") if x in ends):
        return "the halves' thresholds score far above the one that is stored"
    return None


def of_sweep(settings: Sequence[Mapping[str, Result]], selection: Selection) -> Result | None:
    """Returns a sweep's split-half scores, from each setting's results by run. As the whole set
    does, a half picks the best seed of the setting with the best mean."""
    runs = {name: result.get("split_half") for each in settings for name, result in each.items()}
    if not all(runs.values()):
        return None

    def best_run(half: int) -> str:
        merits = {k: selection.merit(x["halves"][half]["chosen_by"]) for k, x in runs.items() if x}
        best = max(settings, key=lambda names: statistics.fmean(merits[name] for name in names))
        return max(best, key=merits.__getitem__)

    names = [best_run(0), best_run(1)]
    chosen: list[Any] = [runs[name] for name in names]
    halves = [chosen[half]["halves"][half] | {"run": name} for half, name in enumerate(names)]
    return chosen[0] | {"halves": halves} if names[0] == names[1] else _mean(halves)


def _prefix(half: int) -> str:
    return f"half_{half + 1}/"


def _figures(entry: Entry, prefix: str) -> dict[str, float]:
    return {name.removeprefix(prefix): x for name, x in entry.items() if name.startswith(prefix)}


def _best_step(merits: Mapping[int, float], selection: Selection) -> int:
    """Returns the step that a run would have kept, with only these scores to stop and choose by."""
    entries = []
    for step, value in merits.items():
        entries.append({"step": step, f"eval_{selection.metric}": value})
        if selection.patience and selection.exhausted(entries):
            break
    return selection.best(entries) or 0


def _mean(halves: Sequence[Result]) -> Result:
    sizes, (first, second) = [half["n"] for half in halves], (half["scores"] for half in halves)
    means = {k: statistics.fmean([first[k], second[k]], sizes) for k in first if k in second}
    return {"n": sum(sizes), **means, "halves": list(halves)}
