"""A run's config.json, and the rule for what may change when it resumes."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertjax import __version__, files
from bertjax.checkpoints.locate import RUN_KIND, RUN_RECORD
from bertjax.config import PretrainConfig
from bertjax.errors import UserError
from bertjax.presets import flatten, from_dict

VERSION = 1
# These change no batch, and no weight by more than rounding.
MAY_CHANGE = (
    "out",
    "stop_at",
    "mesh",
    "deterministic",
    "corpus.workers",
    "compute.",
    "evaluation.",
    "checkpoint.",
    "log.",
)


@dataclass(frozen=True)
class RunRecord:
    config: PretrainConfig
    task: str | None
    """The class of the user's own task, if there is one."""
    stores: dict[str, Any]
    """The token stores that the run reads, with their fingerprints."""


def write_run_record(folder: Path, record: RunRecord) -> None:
    body = {"bertjax": __version__, "command": "pretrain", **dataclasses.asdict(record)}
    files.write_record(folder / RUN_RECORD, RUN_KIND, VERSION, body)


def read_run_record(folder: Path) -> RunRecord:
    body = files.read_record(folder / RUN_RECORD, RUN_KIND, VERSION)
    return RunRecord(from_dict(PretrainConfig, body["config"]), body["task"], body["stores"])


def check_resumable(stored: RunRecord, config: PretrainConfig, task: str | None) -> None:
    before = flatten(stored.config) | {"task": stored.task}
    after = flatten(config) | {"task": task}
    changed = [
        name
        for name in before
        if not name.startswith(MAY_CHANGE) and _plain(before[name]) != _plain(after[name])
    ]
    if not changed:
        return
    lines = [f"  {name} was {before[name]!r}, and is now {after[name]!r}" for name in changed]
    remedy = "Give the earlier values to resume, or another --out for a new run."
    if "steps" in changed:
        remedy += " To pause early, use --stop-at; to train further, start a new run with --init."
    raise UserError("\n".join([f"{config.out} holds a run with other settings:", *lines, remedy]))


def _plain(value: Any) -> Any:
    """So that data/ and ./data are the same path."""
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return os.path.normpath(value) if isinstance(value, str) else value
