"""Recognises the columns that predict, generate or rank added, so that none is taken as gold."""

import itertools
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bertjax.errors import UserError
from bertjax.io import cells
from bertjax.io.column_names import search_outputs
from bertjax.io.tables import Table

_PREFIXES = re.compile("^(predicted_|prediction_)*")
# The fields that together show a prediction, and any that come with them.
_SIGNS = (
    (("label", "probability"), ("probabilities", "choice")),
    (("label", "probabilities"), ("choice",)),
    (("labels", "probabilities"), ()),
    (("answer", "probability"), ("margin", "start", "end", "top_answers")),
    (("answer", "margin"), ("start", "end")),
    (("entities", "words", "tags", "error"), ()),
    (("scored entities",), ("words", "tags")),
    (("unrounded label", "error"), ()),
    (("completion", "finish"), ("sample",)),
)


def predicted_columns(table: Table) -> tuple[str, ...]:
    """Returns the columns that hold a model's predictions, in the table's order."""
    by_field: defaultdict[str, list[str]] = defaultdict(list)
    # predict prefixes a name that is taken, so the latest prediction has the longest name.
    for name in sorted(table.columns, key=len, reverse=True):
        by_field[_PREFIXES.sub("", name.casefold())].append(name)
    # In a flat table, the probabilities have a column for each label.
    spread = [names for field, names in by_field.items() if field.startswith("probability_")]
    longest: list[str] = max(spread, key=len, default=[])
    by_field["probabilities"] += longest

    def holding(field: str, pattern: str, test: Callable[[Iterable[Any]], bool]) -> list[str]:
        """The field's columns in which `test` holds of the filled cells' matches."""
        return [
            name
            for name in by_field[field]
            if test(re.search(pattern, str(cell)) for cell in _filled(table, name))
        ]

    by_field["error"] = holding("error", r", (line|row|question) .*, ", all)
    by_field["probability"] = holding("probability", r"^(0[.,]\d|1([.,]0*)?$|\d.*(e-\d|%))", any)
    by_field["finish"] = holding("finish", "^(end|stop|length)$", any)
    by_field["scored entities"] = holding("entities", "probability['\"]:", any)
    # A regressor's number comes alone, and only its many digits tell it from a person's.
    by_field["unrounded label"] = holding("label", r"^'?-?(?=[\d.,]{8})\d+[.,]\d+(e.*)?$", any)
    # Another program's predictions leave `label` to the true ones.
    if {"prediction", "predicted", "pred"} & by_field.keys() and len(by_field["label"]) == 1:
        by_field["probability"] = []
    found = {name for name in table.columns if name.casefold().startswith("predicted_")}
    found.update(search_outputs(table.columns))
    for needed, others in _SIGNS:
        if times := min(len(by_field[field]) for field in needed):
            found.update(name for field in (*needed, *others) for name in by_field[field][:times])
            found.update(by_field["error"], *spread)
    return tuple(name for name in table.columns if name in found)


def no_gold_labels(table: Table, predicted: tuple[str, ...]) -> UserError:
    """The error for a table of predictions in which no other column is known to hold the labels."""
    if searched := search_outputs(table.columns):
        return UserError(
            f"{table.path} holds a search's hits, and {searched[0]} is that search's own, so it "
            "does not say which are right. Add a column of grades called relevance, or name yours "
            f"with --label-column. To use the search's scores, give --label-column {searched[0]}."
        )
    answers = ("label", "labels", "entities", "answer")
    own = next((name for name in predicted if _PREFIXES.sub("", name) in answers), predicted[0])
    return UserError(
        f"{table.path} holds a model's predictions, and {own} is among them, so a score against it "
        "would flatter the model. Name the column of true labels with --label-column. If you have "
        f"corrected the predictions, or mean to use them as they are, give --label-column {own}."
    )


def refuse_generated(table: Table, texts: tuple[str, ...]) -> None:
    """Raises if the only completions of the prompts in `texts` are those that `generate` wrote."""
    if len(texts) == 1 and "completion" in predicted_columns(table):
        raise UserError(
            f"{table.path} holds a model's own completions, so a score against them would flatter "
            "the model. Name the prompt and the true completion with --text-column. If you have "
            "corrected them, or mean to use them as they are, give --text-column "
            f"{shlex.quote(texts[0])} completion."
        )


def _filled(table: Table, name: str) -> Iterator[Any]:
    values = (row.values.get(name) for row in itertools.islice(table.rows(), 1000))
    return itertools.filterfalse(cells.is_empty, values)
