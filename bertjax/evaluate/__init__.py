"""Evaluation: a model's scores on a benchmark, a zero-shot task or the user's own labelled file."""

import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from bertjax.checkpoints.records import provenance
from bertjax.config import EvaluateConfig, Features, Reading, TaskSpec
from bertjax.config.fields import checked, flatten
from bertjax.errors import UserError, plural, some_of
from bertjax.evaluate import completions, masked, outputs, paired, retrieval, zero_shot
from bertjax.evaluate.rereading import Read, with_reworded
from bertjax.evaluate.submissions import submission_path, submitted_values, write_submission
from bertjax.evaluate.thresholds import tuned
from bertjax.inference.model import Model, load
from bertjax.inference.predicting import (
    Predictor,
    Report,
    evaluate,
    metrics_of,
    report_long_texts,
    scored_as,
    with_benchmark_threshold,
    with_settings,
)
from bertjax.inference.stages import load_stages
from bertjax.io import files
from bertjax.io.catalogues import find_address
from bertjax.io.models import locate, source_of
from bertjax.labelled import subjects
from bertjax.labelled.in_memory import Examples
from bertjax.labelled.items import MATCH, Dataset, match_labels
from bertjax.labelled.schemas import EMBED
from bertjax.labelled.seen import Seen, seen_by, seen_groups, split_seen
from bertjax.labelled.splitting import fingerprint, sample
from bertjax.labelled.subjects import Subject, check_unknown_tokens
from bertjax.labelled.user_files import SPLIT_NAMES, read_rows
from bertjax.sharding import hosts
from bertjax.sharding.hosts import join
from bertjax.tasks.decisions import needs_tuning
from bertjax.tasks.kinds import SCHEMAS, check_setting_applies, kind_named, make_task
from bertjax.tasks.labelled import Setting, TaskClass
from bertjax.tasks.outcomes import OUTCOME, has_outcome, outcome_of
from bertjax.terminal import counted, quiet, show_log

log = logging.getLogger("bertjax.evaluate")

__all__ = ["Report", "run"]


def run(
    config: EvaluateConfig, task: TaskClass | None = None, *, data: Examples | None = None
) -> list[Report]:
    """Scores a model, and returns a report for each part of the split, such as MNLI's two. The
    reports of any config.other_models follow.

    `task` is the class that the model was fine-tuned with, if it is your own. `data` is a table in
    place of a file: a DataFrame, an Arrow table, a Hugging Face data set, or dicts or tuples.
    """
    show_log()
    config = checked(config)
    with outputs.opened(config) as write:
        scored = paired.each_model(config, functools.partial(_score_model, task=task, data=data))
        return cast(list[Report], write(scored))


def score_sets(
    config: EvaluateConfig, sets: list[Dataset], task: TaskClass | None = None
) -> list[Report]:
    """Scores a fine-tuned model on data sets that are read already, as `run` does on files."""
    model = load(config.model, **config.placement, task=task)
    subject = subjects.find_subject(config.task or model._task_spec().kind, SCHEMAS)
    spec = _spec_for(model, subject, config)
    reports = _task_reports(config, model, task, subject, spec, sets, _seen(config, subject))
    return [cast(Report, paired.finished(each).report) for each in reports]


def _score_model(
    config: EvaluateConfig, task: TaskClass | None, data: Examples | None
) -> list[dict[str, Any]]:
    """Returns the reports of config.model. Each may carry its OUTCOME."""
    if (config.task or "").lower() == masked.TASK:
        return [masked.run(config, data) | _made_by(config)]
    masked.refuse_settings(config)
    if (config.task or "").lower() == retrieval.TASK:
        return [each | _made_by(config) for each in _search_reports(config, data)]
    retrieval.refuse_settings(config)
    if data is not None:
        _check_table_settings(config)
    if protocol := zero_shot.find_protocol(config.task):
        join(config.hosts)
        return [zero_shot.run(protocol, config) | _made_by(config)]
    try:
        subject = subjects.find_subject(config.task, SCHEMAS) if config.task else None
    except UserError as error:
        raise zero_shot.with_protocols(error, config.task or "") from None
    zero_shot.refuse_settings(config, may_generate=subject is None or subject.kind == "lm")
    if not config.data and data is None:
        raise UserError("There is nothing to score. Give --data PATH.")
    join(config.hosts)
    model = load(config.model, **config.placement, task=task)
    if _compares_vectors(model, subject) and model._embedder(Features()):
        retrieval.refuse_others(config, (*vars(Reading()), "overlap"), "an embedder's scores")
        scored = _pair_reports(config, model, subject or Subject(EMBED), data)
        return [each | _made_by(config) for each in scored]
    spec = _spec_for(model, subject, config)
    if data is None:
        subject = subject or subjects.find_subject(spec.benchmark or spec.kind, SCHEMAS)
    else:
        subject = subjects.find_subject(spec.kind, SCHEMAS)
    read = _reader(subject, spec, data)
    sets = read(config)
    seen = with_reworded(_seen(config, subject), sets, subject.schema, spec.read_as, config, read)
    return _task_reports(config, model, task, subject, spec, sets, seen)


