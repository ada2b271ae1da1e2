"""Writes predictions in the form that GLUE's server, or SQuAD's script, takes."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bertjax.errors import UserError
from bertjax.io import files
from bertjax.labelled.benchmark import Benchmark
from bertjax.labelled.items import Dataset, model_name


def submission_path(benchmark: Benchmark, dataset: Dataset, folder: Path) -> Path:
    """Returns the file to write. Call it before predicting: it raises if there can be none."""
    path = folder / _file_name(benchmark, dataset)
    if path.exists():
        raise UserError(f"{path} exists. Remove it, or give another --submission folder.")
    return path


def submitted_values(
    dataset: Dataset, predictions: Sequence[Mapping[str, Any]], model_labels: Sequence[str]
) -> list[str | float]:
    """Returns each prediction's answer, score or class, in the benchmark's names for classes."""
    values = [each["answer" if "answer" in each else "label"] for each in predictions]
    if not model_labels:
        return values
    names = {model_name(label, dataset, model_labels): label for label in dataset.labels}
    if unknown := set(values) - names.keys():
        raise UserError(f"The model predicts {min(unknown)}, and {dataset.name} has no such label.")
    return [names[value] for value in values]


def write_submission(
    benchmark: Benchmark, dataset: Dataset, predicted: Sequence[str | float], folder: Path
) -> Path:
    """Writes a label's name, a score or an answer for each item, and returns the file."""
    path = submission_path(benchmark, dataset, folder)
    pairs = list(zip((item.id for item in dataset.items), predicted, strict=True))
    if benchmark.submissions:
        rows = (f"{key}\t{_glue_cell(benchmark, value)}\n" for key, value in pairs)
        text = "index\tprediction\n" + "".join(rows)
    else:
        text = json.dumps(dict(pairs), indent=2) + "\n"
    with files.writing(path), files.output_file(path, overwrite=False) as file:
        file.write(text.encode())
    return path


def _file_name(benchmark: Benchmark, dataset: Dataset) -> str:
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


def _glue_cell(benchmark: Benchmark, value: str | float) -> str:
    if benchmark.kind == "regress":
        return f"{min(5.0, max(0.0, float(value))):.3f}"
    label = benchmark.spellings.get(str(value), str(value))
    if label not in benchmark.labels:
        raise UserError(f"The model's label {label!r} is not one of {benchmark.name}'s.")
    # The server wants a label as the training file spells it.
    return next((key for key, name in benchmark.spellings.items() if name == label), label)
