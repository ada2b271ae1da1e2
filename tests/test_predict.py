import csv
import datetime
import decimal
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

import bertjax
from bertjax.config import PredictConfig, Reading
from bertjax.errors import UserError
from bertjax.io.models import locate
from bertjax.labelled.inputs import InputRow, open_inputs
from bertjax.labelled.outputs import file_version, merged, open_outputs, unchanging
from bertjax.labelled.schemas import CLASSIFY

FIELDS = {"label": str, "probabilities": ("neg", "pos"), "spans": list}
RESULT = {"label": "pos", "probabilities": {"neg": 0.25, "pos": 0.75}, "spans": [{"end": 1}]}


def predict(source, target, overwrite=False):
    inputs = open_inputs(str(source), CLASSIFY, Reading(), 1)
    with open_outputs(str(target), inputs, FIELDS, overwrite) as write:
        for row in inputs:
            write(row, row.item and RESULT)
    return target


def jsonl(folder, *rows):
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "in.jsonl"


def rows_of(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    stream = io.StringIO(content.decode(), newline="")
    if ".jsonl" in path.name:
        return list(map(json.loads, stream))
    return list(csv.DictReader(stream, delimiter="\t" if ".tsv" in path.name else ","))


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.parquet"])
def test_flat_formats_keep_the_input_then_add_results_and_the_error(tmp_path, name):
    text = 'a,\t"b"\r\nc\rd'
    source = jsonl(tmp_path, {"text": text, "label": "007"}, {"text": "\ud83d", "error": "mine"})
    good, bad = rows_of(predict(source, tmp_path / name))
    added = "predicted_label probability_neg probability_pos spans prediction_error"
    assert list(good) == ["text", "label", "error", *added.split()]
    assert (good["text"], good["label"], good["predicted_label"]) == (text, "007", "pos")
    assert float(good["probability_pos"]) == 0.75 and json.loads(good["spans"]) == [{"end": 1}]
    assert not good["prediction_error"] and not bad["predicted_label"] and bad["error"] == "mine"
    assert "line 2, has half of a surrogate pair" in bad["prediction_error"]


def test_jsonl_loses_nothing_and_names_a_result_alike_in_every_row(tmp_path):
    given = [{"text": "=a", "meta": {"n": [2**70]}}, {"text": "\ud83d", "label": 1}]
    rows = rows_of(predict(jsonl(tmp_path, *given), tmp_path / "out.jsonl.gz"))
    assert all(row.items() >= source.items() for row, source in zip(rows, given, strict=True))
    assert [row["predicted_label"] for row in rows] == ["pos", None]
    assert rows[0]["probabilities"] == RESULT["probabilities"] and rows[0]["error"] is None


def test_json_types_reach_parquet_unless_they_are_mixed(tmp_path):
    given = [{"text": "a", "n": 1, "x": 1, "odd": 1}, {"text": "b", "x": 0.5, "odd": "y"}]
    rows = rows_of(predict(jsonl(tmp_path, *given), tmp_path / "out.parquet"))
    assert [(row["n"], row["x"], row["odd"]) for row in rows] == [(1, 1.0, "1"), (None, 0.5, "y")]


def test_parquet_keeps_its_types_and_fits_every_other_format(tmp_path):
    nanoseconds = pyarrow.timestamp("ns", "UTC")
    table = pyarrow.table(
        {
            "text": ["a", None],
            "small": pyarrow.array([1, None], "int8"),
            "kind": pyarrow.array(["x", "y"]).dictionary_encode(),
            "when": pyarrow.array([10**18 + 1, None], nanoseconds),
            "times": pyarrow.array(
                [[{"at": 1}], []], pyarrow.list_(pyarrow.struct({"at": nanoseconds}))
            ),
            "day": [datetime.date(2024, 1, 2), None],
            "price": [decimal.Decimal("1.10"), None],
            "raw": [b"\xff", None],
            "score": [float("inf"), 1.0],
        }
    )
    pyarrow.parquet.write_table(table, source := tmp_path / "in.parquet")
    result = pyarrow.parquet.read_table(predict(source, tmp_path / "out.parquet"))
    assert result.select(table.column_names).equals(pyarrow.parquet.read_table(source))
    for name in ("out.csv", "out.jsonl"):
        first, _ = rows_of(predict(source, tmp_path / name))
        assert (first["day"], first["price"]) == ("2024-01-02", "1.10")
        assert "01:46:40.000000001" in first["when"]


def test_a_spreadsheet_runs_no_cell(tmp_path, caplog):
    risky, safe = ["=1+1", "@SUM(A1)", " +A1", "-2+3", "\t=1"], ["-5", "-1,5e3", "a=b", "-"]
    source = jsonl(tmp_path, *({"text": text, "=x": -1} for text in risky + safe))
    rows = rows_of(predict(source, tmp_path / "out.csv"))
    assert [row["text"] for row in rows] == ["'" + text for text in risky] + safe
    assert rows[0]["'=x"] == "-1" and "apostrophe: 6. Write .jsonl" in caplog.text


def test_nothing_is_overwritten_unasked_or_left_half_written(tmp_path):
    source = jsonl(tmp_path, {"text": "a"})
    target = predict(source, tmp_path / "out.csv")
    before = target.read_bytes()
    (tmp_path / "link.jsonl").symlink_to(source)
    for name, overwrite, message in [
        ("out.csv", False, "--overwrite"),
        ("link.jsonl", True, "is the input"),
        ("out.xlsx", False, r"\.csv"),
        ("out.csv/below.csv", False, "Cannot write"),
    ]:
        with pytest.raises(UserError, match=message):
            predict(source, tmp_path / name, overwrite)
    inputs = open_inputs(str(source), CLASSIFY, Reading(), 1)
    with pytest.raises(KeyboardInterrupt), open_outputs(str(target), inputs, FIELDS, True):
        raise KeyboardInterrupt
    assert target.read_bytes() == before and len(list(tmp_path.iterdir())) == 3


def test_merged_overwrites_nothing():
    row = InputRow({"Label": float("nan"), "predicted_label": 1}, None, "bad")
    assert merged(row, {"label": "a"}) == {
        "Label": None,
        "predicted_label": 1,
        "predicted_predicted_label": "a",
        "error": "bad",
    }


def test_memory_does_not_grow_with_the_rows(tmp_path):
    peaks = []
    for count in (1_500, 6_000):
        (tmp_path / "in.csv").write_text("id,text\n" + f"1,{'word ' * 60}\n" * count)
        tracemalloc.start()
        predict(tmp_path / "in.csv", tmp_path / "out.csv", overwrite=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spreadsheet_gets_its_byte_order_mark_back(tmp_path, encoding):
    (tmp_path / "in.csv").write_text("text,id\ncafé au lait,1\n", encoding=encoding)
    inputs = open_inputs(str(tmp_path / "in.csv"), CLASSIFY, Reading(), 1)
    with open_outputs(str(tmp_path / "out.csv"), inputs, {}, False) as write:
        write(next(iter(inputs)), {})
    mark = "" if encoding == "utf-8" else "\ufeff"
    assert (tmp_path / "out.csv").read_text() == f"{mark}text,id,error\ncafé au lait,1,\n"


def test_another_run_s_log_is_never_replaced(tmp_path):
    source = jsonl(tmp_path, {"text": "a"})
    (tmp_path / "config.json").write_text('{"format": "bertjax-run"}')
    (tmp_path / "metrics.jsonl").write_text("kept")
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "metrics.jsonl")
    for name in ("metrics.jsonl", "link.jsonl"):
        with pytest.raises(UserError, match="belongs to the run"):
            predict(source, tmp_path / name, overwrite=True)
    assert rows_of(predict(source, tmp_path / "mine.csv", overwrite=True))


@pytest.mark.parametrize("content", ["short", "other " * 999], ids=["shorter", "longer"])
def test_an_input_that_is_overwritten_as_it_is_read_is_an_error(tmp_path, content):
    (path := tmp_path / "in.csv").write_text("text\n" + f"{'word ' * 999}\n" * 300)
    inputs = open_inputs(str(path), CLASSIFY, Reading(), 1)
    rows = iter(unchanging(inputs, file_version(str(path))))
    next(rows)
    path.write_text("text\n" + f"{content}\n" * 300)
    with pytest.raises(UserError, match="changed while it was being read"):
        list(rows)


def test_an_export_for_serving_is_named_as_one(tmp_path):
    (tmp_path / "serving.json").write_text('{"format": "bertjax-serving", "version": 1}')
    with pytest.raises(UserError, match="is an export for serving"):
        locate(str(tmp_path))


def test_a_label_column_is_not_ignored_without_a_word(tmp_path, caplog):
    config = PredictConfig(model=str(tmp_path), text="a cat", label_column=("gold",))
    with pytest.raises(UserError):
        list(bertjax.predict.run(config))
    assert "reads no labels from --label-column" in caplog.text
