"""Predictions in the form that GLUE's server, or SQuAD's script, takes."""

import json
from collections.abc import Sequence
from pathlib import Path

from bertjax import files
from bertjax.datasets.items import Dataset
from bertjax.datasets.named.benchmark import Benchmark
from bertjax.errors import UserError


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
