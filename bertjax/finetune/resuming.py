"""Matches a command to the run, sweep or folds that it resumes: the recorded defaults and model."""

import contextlib
import dataclasses
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from bertjax import upgrades
from bertjax.checkpoints.pretrained import fingerprint_model
from bertjax.checkpoints.records import (
    FINETUNE_MAY_CHANGE,
    RESULTS,
    read_finetune_record,
    with_recorded,
)
from bertjax.checkpoints.steps import holds_checkpoints
from bertjax.config import (
    FinetuneConfig,
)
from bertjax.config.fields import (
    flatten,
    from_dict,
    from_record,
    given_settings,
    is_among,
    with_values,
)
from bertjax.errors import UserError
from bertjax.io import files
from bertjax.io.models import (
    FOLDS_KIND,
    FOLDS_RECORD,
    RUN_KIND,
    RUN_RECORD,
    SWEEP_KIND,
    SWEEP_RECORD,
    SWEEP_VERSION,
    ModelSource,
    is_hub_id,
    locate,
    source_of,
)
from bertjax.labelled import seen
from bertjax.sharding import hosts
from bertjax.tasks.labelled import TaskClass
from bertjax.training.optimizer_checks import check_same_optimizer
from bertjax.training.own_optimizer import OwnOptimizer

log = logging.getLogger(__name__)


class Series(NamedTuple):
    """A kind of folder that holds several runs."""

    kind: str
    record: str
    """The name of its record's file."""
    version: int
    outcome: str
    """The key that the record gains once every run is done."""

    def is_in(self, folder: Path) -> bool:
        return files.is_record(folder / self.record, self.kind)

    def saved_record(self, folder: Path) -> dict[str, Any] | None:
        """Returns the record, if any of the runs has saved something."""
        if not (folder / self.record).exists():
            return None
        record = files.read_record(folder / self.record, self.kind, self.version)
        begun = record["results"] or holds_checkpoints(folder) or _first_run(folder)
        return record if begun else None


SWEEP = Series(SWEEP_KIND, SWEEP_RECORD, SWEEP_VERSION, "best")
FOLDS = Series(FOLDS_KIND, FOLDS_RECORD, upgrades.version_of(FOLDS_KIND), "mean")


def _series_of(config: FinetuneConfig) -> Series | None:
    """With both, each fold is a sweep."""
    return FOLDS if config.folds else SWEEP if config.sweep.is_on else None


def resumed_config(config: FinetuneConfig) -> FinetuneConfig | None:
    """Returns `config` with the recorded value of each setting left to a default or the recipe,
    or None if there is nothing to resume.

    Call it before reading the data, which settings such as holdout shape.
    """
    folder = files.output_path(config.out, bucket=True)
    earlier = hosts.on_leader(lambda: _recorded(folder, _series_of(config)))
    if earlier is None:
        return None
    stored = from_dict(FinetuneConfig, earlier["config"])
    return with_recorded(config, given_settings(config), stored, earlier["given"])


def _recorded(folder: Path, series: Series | None) -> dict[str, Any] | None:
    """Returns the stored config and the names that its command gave, if anything was saved."""
    if series and series.is_in(folder) and (record := series.saved_record(folder)):
        config = from_record(FinetuneConfig, record["config"], folder / series.record)
        given = record["given"]
    elif not series and _has_begun(folder) and holds_checkpoints(folder):
        run = read_finetune_record(folder)
        config, given = run.config, run.given
    else:
        return None
    return {"config": dataclasses.asdict(config), "given": given}


def with_earlier_recipe(config: FinetuneConfig, folder: Path) -> FinetuneConfig:
    """Gives a sweep or a fold the recipe of the earlier runs, so that no mean mixes two recipes."""

    def first_run() -> dict[str, Any] | None:
        run = _first_run(folder)
        return dataclasses.asdict(read_finetune_record(run).config) if run else None

    if (earlier := hosts.on_leader(first_run)) is None:
        return config
    stored = flatten(from_dict(FinetuneConfig, earlier))
    unset = (
        k for k, x in flatten(config).items() if x is None and not is_among(k, FINETUNE_MAY_CHANGE)
    )
    return with_values(config, {name: stored[name] for name in unset})