def _reader(subject: Subject, spec: TaskSpec, data: Examples | None) -> Read:
    if data is None:
        return lambda config: _open(config, subject, spec)
    return lambda config: [read_rows(data, "the data table", subject.schema, config, spec.read_as)]


def _task_reports(
    config: EvaluateConfig,
    model: Model,
    task: TaskClass | None,
    subject: Subject,
    spec: TaskSpec,
    sets: list[Dataset],
    seen: Seen,
) -> list[dict[str, Any]]:
    hosts.check_alike(flatten(config) | {"the data's hash": list(map(fingerprint, sets))})
    for dataset in sets:
        _check(config, subject, spec, dataset)
    if subject.benchmark and not config.threshold:
        spec = with_benchmark_threshold(spec, sets[0])
    made_by, reports = _made_by(config), _reports(config, model, task, subject, spec, sets, seen)
    return [each | made_by for each in reports]


def _search_reports(config: EvaluateConfig, data: Examples | None) -> list[dict[str, Any]]:
    join(config.hosts)
    if not retrieval.has_pairs(config, data is not None):
        return [retrieval.judged_report(config)]
    if data is not None:
        _check_table_settings(dataclasses.replace(config, task=None))
    model = load(config.model, **config.placement)
    return list(_pair_reports(config, model, Subject(EMBED), data, searches=True))


def _compares_vectors(model: Model, subject: Subject | None) -> bool:
    """Whether the task is on pairs, and the model was not fine-tuned for it."""
    if subject is None:
        return model._spec is None
    own = model._spec and model._spec.kind
    return subject.kind in ("regress", EMBED.kind) and own != subject.kind


def _pair_reports(
    config: EvaluateConfig,
    model: Model,
    subject: Subject,
    data: Examples | None,
    searches: bool = False,
) -> Iterator[dict[str, Any]]:
    """Reads pairs as an embedder's training does. Matches get a search's metrics, and scores get
    correlations, unless `searches` takes them as grades."""
    spec = model._spec if model._spec and model._spec.embedder else TaskSpec(kind=EMBED.kind)
    read_as = subject if subject.benchmark else Subject(EMBED)
    read = _reader(read_as if data is None else Subject(EMBED), spec, data)
    sets = read(config)
    hosts.check_alike(flatten(config) | {"the data's hash": list(map(fingerprint, sets))})
    seen = with_reworded(_seen(config, subject), sets, read_as.schema, spec.read_as, config, read)
    for whole in sets:
        subjects.require_labels(whole, "Give pairs with a score each.")
        are_matches = whole.items[0].label is MATCH
        if are_matches and subject.kind == "regress":
            raise UserError(
                f"{whole.name} has pairs that match, and no scores. Name those with "
                "--label-column, or leave out --task."
            )
        if searches and all(item.label <= 0 for item in whole.items):
            raise UserError(f"{whole.name} gives no passage a grade above 0. Check --label-column.")
        if not (searches or are_matches) and (embedder := model._embedder(Features())):
            score = functools.partial(retrieval.similarity_report, model, embedder)
        else:
            stages = load_stages(config, config, max(config.at), model)
            score = functools.partial(retrieval.pairs_report, config, stages)
        # A query keeps all its grades, so there --limit samples the queries.
        limit = None if searches and not are_matches else config.limit
        dataset = sample(whole, limit or len(whole.items))
        report = _with_seen_apart(config, read_as, seen, dataset, score)
        yield {"task": retrieval.TASK if searches else subject.name, **report}


def _made_by(config: EvaluateConfig) -> dict[str, Any]:
    """Returns the keys of a report that give the versions of the libraries and of the model."""
    if not config.model:  # A baseline, such as lead-3.
        return {"versions": provenance()}
    location, step = locate(config.model, weights=False), None
    if location.is_run:
        from bertjax.checkpoints import steps  # Orbax takes seconds to import.

        step = steps.candidates(location.path, location.step)[0]
    return {"source": source_of(config.model, location, step), "versions": provenance()}


