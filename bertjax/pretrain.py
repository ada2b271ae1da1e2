"""Pretraining: from a config to a run folder. The same config again resumes."""

import logging
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from bertjax import files
from bertjax.checkpoints.locate import RUN_KIND, RUN_RECORD
from bertjax.checkpoints.pretrained import open_pretrained
from bertjax.checkpoints.run_record import (
    RunRecord,
    check_resumable,
    read_run_record,
    write_run_record,
)
from bertjax.checkpoints.steps import saved_steps
from bertjax.config import PretrainConfig
from bertjax.kernels.allocator import keep_freed_memory
from bertjax.presets import checked
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.task import Task
from bertjax.terminal import show_log
from bertjax.text.loading import load_tokenizer
from bertjax.training import resolving, run_data
from bertjax.training.loop import train
from bertjax.training.phases import build_phases
from bertjax.training.state import abstract_state, describe, new_state, restore_state

__all__ = ["run"]

log = logging.getLogger("bertjax.pretrain")


def run(config: PretrainConfig, task: Task | None = None) -> dict[str, Any]:
    """Trains to the end or to config.stop_at, and returns the last entry of metrics.jsonl."""
    show_log()
    config = checked(config)
    keep_freed_memory()
    folder, mesh = files.output_path(config.out), make_mesh(config.mesh)
    with files.claim_folder(folder, RUN_KIND, RUN_RECORD):
        steps = saved_steps(folder)
        if steps:
            return _resume(config, task, mesh, folder, steps[-1])
        return _begin(config, task, mesh, folder)


def _begin(config: PretrainConfig, task: Task | None, mesh: Mesh, folder: Path) -> dict[str, Any]:
    pretrained = open_pretrained(config.init) if config.init else None
    if pretrained:
        log.info(f"The architecture, weights and tokenizer are those of {config.init}.")
        config = resolving.with_architecture(config, pretrained.model)
    resolving.check_lengths(config)
    own_task = _name(task)
    task = task or resolving.default_task(config)
    tokenizer = run_data.settle_tokenizer(config, folder)
    config = resolving.with_vocabulary(config, tokenizer)
    data = run_data.prepare_data(config, tokenizer, folder)
    write_run_record(folder, RunRecord(config, own_task, data.as_record(folder)))

    phases = build_phases(config, task, tokenizer, data, mesh, folder / "data" / "index")
    like = abstract_state(config.model, task, mesh)
    describe(like, mesh)
    state = new_state(config.model, task, like, config.seed, pretrained)
    return train(config, task, mesh, phases, state, folder, start=0)


def _resume(
    config: PretrainConfig, task: Task | None, mesh: Mesh, folder: Path, step: int
) -> dict[str, Any]:
    record, tokenizer = read_run_record(folder), load_tokenizer(folder / "tokenizer")
    if config.init:
        config = resolving.with_architecture(config, record.config.model)
    config = resolving.with_vocabulary(config, tokenizer)
    check_resumable(record, config, _name(task))
    task = task or resolving.default_task(config)
    data = run_data.reopen_data(config, record.stores, folder)
    write_run_record(folder, RunRecord(config, record.task, record.stores))

    phases = build_phases(config, task, tokenizer, data, mesh, folder / "data" / "index")
    like = abstract_state(config.model, task, mesh)
    describe(like, mesh)
    finished = step >= min(config.steps, config.stop_at or config.steps)
    log.info(
        f"{folder} is at step {step:,} already." if finished else f"Resuming at step {step:,}."
    )
    return train(config, task, mesh, phases, restore_state(folder, step, like), folder, start=step)


def _name(task: Task | None) -> str | None:
    return None if task is None else type(task).__name__


if __name__ == "__main__":
    import sys

    from bertjax.cli.main import main

    sys.exit(main(["pretrain", *sys.argv[1:]]))
