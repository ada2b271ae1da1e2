"""Fine-tuning: from a model and labelled data to a run folder. The same config again resumes."""

import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import optax

from bertjax import __version__
from bertjax.checkpoints import records
from bertjax.checkpoints.hf_generation import carry_generation
from bertjax.checkpoints.pretrained import (
    Pretrained,
    check_vocabulary,
    fingerprint_models,
    open_pretrained,
)
from bertjax.checkpoints.records import FinetuneRecord
from bertjax.checkpoints.saving import check_never_saved
from bertjax.checkpoints.steps import check_path, saved_steps
from bertjax.config import EmbedderConfig, FinetuneConfig, SweepConfig, TokenizerConfig
from bertjax.config.fields import checked, flatten, given_settings
from bertjax.errors import UserError, plural
from bertjax.finetune import folds, recipes
from bertjax.finetune.batches import training_batches, training_examples
from bertjax.finetune.data import Sets, Splits, divide, read_sets
from bertjax.finetune.decisions import warn_of_decisions, with_changed_decisions
from bertjax.finetune.dev_scores import DevScorer
from bertjax.finetune.embedder import plan_embedder
from bertjax.finetune.final_scores import score_test
from bertjax.finetune.model import (
    open_partner,
    plan_task,
    starting_point,
    warn_if_no_export,
    warn_of_unused_reading,
    with_class_weights,
    with_earlier_head,
    with_fitted_limits,
    with_partner,
)
from bertjax.finetune.resuming import (
    check_own_optimizer,
    check_same_models,
    class_name,
    earlier_examples,
    renamed_models,
    resumed_config,
    with_model_names,
)
from bertjax.finetune.sweep import run_sweep
from bertjax.inference.predicting import Report
from bertjax.io import files
from bertjax.io.embedders import transformer_folder
from bertjax.io.models import (
    HELD_OUT,
    RUN_KIND,
    RUN_OUTPUTS,
    RUN_RECORD,
    locate,
    model_files,
    source_of,
)
from bertjax.kernels.backend import Backend
from bertjax.kernels.caches import keep_compiled_programs
from bertjax.labelled.in_memory import Examples
from bertjax.labelled.seen import write_seen
from bertjax.labelled.subjects import check_unknown_tokens
from bertjax.labelled.writing import write_examples
from bertjax.sharding import hosts
from bertjax.sharding.hosts import join
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.kinds import kind_named, make_task, objective_for
from bertjax.tasks.labelled import Setting, TaskClass
from bertjax.tasks.own import check_same_task, task_settings
from bertjax.terminal import show_log
from bertjax.tokenizer.frame import MARKERS, needs_markers
from bertjax.tokenizer.loading import find_tokenizer, load_tokenizer
from bertjax.tokenizer.tokenizer import with_control_tokens
from bertjax.training import loop
from bertjax.training.callbacks import Callback, Callbacks
from bertjax.training.optimizer_checks import record_optimizer, refuse_unused_settings
from bertjax.training.own_optimizer import Optimizer, OwnOptimizer
from bertjax.training.state import describe, initial_state, latest_state, state_shapes

__all__ = ["FinetuneResult", "run"]

log = logging.getLogger("bertjax.finetune")