def check_own_optimizer(config: FinetuneConfig, own: OwnOptimizer) -> None:
    """Refuses to go on with a run, a sweep or folds under another optimizer or schedule."""
    folder = files.output_path(config.out, bucket=True)
    if not _series_of(config):
        check_same_optimizer(folder, own)
    elif name := hosts.on_leader(lambda: (run := _first_run(folder)) and str(run)):
        check_same_optimizer(files.any_path(name), own)


def earlier_examples(config: FinetuneConfig) -> seen.Hashes:
    """Returns the examples that the starting model was fine-tuned on. A run that has begun has
    them in its own folder, since its model may be gone."""
    folder = files.output_path(config.out, bucket=True)
    if SWEEP.is_in(folder) or FOLDS.is_in(folder):
        folder = _first_run(folder) or folder
    if _has_begun(folder) and (folder / seen.RECORD).exists():
        return seen.read_seen(folder).earlier
    if config.from_scratch or is_hub_id(config.model):
        return seen.Seen().earlier
    try:
        model = locate(config.model, weights=False)
    except UserError:  # A new run says so when it opens the model, and a resumed one needs none.
        return seen.Seen().earlier
    return seen.seen_by(model).ever_trained


def check_same_models(
    config: FinetuneConfig, fingerprints: dict[str, str], source: ModelSource | None
) -> None:
    """Refuses to go on if a model has changed since the run began, since the results would pass
    for the new model's. One that is gone is fine."""
    for name, before in fingerprints.items():
        now = before
        with contextlib.suppress(UserError):
            if not is_hub_id(name):
                now = fingerprint_model(name)
            elif name == config.model and source and source["kind"] == "hub":
                before = now = str(source["revision"])
                now = str(source_of(name, locate(name, weights=False))["revision"])
        if now == before:
            continue
        changed = f"{name} has changed since {config.out} began"
        if not config.allow_changed_model:
            raise UserError(
                f"{changed}. To fine-tune its new weights, give another --out. To go on with the "
                "run from its earlier weights, or to see its results, give --allow-changed-model."
            )
        log.warning(f"{changed}, and these results come from its earlier weights.")


def renamed_models(
    stored: FinetuneConfig, fingerprints: dict[str, str], config: FinetuneConfig
) -> dict[str, str]:
    """Maps each stored name of a model to the one in `config`, if that is the same model by another
    path: a relative one, a link, or the place to which it was moved. It may hash the weights."""

    def is_same(old: str, new: str) -> bool:
        if os.path.realpath(os.path.expanduser(old)) == os.path.realpath(os.path.expanduser(new)):
            return True
        try:
            return fingerprint_model(new) == fingerprints.get(old)
        except UserError:
            return False

    pairs = ((stored.model, config.model), (stored.head.partner, config.head.partner))
    return {old: new for old, new in pairs if old and new and old != new and is_same(old, new)}


def with_model_names(
    stored: FinetuneConfig, fingerprints: dict[str, str], renamed: dict[str, str]
) -> tuple[FinetuneConfig, dict[str, str]]:
    """Returns a stored config and its models' fingerprints under the names from renamed_models."""
    names = {"model": stored.model, "head.partner": stored.head.partner}
    changes = {setting: renamed[name] for setting, name in names.items() if name in renamed}
    return with_values(stored, changes), {renamed.get(k, k): x for k, x in fingerprints.items()}


def class_name(own: TaskClass | None) -> str | None:
    """Returns the name under which a run records a task of the user's own."""
    return None if own is None else getattr(own, "__name__", type(own).__name__)


def _first_run(folder: Path) -> Path | None:
    """Returns the first run that has begun in a sweep, or in folds, which may each be a sweep."""
    for inner in sorted(folder.iterdir(), key=str):
        if run := inner if _has_begun(inner) else SWEEP.is_in(inner) and _first_run(inner):
            return run
    return None


def _has_begun(run: Path) -> bool:
    """Whether the run has saved. A sweep keeps only the results of most of its finished runs."""
    return files.is_record(run / RUN_RECORD, RUN_KIND) and (
        (run / RESULTS).exists() or holds_checkpoints(run)
    )
