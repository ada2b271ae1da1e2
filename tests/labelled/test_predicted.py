"""What predict writes, read back as labelled data."""

from types import SimpleNamespace

import pytest

from bertjax.config import Reading, TaskSpec
from bertjax.errors import UserError
from bertjax.labelled.inputs import open_inputs
from bertjax.labelled.outputs import open_outputs
from bertjax.labelled.user_files import read_own, read_rows
from bertjax.tasks.kinds import KINDS, SCHEMAS
from tests.tiny_models import rows_for, write_rows

LABELS = ("red", "blue")
CHANCES = {"red": 0.75, "blue": 0.25}
TEXT = "the red cat"
ENTITY = {"start": 4, "end": 7, "label": "x", "text": "red", "probability": 0.5}
# For each kind: an input, a prediction, and its field that could pass for a label.
CASES = {
    "classify": ({"text": TEXT}, {"label": "red", "probabilities": CHANCES}, "label"),
    "multilabel": ({"text": TEXT}, {"labels": ["red"], "probabilities": CHANCES}, "labels"),
    "regress": ({"text": TEXT}, {"label": 0.2513478}, "label"),
    "tag": (
        {"text": TEXT},
        {"entities": [ENTITY], "words": TEXT.split(), "tags": ["O", "B-x", "O"]},
        "entities",
    ),
    "span": (
        {"question": "which?", "context": TEXT},
        {"answer": "red", "start": 4, "end": 7, "margin": -1.5},
        "answer",
    ),
    "choice": (
        {"context": TEXT, "choices": ["a", "b", "c"]},
        {"label": 0, "choice": "a", "probabilities": [0.75, 0.125, 0.125]},
        "label",
    ),
}


def predicted(kind, source, out):
    """Writes the file that predict would, with one prediction for every row."""
    task = KINDS[kind].task(SimpleNamespace(spec=TaskSpec(kind=kind, labels=LABELS)))
    inputs = open_inputs(source, SCHEMAS[kind], Reading(), 0)
    with open_outputs(str(out), inputs, task.fields, overwrite=False) as write:
        for row in inputs:
            write(row, {"probability": 0.75} | CASES[kind][1])
    return str(out)


def labels_in(path, kind, like=(), **reading):
    dataset = read_own(path, SCHEMAS[kind], Reading(**reading), Reading(label_column=like))
    return [(item.texts, item.label) for item in dataset.items]


@pytest.mark.parametrize("ending", ["csv", "tsv", "jsonl", "parquet"])
@pytest.mark.parametrize("kind", CASES)
def test_predictions_are_labels_only_by_name(tmp_path, kind, ending):
    given, _, field = CASES[kind]
    bare = write_rows(tmp_path / "bare.jsonl", [given | {"source": "ab"[n % 2]} for n in range(6)])
    out = predicted(kind, bare, tmp_path / f"bare.out.{ending}")
    for like in ((), (field,)):
        with pytest.raises(UserError, match=f"predictions.*--label-column {field}"):
            labels_in(out, kind, like)
    assert len(labels_in(out, kind, label_column=(field,))) == 6

    gold = write_rows(tmp_path / "gold.jsonl", rows_for(kind, 12))
    out = predicted(kind, gold, tmp_path / f"gold.out.{ending}")
    assert labels_in(out, kind) == labels_in(gold, kind)


@pytest.mark.parametrize("column", ["sentiment", "Label"])
def test_the_true_labels_are_found_after_two_rounds_of_predictions(tmp_path, column):
    rows = [{"text": row["text"], column: row["label"]} for row in rows_for("classify", 12)]
    out = gold = write_rows(tmp_path / "gold.csv", rows)
    for name in ("once.csv", "twice.csv"):
        out = predicted("classify", out, tmp_path / name)
        assert labels_in(out, "classify") == labels_in(gold, "classify")


def test_predictions_from_python_are_known_and_a_measurements_error_is_none():
    rows = [{"text": TEXT, "probability": 0.75} | CASES["classify"][1]] * 4
    with pytest.raises(UserError, match="predictions"):
        read_rows(rows, "table", SCHEMAS["classify"], Reading())
    rows = [{"text": f"sample {n}", "label": 1.5 * n, "error": 0.25} for n in range(4)]
    assert read_rows(rows, "table", SCHEMAS["regress"], Reading()).items[2].label == 3


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("classify", {"text": TEXT, "label": "red", "probability": 0.75}),
        ("classify", {"text": TEXT, "label": "red", "probability_red": 0.75}),
        ("span", {"question": "which?", "context": TEXT, "answer": "red", "probability": 0.5}),
        ("tag", {"text": TEXT, "entities": [ENTITY]}),
    ],
)
def test_predictions_are_known_with_some_columns_removed(kind, row):
    like = Reading(label_column=tuple({"label", "answer", "entities"} & row.keys()))
    with pytest.raises(UserError, match="predictions"):
        read_rows([row] * 2, "table", SCHEMAS[kind], Reading(), like)
    assert read_rows([row] * 2, "table", SCHEMAS[kind], Reading(keep_labels=("all",))).items


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("classify", {"label": "red", "error": ""}),
        ("classify", {"label": "red", "error": "line 3"}),
        ("classify", {"label": "red", "probability": "high"}),
        ("classify", {"label": "red", "prediction": "blue", "probability": 0.5}),
        ("regress", {"label": 3.25, "error": ""}),
    ],
)
def test_true_labels_beside_such_names_are_read(kind, more):
    dataset = read_rows([{"text": TEXT} | more] * 2, "table", SCHEMAS[kind], Reading())
    assert dataset.items[0].label == more["label"]


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_true_spans_called_label_outlast_a_prediction(tmp_path, ending):
    gold = write_rows(tmp_path / "gold.jsonl", [{"text": TEXT, "label": [[8, 11, "y"]]}] * 2)
    out = predicted("tag", gold, tmp_path / f"out.{ending}")
    assert labels_in(out, "tag", ("label",)) == labels_in(out, "tag") == labels_in(gold, "tag")
