"""The record of a folder of runs, a sweep or a cross-validation, from which it resumes."""

import dataclasses
from pathlib import Path
from typing import Any

from bertjax.checkpoints import pretrained
from bertjax.checkpoints.records import check_same_data, check_same_settings, with_this_version
from bertjax.config import FinetuneConfig
from bertjax.config.fields import from_record, given_settings
from bertjax.errors import UserError
from bertjax.finetune.resuming import (
    Series,
    check_same_models,
    class_name,
    renamed_models,
    with_model_names,
)
from bertjax.io import files
from bertjax.sharding import hosts
from bertjax.tasks.labelled import TaskClass
from bertjax.tasks.own import check_same_task, task_settings

Result = dict[str, Any]


def open_record(
    series: Series, folder: Path, config: FinetuneConfig, own: TaskClass | None, data: Result
) -> Result:
    """Returns this command's record, with the `results` of the runs that are done. It refuses
    other settings or `data` than those began with."""
    record: Result = {"config": dataclasses.asdict(config), "own_task": class_name(own)}
    record |= {"given": given_settings(config).as_record(), "task_settings": task_settings(own)}
    record |= {"data": data, "models": {}, "results": {}, "versions": []}
    record |= hosts.on_leader(lambda: _earlier_record(series, folder, config, own, data))
    return record | {"versions": with_this_version(record["versions"])}


def write_record(series: Series, folder: Path, record: Result) -> None:
    if hosts.is_leader():
        files.write_record(folder / series.record, series.kind, series.version, record)


def before_run(series: Series, folder: Path, config: FinetuneConfig, record: Result) -> None:
    """Records the models' fingerprints, or raises if one has changed: each run reads its model
    afresh, and a mean over two models would be a wrong number."""
    now = hosts.on_leader(lambda: pretrained.fingerprint_models(config.model, config.head.partner))
    # Compared by position, since m and ./m are one model.
    pairs = zip(now.items(), record["models"].values(), strict=False)
    if changed := [name for (name, fingerprint), earlier in pairs if fingerprint != earlier]:
        raise UserError(
            f"{changed[0]} has changed since the {series.kind} in {config.out} began. Put it back "
            "to resume, or give another --out. If it is a run that goes on saving, name one "
            "RUN@STEP."
        )
    record["models"] = now
    write_record(series, folder, record)


def _earlier_record(
    series: Series, folder: Path, config: FinetuneConfig, own: TaskClass | None, data: Result
) -> Result:
    """Returns the parts of a stored record that carry over, if anything was saved."""
    if not (record := series.saved_record(folder)):
        return {}
    stored = from_record(FinetuneConfig, record["config"], folder / series.record)
    renamed = renamed_models(stored, record["models"], config)
    stored, models = with_model_names(stored, record["models"], renamed)
    check_same_settings(stored, config, record["own_task"], class_name(own))
    check_same_task(record.get("task_settings"), own, config.out)
    check_same_data(record["data"], data, config.out)
    if series.outcome in record:  # An unfinished one is checked before each of its runs.
        sources = (result["source"] for result in record["results"].values() if "source" in result)
        check_same_models(config, models, next(sources, None))
    kept = ("results", "versions", "task_settings")
    return {key: record[key] for key in kept if key in record} | {"models": models}
