"""Pretraining: from a config to a run folder. The same config again resumes."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict, cast

import jax
import optax
from jax.sharding import Mesh

from bertjax import __version__
from bertjax.checkpoints import pretrained
from bertjax.checkpoints.hf_generation import carry_generation
from bertjax.checkpoints.pretrained import open_pretrained
from bertjax.checkpoints.records import (
    RunRecord,
    branch_command,
    check_resumable,
    read_run_record,
    with_recorded,
    write_run_record,
)
from bertjax.checkpoints.saving import check_never_saved
from bertjax.checkpoints.steps import check_path, saved_steps
from bertjax.config import PretrainConfig
from bertjax.config.fields import checked, flatten, given_settings, with_values
from bertjax.config.model import warn_of_idle_settings
from bertjax.errors import DivergedError, UserError
from bertjax.families import with_family
from bertjax.io import files
from bertjax.io.models import RUN_KIND, RUN_RECORD, ModelSource, locate, source_of
from bertjax.kernels.backend import Backend
from bertjax.kernels.caches import keep_compiled_programs
from bertjax.prepare.own_data import OwnData, with_own_data
from bertjax.pretrain import branching, recipe, resolving
from bertjax.pretrain.data import (
    check_inputs_survive,
    follow_moves,
    prepare_data,
    reopen_data,
    settle_tokenizer,
)
from bertjax.pretrain.gain import gain_of
from bertjax.pretrain.phases import build_phases
from bertjax.sharding import hosts
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.own import check_same_task, task_settings
from bertjax.tasks.task import Task
from bertjax.terminal import show_log
from bertjax.tokenizer.loading import load_tokenizer
from bertjax.training.best_step import BestStep, standing_scores
from bertjax.training.callbacks import Callback, Callbacks
from bertjax.training.loop import train
from bertjax.training.optimizer_checks import (
    check_branched_optimizer,
    check_same_optimizer,
    record_optimizer,
    refuse_unused_settings,
)
from bertjax.training.own_optimizer import Optimizer, OwnOptimizer
from bertjax.training.state import (
    check_layers_fit,
    describe,
    initial_state,
    latest_state,
    state_shapes,
)

log = logging.getLogger("bertjax.pretrain")

__all__ = ["PretrainResult", "run"]


class PretrainResult(TypedDict, total=False):
    """The last entry of metrics.jsonl. A task of your own adds its terms under their names.

    A mixture adds epochs/NAME for each source. Each source, or else each of several entries of
    eval_data, adds eval_loss/NAME and held_out_examples/NAME.
    """

    step: int
    stopped: bool
    """Present only if a callback stopped the run."""
    best_step: int
    """Present only if the run ended clearly worse than it once was, and so stands for this step.
    The held-out figures are then this step's."""
    last_eval_loss: float
    """With best_step: the held-out loss of the last step."""
    loss: float
    """Of the last step's batch, in nats for each target. It is the sum of the terms below."""
    mlm_loss: float
    nsp_loss: float
    lm_loss: float
    gradient_norm: float
    """Before clipping."""
    learning_rate: float
    tokens: int
    """In the last step, without padding."""
    total_tokens: int
    """In all the steps so far, a branch's parent's included."""
    total_seconds: float
    """The time that those steps took, without compiling, evaluating, saving or pauses."""
    tokens_per_second: float
    mfu: float
    """Model FLOPs utilization, from 0 to 1."""
    compile_seconds: float
    time: float
    """Seconds since 1970."""
    eval_loss: float
    """On held-out text, as are all the figures below."""
    eval_mlm_loss: float
    eval_mask_loss: float
    """The MLM loss at [MASK] positions alone."""
    eval_mlm_accuracy: float
    eval_nsp_loss: float
    eval_nsp_accuracy: float
    eval_nsp_random_share: float
    eval_lm_loss: float
    eval_lm_accuracy: float
    eval_bits_per_byte: float
    """eval_lm_loss for each UTF-8 byte of the text, to compare different vocabularies."""
    unigram_mask_loss: float
    """A unigram model's loss on the targets of eval_mask_loss."""
    unigram_lm_loss: float
    held_out_examples: int
    before_training: dict[str, float]
    """With init: the held-out figures of its weights, at step 0."""
    gain: dict[str, float]
    """With init: how far each held-out loss fell from step 0 to gain_step."""
    gain_step: int
    """The step that the run stands for or, if the length or the sample has changed by then, the
    last that was evaluated as step 0 was."""
    versions: dict[str, str]
    """Of bertjax, JAX and the other libraries that trained the last step."""
    source: ModelSource
    """With init: the kind of model that it named, and its revision."""


