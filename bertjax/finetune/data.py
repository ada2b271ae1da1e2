"""A run's training and dev sets."""

import collections
import functools
import logging
from dataclasses import dataclass
from typing import Any

from jax.sharding import Mesh

from bertjax.batching.batches import Batches
from bertjax.batching.examples import MarkedExamples
from bertjax.batching.order import Order
from bertjax.config import FinetuneConfig, TrainingConfig
from bertjax.errors import UserError
from bertjax.inference.forward import PACKED_ROW
from bertjax.inference.predicting import count, encoded, report_long_texts
from bertjax.io.catalogues import find_address
from bertjax.labelled.items import Dataset
from bertjax.labelled.splitting import fingerprint, hold_out, sample, shared_texts
from bertjax.labelled.subjects import (
    Subject,
    find_subject,
    is_one_set,
    no_such_split,
    open_split,
    require_labels,
)
from bertjax.sharding.mesh import local_row_shards
from bertjax.tasks.labelled import LabelledTask
from bertjax.training.programs import layout_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    subject: Subject
    train: Dataset
    dev: list[Dataset]
    """The first picks the checkpoint. Any others are scored at the end."""

    @functools.cached_property
    def record(self) -> dict[str, dict[str, Any]]:
        return {
            split: {"name": each.name, "n": len(each.items), "fingerprint": fingerprint(each)}
            for split, each in (("train", self.train), ("dev", self.dev[0]))
        }


def read_splits(config: FinetuneConfig) -> Splits:
    subject = find_subject(config.task)
    if not (source := config.train or config.data):
        raise UserError("There is nothing to train on. Give --train FILE or --data FOLDER.")
    if config.train and config.data and (config.dev or is_one_set(subject, config.data)):
        raise UserError(
            "Beside --train, --data can only be a folder or a data set that holds the dev set. "
            "Check the path, or leave it out and give --dev FILE."
        )
    multilingual = subject.benchmark and subject.benchmark.multilingual

    def language(path: str) -> str | None:
        several = multilingual and not find_address(path) and not is_one_set(subject, path)
        return config.language or ("en" if several else None)

    if not (found := open_split(subject, source, "train", config, language(source))):
        raise no_such_split(subject, source, "train")
    train, dev = found[0], []
    require_labels(train, "Training needs one for every example.")
    if path := config.dev or (config.data and not is_one_set(subject, config.data) and config.data):
        dev = open_split(subject, path, "dev", config, language(path), train.read_as)
        if config.dev and not dev:
            raise no_such_split(subject, path, "dev")
    for each in dev:
        require_labels(each, "Give a --dev file with labels, or none.")
        _check_alike(train, each, subject)
    if dev and config.holdout != FinetuneConfig.holdout:
        log.warning(f"Nothing is held out, since {dev[0].name} is the dev set.")
    if not dev:
        train, held = hold_out(train, config.holdout)
        log.info(f"With no dev set, {len(held.items):,} examples are held out (--holdout).")
        dev = [held]
    train = sample(train, config.limit or len(train.items))
    dev = [sample(each, config.evaluation.examples or len(each.items)) for each in dev]
    log.info(
        f"Training on {len(train.items):,} examples from {train.name}, and choosing a checkpoint "
        f"on {len(dev[0].items):,} from {dev[0].name}."
    )
    return Splits(subject, train, dev)


def _check_alike(train: Dataset, dev: Dataset, subject: Subject) -> None:
    counts = [len(each.items[0].texts) for each in (train, dev)]
    if counts[0] != counts[1]:
        raise UserError(
            f"An example has {counts[0]} texts in {train.name}, and {counts[1]} in {dev.name}. "
            "Name the columns with --text-column."
        )
    if not subject.benchmark and (shared := shared_texts(train, dev)):
        log.warning(
            f"{shared:,} of the {len(dev.items):,} examples in {dev.name} are also in "
            f"{train.name}, so its scores will flatter the model."
        )


# MERGED: From a training set to the batches of a run.


def training_examples(task: LabelledTask, train: Dataset) -> MarkedExamples:
    counts: collections.Counter[str] = collections.Counter()
    setting, examples = task.setting, []
    for item, one in encoded(task, train.items):
        count(counts, one)
        examples += task.examples(item, one)
    if not examples:
        raise UserError(f"{train.name} has no text to learn from.")
    report_long_texts(counts, "training examples", setting.spec.length)
    neighbour = -1 if setting.model.direction == "right" else 1
    return MarkedExamples(examples, neighbour if setting.spec.lm_weight else 0)


def training_order(examples: int, seed: int) -> Order:
    return Order([examples], [1.0], seed)


def training_batches(
    config: TrainingConfig, examples: MarkedExamples, length: int, mesh: Mesh
) -> Batches:
    multiple = PACKED_ROW if config.compute.pack else 8
    row = min(length, -(-int(examples.lengths.max()) // multiple) * multiple)
    layout = layout_for(config, mesh, row, config.steps, config.compute.pack)
    order = training_order(len(examples), config.seed)
    return Batches([examples], order, config.batch_size, layout, local_row_shards(mesh))
