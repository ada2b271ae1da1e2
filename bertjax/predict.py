"""The predict command: one result for each row of a file, in order and in constant memory."""

import collections
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

from bertjax.config import PredictConfig, Predicting, Reading
from bertjax.config.fields import checked, fields_of
from bertjax.config.reading import InputReading
from bertjax.errors import UserError
from bertjax.inference.model import load
from bertjax.inference.predicting import (
    Predictor,
    as_line,
    count_input,
    report_inputs,
)
from bertjax.io.models import check_model_survives
from bertjax.labelled.inputs import InputRow, Inputs, open_inputs
from bertjax.labelled.outputs import (
    Result,
    file_version,
    merged,
    open_outputs,
    report_bad_rows,
    row_groups,
    unchanging,
)
from bertjax.tasks.kinds import kind_named
from bertjax.tasks.labelled import LabelledTask, TaskClass
from bertjax.terminal import counted, show_log

__all__ = ["run"]

log = logging.getLogger("bertjax.predict")


def run(config: PredictConfig, task: TaskClass | None = None) -> Iterable[dict[str, Any]]:
    """Yields each row's columns with its prediction, lazily.

    With config.out, the rows are written to that file at once, and the one result is a summary.
    """
    results = (result for result, _ in predictions(config, task))
    return results if config.out is None else list(results)


def predictions(
    config: PredictConfig, task: TaskClass | None = None
) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each result of `run` with the line that the command prints for it."""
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
    if config.label_column:
        log.warning("predict reads no labels from --label-column. To score them, use evaluate.")
    model = load(config.model, **config.placement, task=task)
    if config.out is not None:
        check_model_survives(config.out, config.model)
    settings = fields_of(Predicting, config)
    if config.input is None:
        if os.path.isfile(config.text or ""):
            log.warning(f"{config.text} is taken as the text itself. For that file, give --input.")
        one = model.predict(parts, **settings)
        yield dict(one), as_line(one, model._task_spec())
        return
    labelled, predictor = model._predicting(Predicting(**settings))
    spec = labelled.setting.spec
    reading = Reading(**fields_of(InputReading, config))
    schema = kind_named(spec.kind).schema
    version = file_version(config.input)
    inputs = open_inputs(config.input, schema, reading, spec.texts, spec.read_as, spec.labels)
    inputs = unchanging(inputs, version)
    counts: collections.Counter[str] = collections.Counter()
    results = _results(predictor, labelled, inputs, counts)
    if config.out is None:
        for row, result in results:
            line = as_line(result, spec) if result else f"error: {row.problem}"
            yield merged(row, result, inputs.columns), " ".join(line.splitlines())
    else:
        with open_outputs(config.out, inputs, labelled.fields, config.overwrite) as write:
            for row, result in counted(results, "rows"):
                write(row, result)
    report_inputs(counts, labelled, config.input)
    rows = counts["n"] + counts["bad"]
    report_bad_rows(counts["bad"], rows)
    if config.out is not None:
        summary = {"out": config.out, "rows": rows, "errors": counts["bad"], "cut": counts["cut"]}
        yield summary, "{out}: {rows:,} rows, {errors:,} with an error".format(**summary)


def _results(
    predictor: Predictor, task: LabelledTask, inputs: Inputs, counts: collections.Counter[str]
) -> Iterator[tuple[InputRow, Result]]:
    """Yields each row with its prediction, and adds to `counts` what the log reports."""
    for group in row_groups(inputs):
        outputs = predictor.read(task, (row.item for row in group if row.item is not None))
        for row in group:
            if row.item is None:
                counts["bad"] += 1
                yield row, None
                continue
            scored = next(outputs)
            count_input(counts, task, scored.encoded)
            yield row, task.predict(*scored)
