"""Fills in what a config leaves to the papers' recipes."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from bertjax.checkpoints.records import (
    FINETUNE_MAY_CHANGE,
    RESULTS,
    read_finetune_record,
    with_recorded,
)
from bertjax.checkpoints.steps import holds_checkpoints
from bertjax.config import (
    EvaluationConfig,
    FinetuneConfig,
    ModelConfig,
    OptimizerChanges,
    OptimizerConfig,
    TaskSpec,
    TrainingConfig,
)
from bertjax.config.fields import (
    flatten,
    from_dict,
    from_record,
    given_settings,
    is_among,
    with_values,
)
from bertjax.finetune.data import Splits
from bertjax.io import files
from bertjax.io.models import RUN_KIND, RUN_RECORD, SWEEP_KIND, SWEEP_RECORD, SWEEP_VERSION
from bertjax.sharding import hosts
from bertjax.tasks.kinds import kind_named

MOST_EVALUATIONS = 50
FROZEN_RATE = 1e-3
_BERT = OptimizerChanges(
    kind="bert-adam",
    schedule="bert",
    warmup_share=0.1,
    final_ratio=0.0,
    beta1=0.9,
    beta2=0.999,
    epsilon=1e-6,
    weight_decay=0.01,
    clip_norm=1.0,
)
_ADAMW = dataclasses.replace(_BERT, kind="adamw", epsilon=1e-8)
_GPT = dataclasses.replace(_ADAMW, warmup_share=0.002)


def with_recipe(
    config: FinetuneConfig, splits: Splits, model: ModelConfig, markers: tuple[int, ...]
) -> FinetuneConfig:
    """Fills in the settings that were left as None: from the benchmark or the kind of task, and
    from GPT's paper for a model that is given GPT's `markers`."""
    subject, benchmark = splits.subject, splits.subject.benchmark
    kind = kind_named(subject.kind)
    like_gpt = bool(markers) and model.direction != "both"
    recipe = benchmark.recipe if benchmark else kind.recipe
    optimizer = _BERT if kind.has_head else _ADAMW
    if like_gpt:
        recipe = dataclasses.replace(recipe, epochs=3, batch_size=32, learning_rate=6.25e-5)
        optimizer = _GPT
    # A new head on fixed features would hardly move at a fine-tuning rate.
    rate = FROZEN_RATE if config.freeze_encoder else recipe.learning_rate
    length = config.length or min(recipe.length, model.max_positions)
    return _filled(
        dataclasses.replace(
            config,
            task=subject.name,
            optimizer=_filled(config.optimizer, **vars(optimizer) | {"learning_rate": rate}),
        ),
        epochs=None if config.steps else float(recipe.epochs),
        batch_size=recipe.batch_size,
        length=length,
        # At a shorter length it could leave no overlap, and an answer on a border in no window.
        stride=recipe.stride if length >= recipe.length else None,
        document_context=bool(benchmark and benchmark.document_context),
        lm_weight=0.5 if like_gpt and not config.freeze_encoder else 0.0,
        both_orders=like_gpt and bool(benchmark and benchmark.symmetric),
    )


def _filled(config: Any, **values: Any) -> Any:
    return dataclasses.replace(
        config, **{name: value for name, value in values.items() if getattr(config, name) is None}
    )


def training_config(
    config: FinetuneConfig, model: ModelConfig, spec: TaskSpec, examples: int
) -> TrainingConfig:
    """`config` has been through with_recipe."""
    assert config.batch_size
    per_epoch = examples / config.batch_size
    steps = config.steps or max(1, int(per_epoch * (config.epochs or 0)))
    warmup = int(steps * (config.optimizer.warmup_share or 0))
    every = config.evaluation.every or math.ceil(max(per_epoch, steps / MOST_EVALUATIONS))
    # A scan keeps no layer's states but the last.
    scan = config.compute.scan if spec.head.is_plain else False
    return TrainingConfig(
        out=config.out,
        steps=steps,
        stop_at=config.stop_at,
        batch_size=config.batch_size,
        seed=config.seed,
        mesh=config.mesh,
        deterministic=config.deterministic,
        profile=config.profile,
        model=model,
        optimizer=config.optimizer.applied_to(OptimizerConfig(warmup_steps=warmup)),
        compute=dataclasses.replace(config.compute, scan=scan),
        evaluation=EvaluationConfig(every=every),
        checkpoint=config.checkpoint,
        log=config.log,
        hosts=config.hosts,
    )


def frozen_parts(config: FinetuneConfig, model: ModelConfig) -> list[str]:
    """Names within the encoder's tree."""
    count = model.layers if config.freeze_encoder else config.freeze
    if count is None:
        return []
    last = ["final_norm"] if count == model.layers else []
    return ["embeddings", *(f"layer_{index}" for index in range(count)), *last]


# MERGED: Gives a resumed run or sweep the defaults and the recipe that it began with.


def resumed_config(config: FinetuneConfig) -> FinetuneConfig:
    """`config` with the recorded value of each setting that is left to a default or the recipe.

    Call it before reading the data, which settings such as holdout shape.
    """
    folder = files.output_path(config.out, bucket=True)
    earlier = hosts.on_leader(lambda: _recorded(folder, config.sweep.is_on))
    if earlier is None:
        return config
    stored = from_dict(FinetuneConfig, earlier["config"])
    return with_recorded(config, given_settings(config), stored, earlier["given"])


def _recorded(folder: Path, is_sweep: bool) -> dict[str, Any] | None:
    """The stored config and its given settings. A start that saved nothing is forgotten."""
    if is_sweep and files.is_record(path := folder / SWEEP_RECORD, SWEEP_KIND):
        sweep = files.read_record(path, SWEEP_KIND, SWEEP_VERSION)
        config, given = from_record(FinetuneConfig, sweep["config"], path), sweep["given"]
        begun = sweep["results"] or holds_checkpoints(folder)
    elif not is_sweep and _has_begun(folder):
        run = read_finetune_record(folder)
        config, given, begun = run.config, run.given, holds_checkpoints(folder)
    else:
        return None
    return {"config": dataclasses.asdict(config), "given": given} if begun else None


def with_earlier_recipe(config: FinetuneConfig, sweep: Path) -> FinetuneConfig:
    """A sweep's config with the recipe of its earlier runs, so that no mean mixes two recipes."""

    def first_run() -> dict[str, Any] | None:
        runs = (run for run in sorted(sweep.iterdir(), key=str) if _has_begun(run))
        return next((dataclasses.asdict(read_finetune_record(run).config) for run in runs), None)

    if (earlier := hosts.on_leader(first_run)) is None:
        return config
    stored = flatten(from_dict(FinetuneConfig, earlier))
    unset = (
        k for k, x in flatten(config).items() if x is None and not is_among(k, FINETUNE_MAY_CHANGE)
    )
    return with_values(config, {name: stored[name] for name in unset})


def _has_begun(run: Path) -> bool:
    """Whether the run has saved. A sweep keeps only the results of most of its finished runs."""
    return files.is_record(run / RUN_RECORD, RUN_KIND) and (
        (run / RESULTS).exists() or holds_checkpoints(run)
    )
