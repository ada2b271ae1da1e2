"""Edge probing: which layers of a frozen model hold tags, entities, syntax or relations."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import numpy as np

from bertjax import files
from bertjax.checkpoints.model_files import model_files
from bertjax.config.fields import checked
from bertjax.config.probing import ProbeConfig
from bertjax.errors import UserError
from bertjax.inference.model import Model, load
from bertjax.probing import measures, record, states, training
from bertjax.probing.batches import examples_of
from bertjax.probing.plot import draw
from bertjax.probing.sources import find_sources
from bertjax.probing.splits import Task, read_tasks
from bertjax.terminal import show_log

__all__ = ["run"]

log = logging.getLogger("bertjax.probe")

PLOT = "layers.png"


def run(config: ProbeConfig) -> dict[str, Any]:
    """Probes each task that `config.out` has no results for, and gives a row for every task."""
    show_log()
    config = checked(config)
    folder = files.output_path(config.out)
    config = record.resumed_config(folder, config)
    store = files.output_path(config.states) if config.states else folder / "states"
    if store.resolve() == folder.resolve():
        raise UserError("--states and --out are the same folder. Give two.")
    tasks = read_tasks(config)
    model = load(config.model, **config.placement)
    named = [path for each in find_sources(config.tasks) for path in (each.train, each.dev) if path]
    files.check_inputs_survive(
        [folder / record.RECORD, folder / PLOT, *([] if config.states else [store])],
        [*named, *model_files(config.model)],
    )
    made_by = states.identity(model, config.normalize)
    with contextlib.ExitStack() as claims:
        claims.enter_context(files.claim_folder(folder, record.KIND, record.RECORD))
        finished = record.finished_tasks(folder, config, made_by["fingerprint"], tasks)
        claims.enter_context(files.claim_folder(store, states.KIND, states.RECORD))
        states.start_states(store, made_by)
        for task in tasks:
            if task.name in finished:
                log.info(f"{task.name} is finished already.")
                continue
            row = _probe(task, model, store, config)
            finished[task.name] = {"data": task.record, "unscored": task.unscored, "row": row}
            record.write_results(folder, config, made_by["fingerprint"], finished)
        rows = [finished[task.name]["row"] for task in tasks]
        files.write_atomically(folder / PLOT, draw(rows, config.model))
        if not config.states:
            files.remove_folder(store)
    return {"model": config.model, "out": config.out, "plot": str(folder / PLOT), "rows": rows}


def _probe(task: Task, model: Model, store: Path, config: ProbeConfig) -> dict[str, Any]:
    cut = len(task.train.items)
    states_NLD, bounds, windowed = states.encode(store, model, [*task.train.items, *task.dev.items])
    train = examples_of(task.train.items, bounds[:cut], task.labels)
    dev = examples_of(task.dev.items, bounds[cut:], task.labels)
    targets = len(train.labels_TC)
    steps = training.steps_for(config, targets)
    log.info(
        f"{task.name}: training {states_NLD.shape[1]} probes for {steps:,} steps, on {targets:,} "
        f"targets with {len(task.labels):,} labels from {task.train.name}."
    )
    probes = training.train(states_NLD, train, config, task.name)
    predicted = training.predict(probes, states_NLD, dev.spans_TS2, config.batch_size)
    scored = np.isin(task.labels, task.unscored, invert=True)
    counts = measures.sentence_counts(
        predicted[..., scored], dev.labels_TC[:, scored], dev.sentences_T
    )
    return {
        "task": task.name,
        **measures.measures(counts, training.mixing_weights(probes)),
        "n": len(dev.labels_TC),
        "train_targets": targets,
        "steps": steps,
        "windowed": windowed,
    }


if __name__ == "__main__":
    import sys

    from bertjax.cli.main import main

    sys.exit(main(["probe", *sys.argv[1:]]))
