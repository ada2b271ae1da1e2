"""A fine-tuning run's training, dev and test sets, and the order of its examples."""

import functools
import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bertjax.batching.order import Order
from bertjax.config import FinetuneConfig
from bertjax.errors import UserError, plural, some_of
from bertjax.io.catalogues import find_address
from bertjax.io.in_memory import find_split, one_split
from bertjax.labelled.benchmark import Split
from bertjax.labelled.in_memory import Examples
from bertjax.labelled.items import MATCH, Dataset, match_labels, text_key
from bertjax.labelled.schemas import Schema
from bertjax.labelled.seen import Hashes, Seen, hashes_of, seen_groups, split_seen
from bertjax.labelled.splitting import fingerprint, hold_out, sample
from bertjax.labelled.subjects import (
    Subject,
    find_subject,
    is_one_set,
    no_such_split,
    open_split,
    require_labels,
)
from bertjax.labelled.user_files import read_rows
from bertjax.tasks.kinds import SCHEMAS, kind_named
from bertjax.terminal import quiet

log = logging.getLogger(__name__)

_LEAST_DEV = 20
"""With fewer examples, one of them moves a score by over 0.05."""


class Sets(NamedTuple):
    """The data sets that a command gave, as they were read."""

    subject: Subject
    train: Dataset
    dev: list[Dataset]
    test: list[Dataset]


@dataclass(frozen=True)
class Splits:
    """What --task names, and the data sets of a run."""

    subject: Subject
    train: Dataset
    dev: list[Dataset]
    """The first picks the checkpoint. Any others are scored at the end."""
    held_out: Dataset | None = None
    """If the dev set was cut from the training file: all the examples that were."""
    seen: Seen = field(default_factory=Seen)
    trained: dict[str, Any] | None = None
    """If dev examples are also trained on: their number `n`, and whether they are `left_out`."""
    test: list[Dataset] = field(default_factory=list)
    """These are scored once the run is over, and decide nothing."""

    @property
    def is_held_out(self) -> bool:
        return self.held_out is not None

    @functools.cached_property
    def record(self) -> dict[str, dict[str, Any]]:
        """What a run stores of its data, to know them again when it resumes."""
        return {
            split: {"name": each.name, "n": len(each.items), "fingerprint": fingerprint(each)}
            for split, each in (("train", self.train), ("dev", self.dev[0]))
        }

    @functools.cached_property
    def too_few(self) -> str | None:
        """What the dev set has, if that is too little for its scores to mean anything."""
        items = self.dev[0].items
        # A language model is scored by the token, and one document may have many.
        if self.subject.benchmark or not kind_named(self.subject.kind).has_head:
            return None
        if items[0].label is not MATCH:
            return plural(len(items), "example") if len(items) < _LEAST_DEV else None
        queries = {text_key(item.texts[0]) for item in items}
        passages = {text_key(text) for item in items for text in (item.texts[1], *item.choices)}
        if len(queries) >= _LEAST_DEV and len(passages) > 1:
            return None
        return f"{plural(len(queries), 'query', 'queries')} and {plural(len(passages), 'passage')}"


def read_splits(
    config: FinetuneConfig,
    train_rows: Examples | None = None,
    dev_rows: Examples | None = None,
    earlier: Hashes | None = None,
) -> Splits:
    """Reads the data sets and divides them, as a single run does."""
    return divide(config, read_sets(config, train_rows, dev_rows), earlier)


def read_sets(
    config: FinetuneConfig,
    train_rows: Examples | None = None,
    dev_rows: Examples | None = None,
    test_rows: Examples | None = None,
) -> Sets:
    """Reads the training set and any dev and test sets. Tables may stand in for files."""
    subject = find_subject(config.task, SCHEMAS)
    if dev_rows is None and not (config.dev or config.data):
        dev_rows = find_split(train_rows, "validation")
    train_rows = one_split(train_rows, "train", "the train table")
    test_rows = one_split(test_rows, None, "the test table")
    tables = {"train": train_rows, "dev": dev_rows, "test": test_rows}
    _check_sources(config, subject, {split for split, rows in tables.items() if rows is not None})
    multilingual = subject.benchmark and subject.benchmark.multilingual

    def language(path: str) -> str | None:
        several = multilingual and not find_address(path) and not is_one_set(subject, path)
        return config.language or ("en" if several else None)

    source = config.train or config.data or ""
    if train_rows is not None:
        train = read_rows(train_rows, "the train table", subject.schema, config)
    elif found := open_split(subject, source, "train", config, language(source)):
        train = found[0]
    else:
        raise no_such_split(subject, source, "train")
    require_labels(train, "Training needs one for every example.")

    def read(split: Split, given: str | None, folder: str | None = None) -> list[Dataset]:
        sets = []
        if (rows := tables[split]) is not None:
            sets = [read_rows(rows, f"the {split} table", subject.schema, config, train.read_as)]
        elif path := given or folder:
            sets = open_split(subject, path, split, config, language(path), train.read_as)
            if given and not sets:
                raise no_such_split(subject, path, split)
        for each in sets:
            require_labels(each, f"Give a --{split} file with labels, or none.")
            _check_alike(train, each)
            if config.group_column and not any(item.group for item in each.items):
                log.warning(
                    f"{each.name} has nothing in {config.group_column} (--group-column), so any "
                    "group that it shares with the training set goes unnoticed."
                )
        return sets

    folder = config.data if config.data and not is_one_set(subject, config.data) else None
    return Sets(subject, train, read("dev", config.dev, folder), read("test", config.test))


