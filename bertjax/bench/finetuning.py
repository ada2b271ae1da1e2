"""Times `finetune` itself, and leaves its examples for the peer."""

import json
from pathlib import Path
from typing import Any

import jax

from bertjax import finetune
from bertjax.bench.speed import WARM_UP_STEPS, run_speed
from bertjax.checkpoints.finetune_record import read_finetune_record
from bertjax.checkpoints.locate import locate
from bertjax.config import (
    BenchConfig,
    FinetuneConfig,
    HostsConfig,
    LogConfig,
    OptimizerChanges,
    SelectionConfig,
)
from bertjax.finetuning.examples import training_order
from bertjax.finetuning.splits import read_splits

WORKLOADS = ("mrpc", "sst2")


def time_finetuning(bench: BenchConfig, workload: str, folder: Path) -> dict[str, Any]:
    """The start of the recipe's whole schedule, whose length decides the shapes to compile."""
    # One step more than is timed, since the last one has no next step to overlap with.
    steps = WARM_UP_STEPS + (bench.steps or (8 if jax.default_backend() == "cpu" else 100)) + 1
    config = FinetuneConfig(
        model=bench.model,
        task=workload,
        data=bench.glue,
        out=str(folder / "run"),
        stop_at=steps,
        batch_size=bench.batch_size,
        mesh="data=1",
        hosts=HostsConfig(count=1),
        optimizer=OptimizerChanges(kind="adamw"),
        evaluation=SelectionConfig(every=steps, examples=8),
        log=LogConfig(every=1),
        deterministic=bench.deterministic,
        compute=bench.compute,
    )
    steps = finetune.run(config)["last_step"]
    record, train = read_finetune_record(folder / "run"), read_splits(config).train
    size, order = record.config.batch_size or 0, training_order(len(train.items), config.seed)
    chosen = [order.picks(step * size, size)[0][2].index for step in range(steps - 1)]
    items = [[train.items[index] for index in step] for step in chosen]
    for_peers = {
        "model": str(locate(bench.model).path),
        "labels": len(train.labels),
        "length": record.task.length,
        "warm_up": WARM_UP_STEPS,
        "steps": [[(i.texts, train.labels.index(i.label)) for i in step] for step in items],
    }
    (folder / "examples.json").write_text(json.dumps(for_peers))
    work = f"fine-tuning, {record.model.layers} layers, {size} examples a step, dropout 0.1"
    return {"work": work, "ours": run_speed(folder / "run", steps - 1, size)}