def run(
    config: PretrainConfig,
    task: Task | None = None,
    *,
    optimizer: Optimizer | None = None,
    schedule: optax.Schedule | None = None,
    callbacks: Callback | Iterable[Callback] = (),
    data: OwnData = None,
    eval_data: OwnData = None,
) -> PretrainResult:
    """Trains to the end or to config.stop_at, and returns the last entry of metrics.jsonl.

    An Optax `optimizer` and `schedule` stand in for the config's. Each of `callbacks` is given a
    `bertjax.extend.Progress` at every log and evaluation. `data` and `eval_data` stand in for the
    config's files: texts or dicts in any iterable, a DataFrame, a Hugging Face data set, or a list
    of several.
    """
    show_log()
    config, own, called = checked(config), OwnOptimizer(optimizer, schedule), Callbacks(callbacks)
    hosts.join(config.hosts)
    keep_compiled_programs()
    folder = files.output_path(config.out, bucket=True)
    with contextlib.ExitStack() as claim:
        with with_own_data(config, data, eval_data) as config:
            hosts.check_alike(flatten(config) | {"bertjax": __version__})
            mesh = make_mesh(config.mesh)
            check_path(folder)
            if config.branch:
                branching.check_apart(config.branch, folder)
            elif not config.init:
                check_layers_fit(config, mesh, own)
            claim.enter_context(hosts.claim_shared_folder(folder, RUN_KIND, RUN_RECORD))
            resumes = _open(config, task, own, folder)
        record = read_run_record(folder)
        recorded = dataclasses.replace(record.config, hosts=config.hosts)
        record = dataclasses.replace(record, config=recorded)
        mesh = make_mesh(recorded.mesh) if record.branch else mesh
        return _train(record, task, own, called, mesh, folder, resumes)


def _open(config: PretrainConfig, task: Task | None, own: OwnOptimizer, folder: Path) -> bool:
    """Brings the run's record up to date, and returns whether there is a checkpoint to resume."""
    resumes = hosts.on_leader(
        lambda: bool(saved_steps(folder)) and not branching.can_begin_again(config, folder)
    )
    if resumes:
        check_same_optimizer(folder, own)
        hosts.on_leader(lambda: _resume(config, task, folder))
    elif config.branch:
        check_branched_optimizer(branching.named_step(config.branch)[0], config, own)
        hosts.on_leader(lambda: branching.begin(config, task, own, folder))
    else:
        refuse_unused_settings(config, own)
        hosts.on_leader(lambda: _begin(config, task, own, folder))
    return resumes


def _train(
    record: RunRecord,
    task: Task | None,
    own: OwnOptimizer,
    callbacks: Callbacks,
    mesh: Mesh,
    folder: Path,
    resumes: bool,
) -> PretrainResult:
    config, tokenizer = record.config, load_tokenizer(folder / "tokenizer")
    task = task or resolving.default_task(config, record.inherited_heads)
    data, cache = reopen_data(config, record.stores, folder), folder / "data" / "index"
    phases = build_phases(config, task, tokenizer, data, mesh, cache, record.branch)
    trained = task.heads(config.model, Backend())
    carried = [name for name in record.inherited_heads if name not in trained]
    like = state_shapes(config, task, mesh, carried, own)
    describe(like, mesh)
    if resumes:
        start, state = latest_state(folder, like)
        _announce_resume(config, folder, start)
    elif record.branch:
        record_optimizer(folder, like)
        start, state = record.branch.step, branching.first_state(record, folder, like)
    else:
        record_optimizer(folder, like)
        initial = open_pretrained(config.init) if config.init else None
        hosts.check_alike({"the step of --init": initial and initial.step})
        start, state = 0, initial_state(config, task, like, initial)
    size = sum(leaf.size for leaf in jax.tree.leaves(like.params))
    keeps_best = config.evaluation.keep_best
    lowest = BestStep(folder, start, size, task.predicted_share) if keeps_best else None
    try:
        last = train(
            config, task, mesh, phases, state, folder, start, lowest=lowest, callbacks=callbacks
        )
    except DivergedError as error:
        raise DivergedError(
            f"{error} If one stretch of data is to blame, the same command with --skip "
            "FIRST-LAST goes back to before those steps and leaves them out. --branch RUN@STEP "
            "goes on from a saved step with other settings."
        ) from None
    if last["step"] == config.steps:
        last = hosts.on_leader(lambda: standing_scores(folder, last))
    # A branch may mask or cut the held-out text otherwise than step 0 did.
    if config.init and not record.branch:
        last = last | hosts.on_leader(lambda: gain_of(config, folder, last))
    source = {"source": record.sources["init"]} if record.sources else {}
    return cast(PretrainResult, last | {"versions": record.versions[-1]} | source)


def _announce_resume(config: PretrainConfig, folder: Path, start: int) -> None:
    if start < min(config.steps, config.stop_at or config.steps):
        log.info(f"Resuming at step {start:,}.")
        return
    log.info(f"{folder} is at step {start:,} already.")
    if start == config.steps:
        log.info(f"To train it longer: {branch_command(config.out, {'steps': 2 * start})}")


