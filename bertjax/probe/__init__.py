"""Edge probing: which layers of a frozen model hold tags, entities, syntax or relations."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from bertjax import upgrades
from bertjax.checkpoints.records import check_same_data, refuse_changes, with_recorded
from bertjax.config.commands import ProbeConfig
from bertjax.config.fields import checked, flatten, from_record, given_settings
from bertjax.errors import UserError
from bertjax.inference.model import Model, load
from bertjax.io import files
from bertjax.io.models import model_files
from bertjax.probe import report, states, training
from bertjax.probe.sentences import find_sources
from bertjax.probe.splits import ProbeTask, read_tasks
from bertjax.terminal import show_log

log = logging.getLogger("bertjax.probe")


KIND = "probe"
VERSION = upgrades.version_of(KIND)
RECORD = "results.json"
# The model and the files may move, since their content is compared. Tasks may be added.
_MAY_CHANGE = ("model", "tasks", "unscored", "out", "states", "mesh", "compute", "encoding")


__all__ = ["ProbeResult", "run"]


PLOT = "layers.png"


class ProbeResult(TypedDict):
    """The path of the plot, and a row of measures for each task, as docs/probing.md lists them."""

    model: str
    out: str
    plot: str
    rows: list[dict[str, Any]]


def run(config: ProbeConfig) -> ProbeResult:
    """Probes each task that `config.out` has no results for, and returns a row for every task."""
    show_log()
    config = checked(config)
    folder = files.output_path(config.out)
    config = _resumed_config(folder, config)
    store = files.output_path(config.states) if config.states else folder / "states"
    if store.resolve() == folder.resolve():
        raise UserError("--states and --out are the same folder. Give two.")
    tasks = read_tasks(config)
    model = load(config.model, **config.placement)
    named = [path for each in find_sources(config.tasks) for path in (each.train, each.dev) if path]
    files.check_inputs_survive(
        [folder / RECORD, folder / PLOT, *([] if config.states else [store])],
        [*named, *model_files(config.model)],
    )
    made_by = states.identity(model, config.normalize)
    with contextlib.ExitStack() as claims:
        claims.enter_context(files.claim_folder(folder, KIND, RECORD))
        finished = _finished_tasks(folder, config, made_by["fingerprint"], tasks)
        claims.enter_context(files.claim_folder(store, states.KIND, states.RECORD))
        states.start_states(store, made_by)
        for task in tasks:
            if task.name in finished:
                log.info(f"{task.name} is finished already.")
                continue
            row = _probe(task, model, store, config)
            finished[task.name] = {"data": task.record, "unscored": task.unscored, "row": row}
            _write_results(folder, config, made_by["fingerprint"], finished)
        rows = [finished[task.name]["row"] for task in tasks]
        files.write_atomically(folder / PLOT, report.draw(rows, config.model))
        if not config.states:
            files.remove_folder(store)
    return {"model": config.model, "out": config.out, "plot": str(folder / PLOT), "rows": rows}


def _probe(task: ProbeTask, model: Model, store: Path, config: ProbeConfig) -> dict[str, Any]:
    cut = len(task.train.items)
    states_NLD, bounds, windowed = states.encode(store, model, [*task.train.items, *task.dev.items])
    train = training.examples_of(task.train.items, bounds[:cut], task.labels)
    dev = training.examples_of(task.dev.items, bounds[cut:], task.labels)
    targets = len(train.labels_TC)
    steps = training.steps_for(config, targets)
    log.info(
        f"{task.name}: training {states_NLD.shape[1]} probes for {steps:,} steps, on {targets:,} "
        f"targets with {len(task.labels):,} labels from {task.train.name}."
    )
    probes = training.train(states_NLD, train, config, task.name)
    predicted = training.predict(probes, states_NLD, dev.spans_TS2, config.batch_size)
    scored = np.isin(task.labels, task.unscored, invert=True)
    counts = report.sentence_counts(
        predicted[..., scored], dev.labels_TC[:, scored], dev.sentences_T
    )
    return {
        "task": task.name,
        **report.measures(counts, training.learned_mix(probes)),
        "n": len(dev.labels_TC),
        "train_targets": targets,
        "steps": steps,
        "windowed": windowed,
    }


def _resumed_config(folder: Path, config: ProbeConfig) -> ProbeConfig:
    """Returns `config` with the recorded value of each setting that is left at its default."""
    if not files.is_record(folder / RECORD, KIND):
        return config
    record = files.read_record(folder / RECORD, KIND, VERSION)
    stored = from_record(ProbeConfig, record["config"], folder / RECORD)
    return with_recorded(config, given_settings(config), stored, record["given"])


def _finished_tasks(
    folder: Path, config: ProbeConfig, fingerprint: str, tasks: list[ProbeTask]
) -> dict[str, Any]:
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
    except UserError as error:  # Drop the advice on pausing, since probe has no --stop-at.
        raise UserError(str(error).partition(" To pause")[0]) from None
    if record["fingerprint"] != fingerprint:
        raise UserError(
            f"{config.out} holds probes of another model: the weights or the tokenizer of "
            f"{before.model} then differ from those of {config.model} now. Give another --out."
        )
    for task in again:
        check_same_data(finished[task.name]["data"], task.record, f"For {task.name}, {config.out}")
    return finished


def _write_results(
    folder: Path, config: ProbeConfig, fingerprint: str, finished: dict[str, Any]
) -> None:
    body: dict[str, Any] = {
        "config": dataclasses.asdict(config),
        "given": given_settings(config).as_record(),
    }
    body |= {"fingerprint": fingerprint, "tasks": finished}
    files.write_record(folder / RECORD, KIND, VERSION, body)