class FinetuneResult(Report, total=False):
    """The best checkpoint's report on the dev set, and how the run went. It is in results.json.

    With folds, the metrics are the means over the folds, and the keys of a single run are absent.
    """

    out: str
    """The run folder. For a sweep, that of its best run."""
    step: int
    """The step of the best checkpoint."""
    metric: str
    """The name of the score that chose it."""
    lower_is_better: bool
    last_step: int
    """The last step that was trained."""
    steps: int
    """The length of the schedule."""
    finished: bool
    """False if the run paused at stop_at, or a callback stopped it."""
    stopped: bool
    """Present only if a callback stopped the run."""
    learned_nothing: str
    """Present only if the model is no better than a constant answer, and says in what way."""
    finds_none: list[str]
    """Present only if the model gives some rare labels to none of their dev examples."""
    unreached: dict[str, dict[str, float]]
    """Present only if no threshold gives some labels the `wanted` `precision`."""
    untuned: list[str]
    """Present only if the dev set could not tune some labels' thresholds."""
    before_training: dict[str, float]
    """The starting model's metrics on the dev set, if it is an embedder or its head was kept."""
    no_gain: bool
    """Present only if the best step's score is no better than that before training."""
    too_few: str
    """The dev set's size, present only if that is too small for its scores to mean anything."""
    split_half: dict[str, Any]
    """For your own data, the metrics to report: each half of the dev set is scored with the step,
    threshold, setting and seed that the other half chose. `halves` has those choices."""
    others: list[Report]
    """The reports of any further dev sets, such as MNLI's mismatched one."""
    sweep: list[dict[str, Any]]
    """Each setting of a sweep, with its `runs` and the `mean` and `spread` of their metrics."""
    test: dict[str, Any]
    """The test set's report, as `evaluate` gives it, with any further parts as its `others`."""
    folds: list[dict[str, Any]]
    """The report of each fold's examples, with the `out` and the best `step` of its run."""
    spread: dict[str, float]
    """With folds: each metric's sample standard deviation over them."""
    predictions: str
    """With folds: the CSV file with each example's prediction, by the model that left it out."""


def run(
    config: FinetuneConfig,
    task: TaskClass | None = None,
    *,
    train: Examples | None = None,
    dev: Examples | None = None,
    test: Examples | None = None,
    optimizer: Optimizer | None = None,
    schedule: optax.Schedule | None = None,
    callbacks: Callback | Iterable[Callback] = (),
) -> FinetuneResult:
    """Fine-tunes a model, or resumes the run in config.out, and returns its best dev scores.

    `task` is a class of your own. It replaces the kind that config.task names, and reads its files.
    `train`, `dev` and `test` stand in for files: DataFrames, Arrow tables, Hugging Face data sets,
    or sequences of dicts or tuples. Each of `callbacks` is given a `bertjax.extend.Progress` at
    every log and evaluation.

    `optimizer` is an Optax transformation, or a function from the schedule to one, and `schedule`
    is an Optax schedule. Each replaces the config's.
    """
    show_log()
    own_optimizer = OwnOptimizer(optimizer, schedule)
    config, called = checked(config), Callbacks(callbacks, task)
    check_path(files.output_path(config.out, bucket=True))
    if not config.model:
        raise UserError("No model was named. Give --model, with a folder or a Hub id.")
    join(config.hosts)
    keep_compiled_programs()
    resumed = resumed_config(config)
    if resumed:
        check_own_optimizer(config, own_optimizer)
    else:
        refuse_unused_settings(config, own_optimizer)
    config = resumed or config
    sets, earlier = read_sets(config, train, dev, test), earlier_examples(config)
    if config.folds:
        folds.refuse_settings(config, sets)
    if not resumed:
        _refuse_ignored_settings(config, sets, has_train=bool(config.train) or train is not None)
    hosts.check_alike(flatten(config) | {"bertjax": __version__})
    train_one = functools.partial(_train, task, own_optimizer, called)
    if config.folds:
        return cast(FinetuneResult, folds.run_folds(config, task, sets, earlier, train_one))
    result = train_one(config, divide(config, sets, earlier))
    # A sweep is over even if a callback stopped its best run.
    if sets.test and (result["finished"] or config.sweep.is_on):
        result = result | {"test": score_test(config, task, result["out"], sets.test)}
    elif sets.test:
        log.info(f"{sets.test[0].name} will be scored once the run has finished.")
    return cast(FinetuneResult, result)


