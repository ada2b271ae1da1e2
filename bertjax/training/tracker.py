"""Copies a run's log to Weights & Biases, and tells it nothing about this machine or its files."""

import logging
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bertjax.checkpoints.optimizer_record import settings_in_effect
from bertjax.checkpoints.records import provenance
from bertjax.config import TrainingConfig
from bertjax.config.fields import flatten, is_among
from bertjax.errors import first_line
from bertjax.io import files
from bertjax.training.entries import split_name

log = logging.getLogger(__name__)

# Any other text, such as a path, a column's name or an address, stays here.
_PUBLIC_TEXT = ("mesh", "model", "objective", "optimizer", "compute", "tokenizer.kind")
# By default the client sends the host's name, the command line, the console, the code and git's
# state, and the list of packages.
_PRIVATE: dict[str, Any] = {
    "host": "",
    "program": "bertjax",
    "console": "off",
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "disable_job_creation": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
}


def public_settings(config: TrainingConfig) -> dict[str, Any]:
    """Returns the settings that are numbers, switches or one of a few fixed words."""

    def has_text(value: Any) -> bool:
        return any(map(has_text, value)) if isinstance(value, tuple) else isinstance(value, str)

    flat = flatten(config)
    return {name: x for name, x in flat.items() if is_among(name, _PUBLIC_TEXT) or not has_text(x)}


class Tracker:
    """Copies the log to Weights & Biases. No failure of that stops a run."""

    def __init__(self, run: Path, scratch: Path, config: TrainingConfig) -> None:
        self._run: Any = None
        self._numbers: dict[str, dict[str, int]] = {}
        if config.log.wandb:
            self._attempt(lambda: self._start(run, scratch, config))

    def _start(self, run: Path, scratch: Path, config: TrainingConfig) -> None:
        import wandb

        if not (record := run / "wandb.json").exists():
            files.write_record(record, "wandb", 1, {"id": secrets.token_hex(8)})
        entity, _, project = str(config.log.wandb).rpartition("/")
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            id=files.read_record(record, "wandb", 1)["id"],
            resume="allow",
            dir=scratch,
            config=settings_in_effect(run, public_settings(config)) | {"versions": provenance()},
            allow_val_change=True,
            settings=wandb.Settings(quiet=True, login_timeout=30, **_PRIVATE),
        )
        log.info(f"In Weights & Biases, this run has the id {self._run.id}.")
        # W&B's own step counter cannot go back, as a resumed run's step does.
        self._run.define_metric("*", step_metric="step")

    def add(self, entry: dict[str, Any]) -> None:
        if self._run:
            self._attempt(lambda: self._run.log({self._public(k): x for k, x in entry.items()}))

    def _public(self, name: str) -> str:
        """A source is named after its path, so it goes by its number: eval_loss/2."""
        figure, part = split_name(name)
        if part is None:
            return name
        numbers = self._numbers.setdefault("epochs" if figure == "epochs" else "held out", {})
        return f"{figure}/{numbers.setdefault(part, len(numbers) + 1)}"

    def close(self) -> None:
        if self._run:
            self._attempt(self._run.finish)

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # It may be missing, logged out or offline.
            hint = " Install it with pip install wandb." if isinstance(error, ImportError) else ""
            log.warning(f"Going on without Weights & Biases: {first_line(error)}.{hint}")
            self._run = None
