"""Prediction: one result for each row of a file, in order and in flat memory."""

import collections
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

from bertjax import files
from bertjax.checkpoints.model_files import model_files
from bertjax.config import PredictConfig, Predicting, Reading
from bertjax.config.fields import checked, fields_of
from bertjax.config.reading import InputReading
from bertjax.datasets.own.inputs import Inputs, Row, open_inputs
from bertjax.datasets.own.outputs import merged, open_outputs
from bertjax.errors import UserError
from bertjax.inference.model import load
from bertjax.inference.predicting import Predictor, count, report_long_texts
from bertjax.tasks.labelled import LabelledTask, Prediction, TaskClass
from bertjax.terminal import counted, show_log

__all__ = ["run"]

log = logging.getLogger("bertjax.predict")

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


if __name__ == "__main__":
    import sys

    from bertjax.cli.main import main

    sys.exit(main(["predict", *sys.argv[1:]]))