def _train(
    own: TaskClass | None,
    own_optimizer: OwnOptimizer,
    callbacks: Callbacks,
    config: FinetuneConfig,
    splits: Splits,
) -> dict[str, Any]:
    """Trains a run or a sweep, which may be one fold's, and warns if the result is no success."""
    hosts.check_alike(splits.record)
    if splits.too_few:
        larger = "--holdout" if splits.held_out else "--dev file"
        log.warning(
            f"{splits.dev[0].name} has only {splits.too_few}, so its scores cannot show how good "
            f"the model is, or which step is the best. Add examples, or give a larger {larger}."
        )
    one = functools.partial(_run, splits, own, task_settings(own), own_optimizer, callbacks)
    result = run_sweep(config, own, splits.record, one) if config.sweep.is_on else one(config)
    if result["finished"]:
        warn_of_decisions(result, config)
    if result["finished"] and "learned_nothing" in result:
        _warn_of_no_learning(result)
    if result["finished"] and "no_gain" in result and not splits.too_few:
        _warn_of_no_gain(result, config.model)
    return result


def _refuse_ignored_settings(config: FinetuneConfig, sets: Sets, has_train: bool) -> None:
    """Raises if a setting would have no effect beside the others."""
    usual, optimizer = FinetuneConfig(), config.optimizer
    ignored = {
        f"--holdout, since {sets.dev and sets.dev[0].name} is the dev set": (
            config.holdout != usual.holdout and sets.dev
        ),
        "--data, since it has no dev set and the training set is given": (
            config.data and has_train and not sets.dev
        ),
        "--dropout, since a frozen encoder has none": (
            config.freeze_encoder and config.dropout not in (0, usual.dropout)
        ),
        "--attention-dropout, since a frozen encoder has none": (
            config.freeze_encoder and config.attention_dropout not in (0, usual.attention_dropout)
        ),
        "--lm-weight, since a frozen encoder cannot learn from it": (
            config.freeze_encoder and config.lm_weight
        ),
        "--optimizer.warmup-share, since --optimizer.warmup-steps takes its place": (
            optimizer.warmup_share is not None and optimizer.warmup_steps is not None
        ),
        f"--embedder, since a {sets.subject.kind} task makes no vectors": (
            config.embedder != EmbedderConfig() and not kind_named(sets.subject.kind).makes_vectors
        ),
        "--sweep.keep, since nothing is swept": (
            config.sweep.keep != SweepConfig.keep and not config.sweep.is_on
        ),
        "--compute.scan, since only the default head can read a scan's states": (
            config.compute.scan and not config.head.is_plain
        ),
    }
    if reason := next((reason for reason, applies in ignored.items() if applies), None):
        raise UserError(f"This run would ignore {reason}. Leave it out.")


def _warn_of_no_learning(result: dict[str, Any]) -> None:
    rates = "--sweep.learning-rates 2e-5 1e-4 5e-4"
    log.warning(
        f"The model learned nothing in {plural(result['last_step'], 'step')}: on {result['data']}, "
        f"{result['learned_nothing']}. Check that the log above names the right text and labels. "
        f"Then give finetune another --out, and more --epochs, other learning rates ({rates}), "
        "more examples, or a model that was pretrained on such text."
    )


def _warn_of_no_gain(result: dict[str, Any], model: str) -> None:
    metric = result["metric"]
    log.warning(
        f"Training did not help: on {result['data']}, {metric} was "
        f"{result['before_training'][metric]:.4f} before it, and is {result[metric]:.4f} at the "
        f"best step. Check that the log above names the right columns. Then, with another --out, "
        f"try a lower --optimizer.learning-rate or more examples, or go on using {model}."
    )


