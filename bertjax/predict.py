"""Prediction: one result for each row of a file, in order and in flat memory."""

import collections
import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertjax.config import PredictConfig, Predicting, Reading
from bertjax.config.fields import checked, fields_of
from bertjax.config.reading import InputReading
from bertjax.errors import UserError
from bertjax.inference.model import load
from bertjax.inference.predicting import Predictor, count, report_long_texts
from bertjax.io import files, table_writers, text
from bertjax.io.catalogues import find_address
from bertjax.io.models import model_files
from bertjax.io.text import source_of
from bertjax.labelled.user_files import Inputs, Row, open_inputs
from bertjax.tasks.labelled import LabelledTask, Prediction, TaskClass
from bertjax.terminal import counted, show_log

log = logging.getLogger("bertjax.predict")

# MERGED: Predictions written beside their inputs, a row at a time.

Fields = Mapping[str, type | tuple[str, ...]]
"""Each result's type or, for a dict with a number for each label, the labels."""
Result = Mapping[str, Any] | None

_ARROW = {int: "int64", float: "float64", bool: "bool"}


@dataclass(frozen=True)
class Outputs:
    write: Callable[[Row, Result], None]


def merged(row: Row, result: Result, columns: Iterable[str] = ()) -> dict[str, Any]:
    """The row's values, the result's and `error`, fit for JSON.

    Give the input's `columns` so that a result has one name in all rows, whatever keys they have.
    """
    added = {**(result or {}), "error": row.problem}
    names = _free_names(added, (*columns, *row.values))
    return table_writers.plain({**row.values, **dict(zip(names, added.values(), strict=True))})


@contextlib.contextmanager
def open_outputs(path: str, inputs: Inputs, fields: Fields, overwrite: bool) -> Iterator[Outputs]:
    """The file appears only if the block ends without an error."""
    target, form, zipped = _target(path, inputs, overwrite)
    # A spreadsheet that saved the input with a byte-order mark needs one to read UTF-8.
    head = b"" if find_address(inputs.path) else text.read_head(source_of(inputs.path), 4)
    marked = bool(text.marked_encoding(head))
    # A slot is a result's name and, if it is one of a dict's, its label.
    slots = [
        (name, label)
        for name, kind in fields.items()
        for label in (kind if isinstance(kind, tuple) and form != "jsonl" else [None])
    ]
    wanted = [name if label is None else f"{_singular(name)}_{label}" for name, label in slots]
    names = _free_names([*wanted, "error"], inputs.columns)
    types = {name: inputs.types.get(name) for name in inputs.columns} | dict.fromkeys(names)
    for column, (name, label) in zip(names, slots, strict=False):
        types[column] = _ARROW.get(fields[name] if label is None else float)  # type: ignore[arg-type]

    def values(row: Row, result: Result) -> dict[str, Any]:
        added = [(result or {}).get(name) for name, _ in slots]
        added = [
            value if label is None or value is None else value.get(label)
            for value, (_, label) in zip(added, slots, strict=True)
        ]
        return {**row.values, **dict(zip(names, (*added, row.problem), strict=True))}

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(files.output_file(target, overwrite))
        write = stack.enter_context(table_writers.open_writer(file, form, zipped, types, marked))
        yield Outputs(lambda row, result: write(values(row, result)))


def _target(path: str, inputs: Inputs, overwrite: bool) -> tuple[Path, str, bool]:
    target = files.local_path(path)
    match = re.search(r"\.(?:(csv|tsv|jsonl)(\.gz)?|parquet)$", target.name.lower())
    if not match:
        raise UserError(
            f"Cannot tell what format to write {path} in. End its name with .csv, .tsv or .jsonl "
            "(each perhaps with .gz), or with .parquet."
        )
    files.check_output_file(target, overwrite, [inputs.path])
    return target, match[1] or "parquet", bool(match[2])


def _singular(name: str) -> str:
    return re.sub("ies$", "y", name).removesuffix("s")


def _free_names(names: Iterable[str], columns: Iterable[str]) -> list[str]:
    """Case is ignored, as spreadsheets and databases ignore it."""
    taken = {column.casefold() for column in columns}
    free: list[str] = []
    for name in names:
        prefix = "prediction_" if name == "error" else "predicted_"
        while name.casefold() in taken or name in free:
            name = prefix + name
        free.append(name)
    return free


__all__ = ["run"]


ROWS_TOGETHER = 8192


def run(config: PredictConfig, task: TaskClass | None = None) -> Iterable[dict[str, Any]]:
    """Each row's columns and result, made as they are asked for. With config.out, they are
    written there at once, and the one result is a summary."""
    results = (whole for whole, _ in predictions(config, task))
    return results if config.out is None else list(results)


def predictions(
    config: PredictConfig, task: TaskClass | None = None
) -> Iterator[tuple[dict[str, Any], Prediction]]:
    """What `run` yields, each beside the bare prediction, or {"error": ...} for a bad row."""
    show_log()
    config = checked(config)
    parts = {
        k: v
        for k in ("text", "pair", "question", "choices")
        if (v := getattr(config, k)) not in (None, ())
    }
    if (config.input is None) == (not parts):
        raise UserError("Give either --text TEXT or --input FILE.")
    if config.input is None and config.out is not None:
        raise UserError("--out is for the rows of an --input file. For one text, use --json.")
    model = load(config.model, **config.placement, task=task)
    if config.out is not None:
        files.check_inputs_survive([files.local_path(config.out)], model_files(config.model))
    settings = fields_of(Predicting, config)
    if config.input is None:
        if os.path.isfile(config.text or ""):
            log.warning(f"{config.text} is taken as the text itself. For that file, give --input.")
        one = model.predict(parts, **settings)
        yield one, one
        return
    labelled, predictor = model._predicting(Predicting(**settings))
    spec = labelled.setting.spec
    reading = Reading(**fields_of(InputReading, config))
    inputs = open_inputs(config.input, spec.kind, reading, spec.texts, spec.read_as, spec.labels)
    counts: collections.Counter[str] = collections.Counter()
    results = _results(predictor, labelled, inputs, counts)
    if config.out is None:
        for row, result in results:
            yield merged(row, result, inputs.columns), result or {"error": row.problem}
    else:
        with open_outputs(config.out, inputs, labelled.fields, config.overwrite) as outputs:
            for row, result in counted(results, "rows"):
                outputs.write(row, result)
    report_long_texts(counts, "inputs", spec.length)
    rows = counts["n"] + counts["bad"]
    if counts["bad"]:
        log.warning(f"{counts['bad']:,} of the {rows:,} rows have an error in place of a result.")
    if config.out is not None:
        yield {"out": config.out, "rows": rows, "errors": counts["bad"], "cut": counts["cut"]}, {}


def _results(
    predictor: Predictor, task: LabelledTask, inputs: Inputs, counts: collections.Counter[str]
) -> Iterator[tuple[Row, Prediction | None]]:
    rows = iter(inputs)
    while group := list(itertools.islice(rows, ROWS_TOGETHER)):
        reads = predictor.read(task, (row.item for row in group if row.item is not None))
        for row in group:
            if row.item is None:
                counts["bad"] += 1
                yield row, None
            else:
                read = next(reads)
                count(counts, read.encoded)
                yield row, task.predict(*read)