def _begin(config: PretrainConfig, task: Task | None, own: OwnOptimizer, folder: Path) -> None:
    """Prepares a new run's tokenizer and token stores, and writes its record."""
    check_never_saved(folder)
    check_inputs_survive(config, folder)
    given, settings = given_settings(config).as_record(), task_settings(task)
    sources, inherited = {}, []
    if config.init:
        initial = open_pretrained(location := locate(config.init))
        sources["init"] = source_of(config.init, location, initial.step)
        config = resolving.with_architecture(config, initial.model)
        if (location.path / "modules.json").exists():
            log.info(
                f"The pooling of {config.init} is left behind, since this training does not keep "
                "its sentence vectors in shape."
            )
        inherited = resolving.inherited_heads(config, initial, task)
        log.info(f"The architecture, weights and tokenizer are those of {config.init}.")
    warn_of_idle_settings(config.model, given_settings(config).names)
    config = recipe.with_recipe(config, own.replaces)
    config = dataclasses.replace(config, model=with_family(config.model))
    resolving.check_lengths(config)
    if task is None:
        resolving.default_task(config)  # Raises before any time is spent on the text.
    else:
        resolving.check_own_task(config, task)
    tokenizer = settle_tokenizer(config, folder)
    if config.init and config.model.direction == "left":
        carry_generation(location.path, folder / "tokenizer", tokenizer.separator)
    config = resolving.with_vocabulary(config, tokenizer)
    data = prepare_data(config, tokenizer, folder)
    models = pretrained.fingerprint_models(config.init)
    stores = data.as_record(folder)
    record = RunRecord(config, _name(task), stores, models, given, sources, inherited)
    write_run_record(folder, dataclasses.replace(record, task_settings=settings))


def _resume(config: PretrainConfig, task: Task | None, folder: Path) -> None:
    """Checks that the config continues the run, and records the settings that may change."""
    record, given = read_run_record(folder), given_settings(config)
    given_now = given.as_record()
    if config.branch:
        config = branching.resumed(config, record)
        given_now = {preset: sorted(given.names) for preset in record.given}
    else:
        config = _with_recorded_values(config, record, folder)
    record, config = follow_moves(record, config, folder)
    check_resumable(record, config, _name(task))
    check_same_task(record.task_settings, task, config.out)
    config = _roll_back(folder, record.config, config)
    trains = saved_steps(folder)[-1] < config.steps
    for name in pretrained.changed_models(record.models, record.sources.get("init")):
        changed = f"{name} has changed since {config.out} began"
        if not trains:
            raise UserError(
                f"{changed}, and it is finished. To train the new weights, give another --out."
            )
        log.warning(f"{changed}. The run goes on from its own checkpoint, not the new weights.")
    record = dataclasses.replace(record, config=config, given=given_now)
    write_run_record(folder, record, trains)


def _with_recorded_values(
    config: PretrainConfig, record: RunRecord, folder: Path
) -> PretrainConfig:
    """Fills in what a command leaves to its preset, its recipe or --init, as the run did."""
    if record.branch:
        raise UserError(
            f"{config.out} holds a branch. Give --branch {record.config.branch} to resume it, or "
            "another --out for a new run."
        )
    given = given_settings(config)
    config = recipe.with_recorded_recipe(config, record)
    if config.init:
        config = resolving.with_architecture(config, record.config.model)
    config = resolving.with_vocabulary(config, load_tokenizer(folder / "tokenizer"))
    config = with_recorded(config, given, record.config, record.given)
    if config.model.family is None:  # The run chose its family as it began.
        config = with_values(config, {"model.family": record.config.model.family})
    return config


def _roll_back(run: Path, stored: PretrainConfig, config: PretrainConfig) -> PretrainConfig:
    """Takes a run back to before any new range of --skip, and returns the config with all ranges.

    Later checkpoints are moved aside with a copy of the log, so that nothing is lost.
    """
    new = [steps for steps in config.skipped if steps not in stored.skipped]
    config = dataclasses.replace(config, skip=tuple(dict.fromkeys(stored.skip + config.skip)))
    first, saved = min((steps.start for steps in new), default=config.steps + 1), saved_steps(run)
    if not (later := [step for step in saved if step >= first]):
        return config
    if later == saved:
        raise UserError(
            f"To skip step {first:,}, the run needs a checkpoint from before it, and its earliest "
            f"is {saved[0]:,}. Skip later steps, or start a new run."
        )
    aside = run / "rolled-back" / str(len(stored.skip))
    aside.mkdir(parents=True, exist_ok=True)
    files.write_atomically(aside / "metrics.jsonl", (run / "metrics.jsonl").read_bytes())
    for step in reversed(later):
        files.move_folder(run / "checkpoints" / str(step), aside / str(step))
    log.info(f"Rolled back to step {saved[-len(later) - 1]:,}. Later checkpoints are in {aside}.")
    return config


def _name(task: Task | None) -> str | None:
    return None if task is None else type(task).__name__