def divide(config: FinetuneConfig, sets: Sets, earlier: Hashes | None = None) -> Splits:
    """Holds a dev set out if there is none, takes any samples, and sets overlaps apart.

    `earlier` has the examples that the starting model was already fine-tuned on.
    """
    subject, train, dev, test = sets
    schema, held = subject.schema, None
    if not dev:
        train, held = hold_out(train, config.holdout, schema, config.holdout_by == "balance")
        count = plural(len(held.items), "example is", "examples are")
        log.info(f"With no dev set, {count} held out (--holdout).")
        dev = [held]
    train = sample(train, config.limit or len(train.items))
    seen = Seen(hashes_of(train, schema), Seen().earlier if earlier is None else earlier)
    trained, drops = None, config.overlap == "drop" or not subject.benchmark
    if drops:
        parts = [_without_trained(config, schema, each, seen) for each in dev]
        dev, trained = [each for each, _ in parts], parts[0][1]
    dev = [sample(each, config.evaluation.examples or len(each.items)) for each in dev]
    log.info(
        f"Training on {plural(len(train.items), 'example')} from {train.name}, and choosing a "
        f"checkpoint on {len(dev[0].items):,} from {dev[0].name}."
    )
    seen = Seen(seen.trained, seen.earlier, hashes_of(dev[0], schema))
    for each in test:
        with quiet("bertjax.labelled.items"):  # Scoring will warn of a few unknown labels.
            match_labels(each, train.labels)
        if drops:
            _check_unseen(config, schema, each, seen)
    return Splits(subject, train, dev, held, seen, trained, test)


def _without_trained(
    config: FinetuneConfig, schema: Schema, dev: Dataset, seen: Seen
) -> tuple[Dataset, dict[str, Any] | None]:
    """Returns the dev examples to score, and the value of `Splits.trained`."""
    unseen, trained = split_seen(dev, schema, seen.ever_trained)
    if not (number := len(trained.items)):
        return dev, None
    found = _overlap(config, schema, dev, trained, seen)
    if config.overlap == "keep":
        log.warning(f"{found}. They count in its scores (--overlap keep), and flatter the model.")
        return dev, {"n": number, "left_out": False}
    if not unseen.items:
        raise UserError(
            f"{found}, so none is left to score. Give --dev a file of other examples, or leave it "
            "out to hold some out. To score on these all the same, give --overlap keep."
        )
    partly = ", wholly or in part. That text is" if schema.read_labels is None else ". They are"
    log.info(f"{found}{partly} left out of its scores (--overlap).")
    return unseen, {"n": number, "left_out": True}


def _check_unseen(config: FinetuneConfig, schema: Schema, test: Dataset, seen: Seen) -> None:
    """Says before training which test examples the model will have seen. Raises if it is all."""
    untrained, trained = split_seen(test, schema, seen.ever_trained)
    if trained.items:
        found = _overlap(config, schema, test, trained, seen)
        if not untrained.items and config.overlap != "keep":
            raise UserError(
                f"{found}, so none is left to test on. Give other examples or, to score on these "
                "all the same, --overlap keep."
            )
        log.warning(f"{found}.")
    if chose := split_seen(untrained, schema, seen.chose)[1].items:
        log.warning(
            f"{len(chose):,} of the {len(test.items):,} examples in {test.name} are also in the "
            f"dev set, which chooses the checkpoint{_shared_groups(untrained, seen.chose)}."
        )


def _overlap(
    config: FinetuneConfig, schema: Schema, whole: Dataset, trained: Dataset, seen: Seen
) -> str:
    """Describes the part of a data set that is also trained on."""
    where = "in the training set"
    if len(seen.earlier) and split_seen(trained, schema, seen.earlier)[1].items:
        where += f", or in one that {config.model} was fine-tuned on"
    where += _shared_groups(trained, seen.ever_trained)
    number, total = len(trained.items), len(whole.items)
    return f"{number:,} of the {total:,} examples in {whole.name} are also {where}"


def _shared_groups(dataset: Dataset, known: Hashes) -> str:
    if not (groups := seen_groups(dataset, known)):
        return ""
    shared = plural(len(groups), "shared group")
    return f", or belong to a group that is ({shared}: {some_of(groups, 5)})"


def _check_sources(config: FinetuneConfig, subject: Subject, tables: set[str]) -> None:
    """`tables` has the splits that were given as tables."""
    if any(getattr(config, split) for split in tables):
        raise UserError("A set is given both as a table and as a file in the config. Give one.")
    if tables and subject.benchmark:
        raise UserError(
            f"{subject.name} is read from its own files. For a table, give --task {subject.kind}."
        )
    has_train, has_dev = "train" in tables or config.train, "dev" in tables or config.dev
    if not (has_train or config.data):
        raise UserError("There is nothing to train on. Give --train FILE or --data FOLDER.")
    if has_train and config.data and (has_dev or is_one_set(subject, config.data)):
        raise UserError(
            "Beside --train, --data can only be a folder or a data set that holds the dev set. "
            "Check the path, or leave it out and give --dev FILE."
        )


def _check_alike(train: Dataset, dev: Dataset) -> None:
    counts = [len(each.items[0].texts) for each in (train, dev)]
    if counts[0] != counts[1]:
        raise UserError(
            f"An example has {plural(counts[0], 'text')} in {train.name}, and {counts[1]} in "
            f"{dev.name}. Name the columns with --text-column."
        )


def training_order(examples: int, seed: int) -> Order:
    """The shuffled order in which a run visits its examples."""
    return Order([examples], [1.0], seed)
