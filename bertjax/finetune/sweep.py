"""A hyperparameter sweep: a run for each setting and seed, and the choice of the best."""

import dataclasses
import itertools
import logging
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bertjax.config import FinetuneConfig, SweepConfig
from bertjax.errors import DivergedError, UserError
from bertjax.finetune import series, split_half
from bertjax.finetune.resuming import SWEEP, with_earlier_recipe
from bertjax.inference.predicting import metrics_of
from bertjax.io import files
from bertjax.sharding import hosts
from bertjax.tasks.labelled import TaskClass
from bertjax.training.log import Selection

log = logging.getLogger(__name__)

_PAPER = SweepConfig(learning_rates=(5e-5, 3e-5, 2e-5), batch_sizes=(16, 32), epochs=(2, 3, 4))
Result = dict[str, Any]


def run_sweep(
    config: FinetuneConfig,
    own: TaskClass | None,
    data: Result,
    run: Callable[[FinetuneConfig], Result],
) -> Result:
    """Trains whatever runs are missing, and returns the result of the best seed of the setting with
    the best mean. `data` identifies the data sets, and `run` trains one config."""
    folder, grid = files.output_path(config.out, bucket=True), _grid(config)
    seeds = tuple(dict.fromkeys(config.sweep.seeds or [config.seed]))
    with hosts.claim_shared_folder(folder, SWEEP.kind, SWEEP.record):
        record = series.open_record(SWEEP, folder, config, own, data)
        results = record["results"]
        config = with_earlier_recipe(config, folder)
        settings: list[Result] = []
        for number, setting in enumerate(grid):
            names = [_folder_name(setting | {"seed": seed}) for seed in seeds]
            for place, (name, seed) in enumerate(zip(names, seeds, strict=True), 1):
                if name not in results:
                    log.info(
                        f"Run {number * len(seeds) + place} of {len(grid) * len(seeds)}: {name}"
                    )
                    series.before_run(SWEEP, folder, config, record)
                    results[name] = _attempt(run, _run_config(config, setting, seed, folder / name))
                    series.write_record(SWEEP, folder, record)
            settings.append(setting | _summary(names, results))
            if config.sweep.keep == "best" and hosts.is_leader():
                _prune(folder, settings, results)
        if (best := _best_run(settings, results)) is None:
            raise DivergedError("Every setting had a run that diverged. Try lower learning rates.")
        finished = [{k: results[k] for k in each["runs"]} for each in settings if "mean" in each]
        scores = split_half.of_sweep(finished, _selection(results[best]))
        halves = {"split_half": scores} if scores else {}
        record |= {"settings": settings, "best": best, **halves}
        series.write_record(SWEEP, folder, record)
    # The best run's own split-half scores would not allow for the choice of that run.
    result = {key: value for key, value in results[best].items() if key != "split_half"}
    return result | halves | {"out": str(folder / best), "sweep": settings}


def _grid(config: FinetuneConfig) -> list[Result]:
    """Returns every combination of the swept values, but for the seeds."""
    given, paper = config.sweep, _PAPER if config.sweep.paper else SweepConfig()
    axes: dict[str, Any] = {
        "learning_rate": given.learning_rates or paper.learning_rates,
        "batch_size": given.batch_sizes or paper.batch_sizes,
        "epochs": given.epochs or paper.epochs,
    }
    fixed = {
        "--optimizer.learning-rate": axes["learning_rate"] and config.optimizer.learning_rate,
        "--batch-size": axes["batch_size"] and config.batch_size,
        "--epochs": axes["epochs"] and config.epochs,
        "--steps": axes["epochs"] and config.steps,
        "--seed": given.seeds and config.seed,
        "--stop-at": config.stop_at,
    }
    if clashes := [flag for flag, clash in fixed.items() if clash]:
        raise UserError(f"The sweep would override {' and '.join(clashes)}. Leave one of them out.")
    axes = {name: dict.fromkeys(values) for name, values in axes.items() if values}
    grid = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    for setting, seed in itertools.product(grid, given.seeds or [config.seed]):
        _run_config(
            config, setting, seed, Path()
        )  # A value out of range shows now, not hours later.
    return grid


def _run_config(config: FinetuneConfig, setting: Result, seed: int, folder: Path) -> FinetuneConfig:
    changes = dict(setting)
    rate = changes.pop("learning_rate", config.optimizer.learning_rate)
    optimizer = dataclasses.replace(config.optimizer, learning_rate=rate)
    return dataclasses.replace(
        config, out=str(folder), seed=seed, optimizer=optimizer, sweep=SweepConfig(), **changes
    )


def _folder_name(setting: Result) -> str:
    return "_".join(f"{key.replace('_', '-')}-{value:.12g}" for key, value in setting.items())


def _attempt(run: Callable[[FinetuneConfig], Result], config: FinetuneConfig) -> Result:
    try:
        return run(config)
    except DivergedError as error:
        log.warning(f"This run diverged, and the sweep goes on. {error}")
        return {"diverged": True}


def _summary(names: list[str], results: dict[str, Result]) -> Result:
    """Returns each metric's mean over the seeds and, for several, its sample standard deviation."""
    if any("diverged" in results[name] for name in names):
        return {"runs": names, "diverged": True}
    scores = {key: [results[name][key] for name in names] for key in metrics_of(results[names[0]])}
    return {
        "runs": names,
        "mean": {key: statistics.fmean(values) for key, values in scores.items()},
        "spread": {key: statistics.stdev(values) for key, values in scores.items() if values[1:]},
    }


def _best_run(settings: list[Result], results: dict[str, Result]) -> str | None:
    if not (finished := [setting for setting in settings if "mean" in setting]):
        return None
    selection = _selection(results[finished[0]["runs"][0]])
    metric, merit = selection.metric, selection.merit
    best = max(finished, key=lambda setting: merit(setting["mean"][metric]))
    return max(best["runs"], key=lambda name: merit(results[name][metric]))


def _selection(result: Result) -> Selection:
    return Selection(result["metric"], lower_is_better=result["lower_is_better"])


def _prune(folder: Path, settings: list[Result], results: dict[str, Result]) -> None:
    """Deletes the checkpoints of every run but the best so far."""
    best = _best_run(settings, results)
    for name in (name for setting in settings for name in setting["runs"] if name != best):
        if (folder / name / "checkpoints").exists():
            files.remove_folder(folder / name / "checkpoints")
            log.info(f"Removed the checkpoints of {name}. --sweep.keep all would keep them.")
