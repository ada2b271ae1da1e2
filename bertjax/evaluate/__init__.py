"""Evaluation: a model's scores on a benchmark, a zero-shot task or the user's own labelled file."""

import dataclasses
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bertjax.config import EvaluateConfig, TaskSpec
from bertjax.config.fields import checked, flatten
from bertjax.errors import UserError
from bertjax.evaluate import zero_shot
from bertjax.evaluate.zero_shot import find_protocol
from bertjax.inference.model import Model, load
from bertjax.inference.predicting import (
    Predictor,
    evaluate,
    report_long_texts,
    scored_as,
    with_settings,
)
from bertjax.io import files
from bertjax.labelled import subjects
from bertjax.labelled.benchmark import Benchmark
from bertjax.labelled.items import Dataset, match_labels, model_name
from bertjax.labelled.splitting import fingerprint, sample
from bertjax.labelled.subjects import Subject
from bertjax.sharding import hosts
from bertjax.sharding.hosts import join
from bertjax.tasks.kinds import make_task
from bertjax.tasks.labelled import LabelledTask, Prediction, Setting, TaskClass
from bertjax.terminal import counted, show_log

log = logging.getLogger("bertjax.evaluate")

# MERGED: Predictions in the form that GLUE's server, or SQuAD's script, takes.


def write_submission(
    benchmark: Benchmark, dataset: Dataset, predicted: Sequence[str | float], folder: Path
) -> Path:
    """`predicted` holds a label's name, a score or an answer for each item."""
    path = folder / submission_name(benchmark, dataset)
    pairs = list(zip((item.id for item in dataset.items), predicted, strict=True))
    if benchmark.kind == "span":
        text = json.dumps(dict(pairs), indent=2) + "\n"
    else:
        rows = (f"{key}\t{_cell(benchmark, value)}\n" for key, value in pairs)
        text = "index\tprediction\n" + "".join(rows)
    if path.exists():
        raise UserError(f"{path} exists. Remove it, or give another --submission folder.")
    with files.writing(path), files.output_file(path, overwrite=False) as file:
        file.write(text.encode())
    return path


def submission_name(benchmark: Benchmark, dataset: Dataset) -> str:
    """Raises if there can be no submission, which is worth knowing before predicting."""
    if benchmark.kind == "span":
        stem = dataset.name.rpartition("/")[2].partition(".json")[0]
        return f"predictions-{stem}.json" if benchmark.multilingual else "predictions.json"
    if not benchmark.submissions:
        raise UserError(
            f"{benchmark.name} has no submission format: only GLUE's tasks, SQuAD and XQuAD do. "
            "Write its predictions with bertjax predict --out FILE."
        )
    for key, name in benchmark.submissions.items():
        if key in dataset.name.lower():
            return name
    raise UserError(
        f"Cannot tell which part of {benchmark.name} {dataset.name} is. "
        f"Put one of these in its name: {', '.join(benchmark.submissions)}."
    )


def _cell(benchmark: Benchmark, value: str | float) -> str:
    if benchmark.kind == "regress":
        return f"{min(5.0, max(0.0, float(value))):.3f}"
    label = benchmark.spellings.get(str(value), str(value))
    if label not in benchmark.labels:
        raise UserError(f"The model's label {label!r} is not one of {benchmark.name}'s.")
    # The server wants a label as the training file spells it.
    return next((key for key, name in benchmark.spellings.items() if name == label), label)


__all__ = ["run"]


def run(config: EvaluateConfig, task: TaskClass | None = None) -> list[dict[str, Any]]:
    """A report for each part of the split: MNLI has two, and XNLI one for each language."""
    show_log()
    config = checked(config)
    if protocol := find_protocol(config.task):
        join(config.hosts)
        return [zero_shot.run(protocol, config)]
    try:
        subject = subjects.find_subject(config.task) if config.task else None
    except UserError as error:
        raise zero_shot.with_protocols(error, config.task or "") from None
    zero_shot.refuse_settings(config)
    if not config.data:
        raise UserError("There is nothing to score. Give --data PATH.")
    join(config.hosts)
    model = load(config.model, **config.placement, task=task)
    spec = _spec_for(model, subject, config)
    subject = subject or subjects.find_subject(spec.benchmark or spec.kind)
    sets = _open(config, subject, spec)
    hosts.check_alike(flatten(config) | {"the data's hash": list(map(fingerprint, sets))})
    for dataset in sets:
        _check(config, subject, spec, dataset)
    return list(_reports(config, model, task, subject, spec, sets))


