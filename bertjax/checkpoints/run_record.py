"""A run's config.json, and the rule for what may change when it resumes."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertjax import __version__, files
from bertjax.checkpoints.locate import RUN_KIND, RUN_RECORD
from bertjax.config import PretrainConfig
from bertjax.config.fields import flatten, from_dict
from bertjax.errors import UserError

VERSION = 1
# But for skip, which leaves out steps on purpose, these change no weight by more than rounding.
MAY_CHANGE = (
    "out",
    "stop_at",
    "mesh",
    "deterministic",
    "profile",
    "corpus.workers",
    "compute.",
    "evaluation.",
    "checkpoint.",
    "log.",
    "hosts.",
    "skip",
)


@dataclass(frozen=True)
class RunRecord:
    config: PretrainConfig
    task: str | None
    """The class of the user's own task, if there is one."""
    stores: dict[str, Any]
    """The token stores that the run reads, with their fingerprints."""
    models: dict[str, str]
    """The fingerprint of the model that it began from, if any."""


def stored_path(run: Path, store: dict[str, str]) -> Path:
    """The folder of one of a record's stores."""
    path = store["path"]
    return files.any_path(path) if files.is_remote(path) or os.path.isabs(path) else run / path


def write_body(folder: Path, command: str, body: dict[str, Any]) -> None:
    body = {"bertjax": __version__, "command": command, **body}
    files.confirm_claims()
    files.write_record(folder / RUN_RECORD, RUN_KIND, VERSION, body)


def read_body(folder: Path, command: str | None = None) -> dict[str, Any]:
    body = files.read_record(folder / RUN_RECORD, RUN_KIND, VERSION)
    if command not in (None, body["command"]):
        raise UserError(f"{folder} holds a {body['command']} run. Give {command} another --out.")
    return body


def write_run_record(folder: Path, record: RunRecord) -> None:
    write_body(folder, "pretrain", dataclasses.asdict(record))


def read_run_record(folder: Path) -> RunRecord:
    body = read_body(folder, "pretrain")
    config = from_dict(PretrainConfig, body["config"])
    return RunRecord(config, body["task"], body["stores"], body.get("models", {}))


def check_resumable(stored: RunRecord, config: PretrainConfig, task: str | None) -> None:
    before = flatten(stored.config) | {"task": stored.task}
    refuse_changes(config.out, before, flatten(config) | {"task": task}, MAY_CHANGE)


def refuse_changes(
    out: str, before: dict[str, Any], after: dict[str, Any], may_change: tuple[str, ...]
) -> None:
    changed = [
        name
        for name in before
        if not name.startswith(may_change) and _plain(before[name]) != _plain(after[name])
    ]
    if not changed:
        return
    lines = [f"  {name} was {before[name]!r}, and is now {after[name]!r}" for name in changed]
    remedy = "Give the earlier values to resume, or another --out for a new run."
    if "steps" in changed:
        remedy += " To pause early, use --stop-at; to train further, start a new run from this one."
    raise UserError("\n".join([f"{out} holds a run with other settings:", *lines, remedy]))


def _plain(value: Any) -> Any:
    """So that data/ and ./data are the same path."""
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return os.path.normpath(value) if isinstance(value, str) else value
