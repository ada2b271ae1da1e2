"""Evaluation: a model's scores on a benchmark, a zero-shot task or the user's own labelled file."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from bertjax import files
from bertjax.config import EvaluateConfig, TaskSpec
from bertjax.config.fields import checked, flatten
from bertjax.datasets import opening
from bertjax.datasets.items import Dataset
from bertjax.datasets.labels import match_labels, model_name
from bertjax.datasets.named.submission import submission_name, write_submission
from bertjax.datasets.opening import Subject
from bertjax.datasets.splitting import fingerprint, sample
from bertjax.errors import UserError
from bertjax.inference.evaluating import evaluate, scored_as
from bertjax.inference.model import Model, load
from bertjax.inference.predicting import Predictor, report_long_texts, with_settings
from bertjax.sharding import cluster, hosts
from bertjax.tasks.kinds import make_task
from bertjax.tasks.labelled import LabelledTask, Prediction, Setting, TaskClass
from bertjax.terminal import counted, show_log
from bertjax.zero_shot import running as zero_shot
from bertjax.zero_shot.table import find_protocol

__all__ = ["run"]

log = logging.getLogger("bertjax.evaluate")


def run(config: EvaluateConfig, task: TaskClass | None = None) -> list[dict[str, Any]]:
    """A report for each part of the split: MNLI has two, and XNLI one for each language."""
    show_log()
    config = checked(config)
    if protocol := find_protocol(config.task):
        cluster.join(config.hosts)
        return [zero_shot.run(protocol, config)]
    try:
        subject = opening.find_subject(config.task) if config.task else None
    except UserError as error:
        raise zero_shot.with_protocols(error, config.task or "") from None
    zero_shot.refuse_settings(config)
    if not config.data:
        raise UserError("There is nothing to score. Give --data PATH.")
    cluster.join(config.hosts)
    model = load(config.model, **config.placement, task=task)
    spec = _spec_for(model, subject, config)
    subject = subject or opening.find_subject(spec.benchmark or spec.kind)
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
        if sets := opening.open_split(subject, path, split, config, config.language, spec.read_as):
            return sets
        raise opening.no_such_split(subject, path, split)
    except UserError as error:
        if config.task or not subject.benchmark:
            raise
        raise UserError(
            f"{error}\nIt was read as {subject.name}, which the model was trained on. For a file "
            f"of your own, give --task {subject.kind}."
        ) from None


def _check(config: EvaluateConfig, subject: Subject, spec: TaskSpec, dataset: Dataset) -> None:
    if config.submission is None:
        opening.require_labels(dataset, "Use predict, or for a test server give --submission DIR.")
    elif subject.benchmark is None:
        raise UserError("--submission is for GLUE and SQuAD. For your own file, use predict --out.")
    elif config.limit:
        raise UserError("A submission needs every example. Leave out --limit.")
    elif (
        path := files.local_path(config.submission) / submission_name(subject.benchmark, dataset)
    ).exists():
        raise UserError(f"{path} exists. Remove it, or give another --submission folder.")
    elif dataset.kind != "span" and opening.is_labelled(dataset):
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
        if opening.is_labelled(dataset):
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


if __name__ == "__main__":
    import sys

    from bertjax.cli.main import main

    sys.exit(main(["evaluate", *sys.argv[1:]]))