def _spec_for(model: Model, subject: Subject | None, config: EvaluateConfig) -> TaskSpec:
    spec = model._spec
    if subject and subject.kind == "lm" and not (spec and spec.kind == "lm"):
        if model.config.direction != "left":
            raise UserError(f"Perplexity needs a left-to-right model, and {config.model} is none.")
        spec = TaskSpec(kind="lm", length=model.config.max_positions)
    spec = spec or model._task_spec()
    if subject and subject.kind != spec.kind:
        raise UserError(
            f"{config.model} was fine-tuned for a {spec.kind} task, and {subject.name} is a "
            f"{subject.kind} task. Give another model, or fine-tune this one."
        )
    if config.answer_rule and spec.kind != "span":
        raise UserError(f"--answer-rule is for answering questions, and this task is {spec.kind}.")
    return with_settings(spec, config, model.config)


def _open(config: EvaluateConfig, subject: Subject, spec: TaskSpec) -> list[Dataset]:
    path, split = config.data, config.split or "dev"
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


def _check(config: EvaluateConfig, subject: Subject, spec: TaskSpec, dataset: Dataset) -> None:
    if config.submission is None:
        subjects.require_labels(dataset, "Use predict, or for a test server give --submission DIR.")
    elif subject.benchmark is None:
        raise UserError("--submission is for GLUE and SQuAD. For your own file, use predict --out.")
    elif config.limit:
        raise UserError("A submission needs every example. Leave out --limit.")
    elif (
        path := files.local_path(config.submission) / submission_name(subject.benchmark, dataset)
    ).exists():
        raise UserError(f"{path} exists. Remove it, or give another --submission folder.")
    elif dataset.kind != "span" and subjects.is_labelled(dataset):
        log.warning(f"{dataset.name} has labels, so it is not the server's set. Give --split test.")
    count = len(dataset.items[0].texts)
    if spec.kind in ("classify", "multilabel", "regress") and spec.texts not in (0, count):
        raise UserError(
            f"An example of {dataset.name} has {count} texts, and the model was trained on "
            f"{spec.texts}. Name the columns with --text-column."
        )


def _reports(
    config: EvaluateConfig,
    model: Model,
    own: TaskClass | None,
    subject: Subject,
    spec: TaskSpec,
    sets: list[Dataset],
) -> Iterator[dict[str, Any]]:
    unanswerable = any(item.label == () for dataset in sets for item in dataset.items)
    if spec.kind == "span" and spec.threshold is None and unanswerable:
        log.warning(
            "The model carries no threshold for giving no answer, so 0 is used (--threshold)."
        )
        spec = dataclasses.replace(spec, threshold=0.0)
    if (
        spec.threshold is not None
        and config.threshold is None
        and all(item.label for item in sets[0].items)
    ):
        log.warning(
            "Every question here has an answer, but the model may give none. To make it always "
            "answer, give --threshold 1e9."
        )
    setting = scored_as(Setting(spec, model.config, model.tokenizer), subject.benchmark, sets[0])
    setting = dataclasses.replace(setting, answer_rule=config.answer_rule or setting.answer_rule)
    task = make_task(setting, own)
    predictor = Predictor(model._network, task, config.batch_size, config.pack)
    for whole in sets:
        dataset = sample(whole, config.limit or len(whole.items))
        if subjects.is_labelled(dataset):
            matched = match_labels(dataset, spec.labels)
            reads = counted(predictor.read(task, matched.items), f"of {len(matched.items):,}")
            report, predictions = evaluate(task, matched, reads)
            report_long_texts(report, f"examples of {dataset.name}", spec.length)
        else:
            predictions = list(counted(predictor.predict(task, dataset.items), "examples"))
            report = {"data": dataset.name, "n": len(predictions)}
        if config.submission is not None and subject.benchmark and hosts.is_leader():
            folder, answers = (
                files.local_path(config.submission),
                _answers(task, dataset, predictions),
            )
            report["submission"] = str(
                write_submission(subject.benchmark, dataset, answers, folder)
            )
        yield {"task": subject.name, **report}


def _answers(task: LabelledTask, dataset: Dataset, predictions: list[Prediction]) -> list[Any]:
    """In the benchmark's names for the labels, which need not be the model's."""
    if dataset.kind != "classify":
        return [each["answer" if dataset.kind == "span" else "label"] for each in predictions]
    ours = {model_name(label, dataset, task.setting.spec.labels): label for label in dataset.labels}
    if unknown := {each["label"] for each in predictions} - ours.keys():
        raise UserError(f"The model predicts {min(unknown)}, and {dataset.name} has no such label.")
    return [ours[each["label"]] for each in predictions]
