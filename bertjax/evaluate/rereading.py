"""Recognises a run's own rows in a file that is read otherwise than its training file was."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable

import numpy as np

from bertjax.config import EvaluateConfig, Reading
from bertjax.errors import UserError
from bertjax.io.column_names import key
from bertjax.io.templates import parse_template
from bertjax.labelled.items import Dataset
from bertjax.labelled.schemas import Schema
from bertjax.labelled.seen import Hashes, Seen, hashes_of, split_seen
from bertjax.terminal import quiet

log = logging.getLogger(__name__)

Read = Callable[[EvaluateConfig], list[Dataset]]
"""Reads the data that is scored, with a config's settings."""


def with_reworded(
    seen: Seen,
    sets: list[Dataset],
    schema: Schema,
    like: Reading,
    config: EvaluateConfig,
    read: Read,
) -> Seen:
    """Adds the examples that another template or other columns make of the rows that were seen.
    `like` is how the training file was read. Warns of what cannot be checked."""
    if not len(seen.ever_trained):
        return seen
    for dataset in sets:
        _warn_of_no_groups(dataset, like)
    if all(_reads_alike(each.read_as, like) for each in sets):
        return seen
    twins = []
    if config.template or config.text_column:
        with quiet("bertjax"), contextlib.suppress(UserError):
            twins = read(dataclasses.replace(config, template=None, text_column=()))
    if not (twins and all(_reads_alike(each.read_as, like, by_name=False) for each in twins)):
        if not all(_reads_alike(each.read_as, like, by_name=False) for each in sets):
            log.warning(
                f"{sets[0].name} is read with another template or other columns than in training, "
                "and cannot be read with those. So any rows that were trained on go unnoticed, and "
                "flatter the scores."
            )
        return seen

    def widened(known: Hashes) -> Hashes:
        found = [known]
        for dataset, twin in zip(sets, twins, strict=True):
            places = {item.place for item in split_seen(twin, schema, known)[1].items}
            # A group counts only if it is known itself.
            items = [dataclasses.replace(x, group="") for x in dataset.items if x.place in places]
            found.append(hashes_of(dataclasses.replace(dataset, items=items), schema))
        return np.unique(np.concatenate(found))

    return Seen(**{name: widened(known) for name, known in vars(seen).items()})


def _reads_alike(now: Reading, like: Reading, by_name: bool = True) -> bool:
    """Whether a row would make the same example. Without `by_name`, columns may be renamed."""
    templates = (parse_template(each.template) for each in (now, like))
    first, second = (each and (each.texts, each.places if by_name else ()) for each in templates)
    if first != second or not (now.text_column and like.text_column):
        return first == second
    pairs = itertools.zip_longest(now.text_column, like.text_column)
    return all(a and b and (key(a) == key(b) or not by_name) for a, b in pairs)


def _warn_of_no_groups(dataset: Dataset, like: Reading) -> None:
    if like.group_column and (count := sum(not item.group for item in dataset.items)):
        log.warning(
            f"Training had the groups in {like.group_column}, and {count:,} of the "
            f"{len(dataset.items):,} examples in {dataset.name} have none. So any group that they "
            "share with training goes unnoticed, and the intervals take them as unrelated. If "
            "another column has the groups, give --group-column."
        )
