"""Gives a resumed run or sweep the defaults and the recipe that it began with."""

import dataclasses
from pathlib import Path
from typing import Any

from bertjax import files
from bertjax.checkpoints.finetune_record import MAY_CHANGE, RESULTS, read_finetune_record
from bertjax.checkpoints.locate import RUN_KIND, RUN_RECORD, SWEEP_KIND, SWEEP_RECORD, SWEEP_VERSION
from bertjax.checkpoints.run_record import with_recorded
from bertjax.checkpoints.steps import holds_checkpoints
from bertjax.config import FinetuneConfig
from bertjax.config.fields import (
    flatten,
    from_dict,
    from_record,
    given_settings,
    is_among,
    with_values,
)
from bertjax.sharding import hosts


def resumed_config(config: FinetuneConfig) -> FinetuneConfig:
    """`config` with the recorded value of each setting that is left to a default or the recipe.

    Call it before reading the data, which settings such as holdout shape.
    """
    folder = files.output_path(config.out, bucket=True)
    earlier = hosts.on_leader(lambda: _recorded(folder, config.sweep.is_on))
    if earlier is None:
        return config
    stored = from_dict(FinetuneConfig, earlier["config"])
    return with_recorded(config, given_settings(config), stored, earlier["given"])


def _recorded(folder: Path, is_sweep: bool) -> dict[str, Any] | None:
    """The stored config and its given settings. A start that saved nothing is forgotten."""
    if is_sweep and files.is_record(path := folder / SWEEP_RECORD, SWEEP_KIND):
        sweep = files.read_record(path, SWEEP_KIND, SWEEP_VERSION)
        config, given = from_record(FinetuneConfig, sweep["config"], path), sweep["given"]
        begun = sweep["results"] or holds_checkpoints(folder)
    elif not is_sweep and _has_begun(folder):
        run = read_finetune_record(folder)
        config, given, begun = run.config, run.given, holds_checkpoints(folder)
    else:
        return None
    return {"config": dataclasses.asdict(config), "given": given} if begun else None


def with_earlier_recipe(config: FinetuneConfig, sweep: Path) -> FinetuneConfig:
    """A sweep's config with the recipe of its earlier runs, so that no mean mixes two recipes."""

    def first_run() -> dict[str, Any] | None:
        runs = (run for run in sorted(sweep.iterdir(), key=str) if _has_begun(run))
        return next((dataclasses.asdict(read_finetune_record(run).config) for run in runs), None)

    if (earlier := hosts.on_leader(first_run)) is None:
        return config
    stored = flatten(from_dict(FinetuneConfig, earlier))
    unset = (k for k, x in flatten(config).items() if x is None and not is_among(k, MAY_CHANGE))
    return with_values(config, {name: stored[name] for name in unset})


def _has_begun(run: Path) -> bool:
    """Whether the run has saved. A sweep keeps only the results of most of its finished runs."""
    return files.is_record(run / RUN_RECORD, RUN_KIND) and (
        (run / RESULTS).exists() or holds_checkpoints(run)
    )