def _check_table_settings(config: EvaluateConfig) -> None:
    """Refuses the settings that only choose among files, beside a table in memory."""
    if given := [name for name in ("data", "split", "language") if getattr(config, name)]:
        raise UserError(f"A table was given, so config.{given[0]} would be ignored. Leave it out.")
    if config.task and config.task.lower() not in SCHEMAS:
        raise UserError(
            f"A table cannot be read as {config.task}. Leave out config.task, or give one of "
            f"{', '.join(SCHEMAS)}."
        )


def _spec_for(model: Model, subject: Subject | None, config: EvaluateConfig) -> TaskSpec:
    """Returns the model's task with the user's settings. A task with no head suits any GPT."""
    spec = model._spec
    if (
        subject
        and not kind_named(subject.kind).has_head
        and not (spec and spec.kind == subject.kind)
    ):
        if model.config.direction != "left":
            reads = "bidirectional" if model.config.direction == "both" else "right-to-left"
            raise UserError(
                f"Perplexity needs a left-to-right model, but {config.model} is {reads}."
                + " For its masked loss, give --task mlm." * (reads == "bidirectional")
            )
        spec = TaskSpec(kind=subject.kind, length=model.config.max_positions)
        spec = dataclasses.replace(spec, read_as=paired.reading_of_others(config, subject.kind))
    spec = spec or model._task_spec()
    if subject and subject.kind != spec.kind:
        raise UserError(
            f"{config.model} was fine-tuned for a {spec.kind} task, and {subject.name} is a "
            f"{subject.kind} task. Give another model, or fine-tune this one."
        )
    if config.answer_rule:
        check_setting_applies("answer_rule", spec.kind)
    return with_settings(spec, config, model.config)


def _open(config: EvaluateConfig, subject: Subject, spec: TaskSpec) -> list[Dataset]:
    path, split = config.data, config.split or "dev"
    if config.split and (named := _split_named_by(subject, path)) not in (None, split):
        raise UserError(
            f"{path} is a {named} set, so --split {split} would be ignored. Leave it out, or give "
            f"the {split} set as --data."
        )
    try:
        if sets := subjects.open_split(subject, path, split, config, config.language, spec.read_as):
            return sets
        raise subjects.no_such_split(subject, path, split)
    except UserError as error:
        if config.task or not subject.benchmark:
            raise
        raise UserError(
            f"{error}\nIt was read as {subject.name}, which the model was trained on. For a file "
            f"of your own, give --task {subject.kind}."
        ) from None


def _split_named_by(subject: Subject, path: str) -> str | None:
    """Returns the split that a user's own file, or a data set's address, has in its name."""
    if address := find_address(path):
        name = address.split or ""
    else:
        name = (
            "" if subject.benchmark or not subjects.is_one_set(subject, path) else Path(path).name
        )
    return next(
        (k for k, x in SPLIT_NAMES.items() if re.match(rf"({x})(\W|_|$)", name.lower())), None
    )


def _check(config: EvaluateConfig, subject: Subject, spec: TaskSpec, dataset: Dataset) -> None:
    """Raises if the data set cannot be scored or submitted, before the model is run."""
    if config.submission is None:
        subjects.require_labels(dataset, "Use predict, or for a test server give --submission DIR.")
    elif flag := outputs.flag_for_outcome(config):
        raise UserError(f"A submission is of one model, and needs no labels. Leave out {flag}.")
    elif subject.benchmark is None:
        raise UserError("--submission is for GLUE and SQuAD. For your own file, use predict --out.")
    elif config.limit or config.overlap == "drop":
        raise UserError("A submission needs every example. Leave out --limit and --overlap.")
    else:
        submission_path(subject.benchmark, dataset, files.local_path(config.submission))
        if subject.benchmark.submissions and subjects.is_labelled(dataset):
            log.warning(
                f"{dataset.name} has labels, so it is not the server's set. Give --split test."
            )
    count = len(dataset.items[0].texts)
    if kind_named(spec.kind).inputs.texts is None and spec.texts not in (0, count):
        raise UserError(
            f"An example of {dataset.name} has {plural(count, 'text')}, and the model was "
            f"trained on {spec.texts}. Name the columns with --text-column."
        )


