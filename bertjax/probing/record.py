"""A probing folder's results.json, and what resuming may not change."""

import dataclasses
from pathlib import Path
from typing import Any

from bertjax import files, upgrades
from bertjax.checkpoints.finetune_record import check_same_data
from bertjax.checkpoints.run_record import refuse_changes, with_recorded
from bertjax.config.fields import flatten, from_record, given_settings
from bertjax.config.probing import ProbeConfig
from bertjax.errors import UserError
from bertjax.probing.splits import Task

KIND = "probe"
VERSION = upgrades.version_of(KIND)
RECORD = "results.json"
# The model and the files may move, since their content is compared. Tasks may be added.
_MAY_CHANGE = ("model", "tasks", "unscored", "out", "states", "mesh", "compute", "encoding")

Record = dict[str, Any]


def resumed_config(folder: Path, config: ProbeConfig) -> ProbeConfig:
    """`config` with the recorded value of each setting that is left to its default."""
    if not files.is_record(folder / RECORD, KIND):
        return config
    record = files.read_record(folder / RECORD, KIND, VERSION)
    stored = from_record(ProbeConfig, record["config"], folder / RECORD)
    return with_recorded(config, given_settings(config), stored, record["given"])


def finished_tasks(
    folder: Path, config: ProbeConfig, fingerprint: str, tasks: list[Task]
) -> dict[str, Record]:
    if not (folder / RECORD).exists():
        return {}
    record = files.read_record(folder / RECORD, KIND, VERSION)
    before, finished = from_record(ProbeConfig, record["config"], folder / RECORD), record["tasks"]
    then, now = flatten(before), flatten(config)
    again = [task for task in tasks if task.name in finished]
    for task in again:
        key = f"what {task.name} leaves unscored"
        then[key], now[key] = tuple(finished[task.name]["unscored"]), task.unscored
    try:
        refuse_changes(config.out, then, now, _MAY_CHANGE)
    except UserError as error:  # Its advice on pausing is for the commands that have --stop-at.
        raise UserError(str(error).partition(" To pause")[0]) from None
    if record["fingerprint"] != fingerprint:
        raise UserError(
            f"{config.out} holds probes of another model: the weights or the tokenizer of "
            f"{before.model} then differ from those of {config.model} now. Give another --out."
        )
    for task in again:
        check_same_data(finished[task.name]["data"], task.record, f"For {task.name}, {config.out}")
    return finished


def write_results(
    folder: Path, config: ProbeConfig, fingerprint: str, finished: dict[str, Record]
) -> None:
    body: Record = {
        "config": dataclasses.asdict(config),
        "given": given_settings(config).as_record(),
    }
    body |= {"fingerprint": fingerprint, "tasks": finished}
    files.write_record(folder / RECORD, KIND, VERSION, body)