def _run(
    splits: Splits,
    own: TaskClass | None,
    own_settings: dict[str, str],
    own_optimizer: OwnOptimizer,
    callbacks: Callbacks,
    config: FinetuneConfig,
) -> dict[str, Any]:
    """Trains one run, which may be one of a sweep's."""
    folder, mesh = files.output_path(config.out, bucket=True), make_mesh(config.mesh)
    with hosts.claim_shared_folder(folder, RUN_KIND, RUN_RECORD):
        resumes = hosts.on_leader(lambda: bool(saved_steps(folder)))
        if resumes:
            record, initial, is_able = _resume(config, splits, own, folder), None, False
        else:
            begin = functools.partial(_begin, config, splits, own, folder)
            record, initial, is_able = hosts.leader_first(begin)
            record = dataclasses.replace(record, task_settings=own_settings)
        hosts.check_alike({"the step of --model": initial and initial.step})
        hosts.on_leader(lambda: records.write_finetune_record(folder, record))
        hosts.on_leader(lambda: write_seen(folder, splits.seen))
        if (held := splits.held_out) and not resumes:
            hosts.on_leader(lambda: write_examples(folder / HELD_OUT, held, splits.subject.schema))
        config, model, spec = record.config, record.model, record.task

        task = make_task(Setting(spec, model, load_tokenizer(folder / "tokenizer")), own)
        tuning, scorer = objective_for(task), DevScorer(config, task, own, splits, mesh)
        if not resumes:
            warn_if_no_export(model, tuning.heads(model, Backend()), spec)
        examples = training_examples(task, splits.train)
        settings = recipes.training_config(config, model, spec, len(examples))
        batches = training_batches(settings, examples, spec, mesh)
        frozen = recipes.frozen_parts(config, model, spec)
        like = state_shapes(settings, tuning, mesh, frozen, own_optimizer)
        describe(like, mesh)
        if resumes:
            start, state = latest_state(folder, like)
            log.info(f"{folder} has reached step {start:,} of {settings.steps:,}.")
        else:
            record_optimizer(folder, like)
            start, state = 0, initial_state(settings, tuning, like, initial)
        if config.evaluation.metric or own:
            scorer.check_metric(state.params)
        if is_able:
            # A resumed run no longer has the starting weights.
            record = dataclasses.replace(record, before_training=scorer.score_start(state.params))
            hosts.on_leader(lambda: records.write_finetune_record(folder, record))
        phases = [loop.Phase(range(settings.steps), batches, scorer)]
        last = loop.train(
            settings,
            tuning,
            mesh,
            phases,
            state,
            folder,
            start,
            scorer.selection,
            callbacks=callbacks,
        )

        paused = config.stop_at is not None and config.stop_at <= last["step"] < settings.steps
        result = {"out": str(folder), "task": config.task} | scorer.final(
            folder, like.params, start, last["step"]
        )
        result |= {"last_step": last["step"], "steps": settings.steps, "finished": not paused}
        result |= {"finished": False, "stopped": True} if "stopped" in last else {}
        if record.before_training:
            result |= scorer.against_start(result, record.before_training)
        result |= {"too_few": splits.too_few} if splits.too_few else {}
        result |= {"trained": splits.trained} if splits.trained else {}
        result |= {"source": record.sources["model"]} if record.sources else {}
        result["versions"] = records.provenance()
        hosts.on_leader(lambda: records.write_results(folder, result))
        return result