def _reports(
    config: EvaluateConfig,
    model: Model,
    own: TaskClass | None,
    subject: Subject,
    spec: TaskSpec,
    sets: list[Dataset],
    seen: Seen,
) -> Iterator[dict[str, Any]]:
    setting = scored_as(Setting(spec, model.config, model.tokenizer), subject.benchmark, sets[0])
    setting = dataclasses.replace(setting, answer_rule=config.answer_rule or setting.answer_rule)
    task = make_task(setting, own)
    if (flag := outputs.flag_for_outcome(config)) and not has_outcome(task):
        raise UserError(
            f"{flag} needs the predictions and scores of a built-in kind of task, and this task "
            "has its own. Leave it out, and read the output of predict."
        )
    predictor = Predictor(model._network, task, config.batch_size, config.pack)
    predictions = list[Any]()
    generates = all(completions.are_scored(config, model, each) for each in sets)

    untuned = needs_tuning(config.threshold, spec)
    for dataset in sets if untuned else ():
        subjects.require_labels(dataset, "Give --threshold a probability.")

    def score(dataset: Dataset) -> dict[str, Any]:
        nonlocal task, untuned
        scored: Any = counted(predictor.read(task, dataset.items), f"of {len(dataset.items):,}")
        if untuned:  # The main examples come first, and the others are scored with their threshold.
            task, untuned = tuned(task, config.threshold, dataset, scored := list(scored)), False
        report, predicted = evaluate(task, dataset, scored)
        report_long_texts(report, f"examples of {dataset.name}", spec.length)
        predictions.extend(predicted)
        report[OUTCOME] = outcome_of(task, dataset.items, predicted, report)
        return completions.added(config, model, dataset, report) if generates else report

    for whole in sets:
        dataset = sample(whole, config.limit or len(whole.items))
        predictions.clear()
        if subjects.is_labelled(dataset):
            check_unknown_tokens(model.tokenizer, dataset)
            matched = match_labels(dataset, spec.labels)
            report = _with_seen_apart(config, subject, seen, matched, score)
        else:
            predictions += counted(predictor.predict(task, dataset.items), "examples")
            report = {"data": dataset.name, "n": len(predictions)}
        if config.submission is not None and subject.benchmark and hosts.is_leader():
            values = submitted_values(dataset, predictions, spec.labels)
            folder = files.local_path(config.submission)
            report["submission"] = str(write_submission(subject.benchmark, dataset, values, folder))
        yield {"task": subject.name, **report}


def _drops_seen(config: EvaluateConfig, subject: Subject) -> bool:
    return config.overlap == "drop" or not (config.overlap or subject.benchmark)


def _seen(config: EvaluateConfig, subject: Subject) -> Seen:
    """Returns the examples that any of the models, or a reranker, is known to have seen. So all
    the models are scored on the same examples."""
    each = []
    for name in filter(None, (config.model, *config.other_models, config.reranker)):
        each.append(seen_by(location := locate(name, weights=False)))
        if _drops_seen(config, subject) and not location.is_run:
            log.info(f"{name} is not a run folder, so its training examples are not known.")
    parts = {key: [getattr(one, key) for one in each] for key in vars(each[0])}
    return Seen(**{key: functools.reduce(np.union1d, hashes) for key, hashes in parts.items()})


def _with_seen_apart(
    config: EvaluateConfig,
    subject: Subject,
    seen: Seen,
    dataset: Dataset,
    score: Callable[[Dataset], dict[str, Any]],
) -> dict[str, Any]:
    """Returns the report of the main examples, with a part for each kind of seen ones."""
    main, seen_parts = _by_exposure(dataset, subject, seen, _drops_seen(config, subject))
    report: dict[str, Any] = score(main) if main.items else {"data": main.name, "n": 0}
    for key, (part, left_out) in seen_parts.items():
        with quiet("bertjax.metrics"):  # A few examples often have no MCC.
            scores = metrics_of(score(part)) if left_out else {}
        report[key] = {"n": len(part.items), "left_out": left_out, **scores}
        if groups := seen_groups(part, seen.ever_trained if key == "trained" else seen.chose):
            report[key]["groups"] = len(groups)
            log.info(
                f"{dataset.name} shares {plural(len(groups), 'group')} with the "
                f"{'training' if key == 'trained' else 'dev'} set: {some_of(groups, 5)}."
            )
    return report


def _by_exposure(
    dataset: Dataset, subject: Subject, seen: Seen, drops: bool
) -> tuple[Dataset, dict[str, tuple[Dataset, bool]]]:
    """Returns the examples of the main scores. Then, under their keys in a report, those that were
    trained on and those that chose the checkpoint, each with whether the main scores lack them."""
    untrained, trained = split_seen(dataset, subject.schema, seen.ever_trained)
    fresh, chose = split_seen(untrained, subject.schema, seen.chose)
    main = dataset if not drops else fresh if fresh.items else chose
    if not main.items:
        log.warning(
            f"The model was trained on every example of {dataset.name}, so their scores do not "
            "show how it does on new text. They are given apart, unless you give --overlap keep."
        )
    parts = {"trained": (trained, drops), "chose": (chose, drops and main is not chose)}
    return main, {key: part for key, part in parts.items() if part[0].items}