def _begin(
    config: FinetuneConfig, splits: Splits, own: TaskClass | None, folder: Path
) -> tuple[FinetuneRecord, Pretrained | None, bool]:
    """Returns a new run's record, its starting weights, and whether those can do the task already.
    It saves the run's tokenizer."""
    if hosts.is_leader():
        check_never_saved(folder)
        _check_inputs_survive(config, folder)
    location, given = locate(config.model), given_settings(config).as_record()
    inner = location.path if location.is_run else transformer_folder(location.path)
    pretrained = open_pretrained(location._replace(path=inner))
    tokenizer, kind = find_tokenizer(str(inner), TokenizerConfig()), kind_named(splits.subject.kind)
    check_vocabulary(pretrained.model.vocab_size or 0, tokenizer)
    known, fingerprint = tokenizer.vocab_size, tokenizer.fingerprint
    tokenizer = tokenizer.with_special_tokens(config.special_tokens)
    check_unknown_tokens(tokenizer, splits.train, stop=not config.allow_unknown)
    markers: tuple[int, ...] = ()
    if kind.has_head and not kind.makes_vectors and needs_markers(pretrained.model, tokenizer):
        tokenizer, markers = with_control_tokens(tokenizer, MARKERS)
    model = dataclasses.replace(
        pretrained.model,
        vocab_size=max(pretrained.model.vocab_size or 0, tokenizer.vocab_size),
        dropout=0.0 if config.freeze_encoder else config.dropout,
        attention_dropout=0.0 if config.freeze_encoder else config.attention_dropout,
    )
    config = recipes.with_recipe(config, splits, model, markers)
    spec = plan_task(config, splits, model, markers, class_name(own))
    if kind.makes_vectors:
        spec, pretrained = plan_embedder(config, splits, spec, pretrained, location)
    spec = with_fitted_limits(Setting(spec, model, tokenizer), config, splits.train)
    continued, initial = None, None
    if config.from_scratch:
        log.info(f"The architecture and tokenizer are those of {config.model}, but no weights.")
    else:
        # plan_embedder has matched an embedder's layers to the weights already.
        continued = (
            spec if spec.embedder else with_earlier_head(spec, pretrained.spec, splits.train)
        )
        if continued and continued.logistic and not location.is_run:
            warn_of_unused_reading(config.model, inner, model.max_positions)
        new_ids = range(known, tokenizer.vocab_size)
        initial = starting_point(pretrained, model, new_ids, bool(continued), config.seed)
        if config.head.partner and not continued:
            partner = open_partner(config.head.partner, pretrained.model, fingerprint)
            initial = with_partner(
                initial, starting_point(partner, model, new_ids, False, config.seed)
            )
    spec = with_class_weights(continued or spec, config.class_weights, splits.train)
    models = {}
    if hosts.is_leader():
        # An earlier head that is trained further already holds its partner's weights.
        models = fingerprint_models(config.model, None if continued else config.head.partner)
        with files.atomic_folder(folder / "tokenizer") as draft:
            tokenizer.save(draft)
            if not kind.has_head and not config.from_scratch:
                carry_generation(location.path, draft, tokenizer.separator)
    sources = {"model": source_of(config.model, location, pretrained.step)}
    record = FinetuneRecord(config, model, spec, splits.record, models, given, sources)
    return record, initial, bool(continued)


def _check_inputs_survive(config: FinetuneConfig, folder: Path) -> None:
    """Refuses a run that would write over its own data or model."""
    # A folder of data may hold the run, so only files are listed.
    named = [path for path in (config.data, config.train, config.dev, config.test) if path]
    data = [path for path in named if not os.path.isdir(os.path.expanduser(path))]
    models = (model_files(name) for name in (config.model, config.head.partner) if name)
    written = [folder / name for name in (*RUN_OUTPUTS, "tokenizer")]
    files.check_inputs_survive(written, itertools.chain(data, *models))


def _resume(
    config: FinetuneConfig, splits: Splits, own: TaskClass | None, folder: Path
) -> FinetuneRecord:
    """Returns a stored run's record, if the settings and the data are still the same."""
    record = hosts.leader_first(lambda: records.read_finetune_record(folder))
    renamed = hosts.on_leader(lambda: renamed_models(record.config, record.models, config))
    stored, models = with_model_names(record.config, record.models, renamed)
    filled = recipes.with_recipe(config, splits, record.model, record.task.markers)
    stored = with_changed_decisions(stored, filled, folder)
    records.check_same_settings(stored, filled, record.task.own_task, class_name(own))
    check_same_task(record.task_settings, own, config.out)
    records.check_same_data(record.data, splits.record, config.out)
    hosts.on_leader(lambda: check_same_models(config, models, record.sources.get("model")))
    given = given_settings(config).as_record()
    return dataclasses.replace(record, config=filled, models=models, given=given)
