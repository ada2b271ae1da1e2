import json

import pytest

from bertjax.errors import UserError
from bertjax.evaluate.submissions import write_submission
from bertjax.labelled.benchmarks import BENCHMARKS, read_split
from bertjax.labelled.items import Dataset, Item


def submit(name, predicted, folder, title="test"):
    items = [Item(("a",), id=str(index)) for index in range(len(predicted))]
    dataset = Dataset(title, BENCHMARKS[name].kind, items)
    return write_submission(BENCHMARKS[name], dataset, predicted, folder / "new")


@pytest.mark.parametrize(
    "name, file, predicted, cells",
    [
        ("cola", "CoLA.tsv", ["acceptable", "unacceptable"], ["1", "0"]),
        ("sst2", "SST-2.tsv", ["negative", "1"], ["0", "1"]),
        ("wnli", "WNLI.tsv", ["entailment", "not_entailment"], ["1", "0"]),
        ("rte", "RTE.tsv", ["entailment", "not_entailment"], ["entailment", "not_entailment"]),
        ("stsb", "STS-B.tsv", [-0.2, 5.3], ["0.000", "5.000"]),
    ],
)
def test_labels_are_spelt_as_the_server_wants(name, file, predicted, cells, tmp_path):
    path = submit(name, predicted, tmp_path)
    assert path.name == file
    assert path.read_text() == f"index\tprediction\n0\t{cells[0]}\n1\t{cells[1]}\n"


def test_mnli_s_test_split_makes_three_files(tmp_path):
    for name in ("MNLI/test_matched", "MNLI/test_mismatched", "diagnostic/diagnostic"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.tsv").write_text("index\tsentence1\tsentence2\n0\ta\tb\n")
    mnli = BENCHMARKS["mnli"]
    sets = read_split(mnli, str(tmp_path), "test")
    names = [write_submission(mnli, dataset, ["neutral"], tmp_path).name for dataset in sets]
    assert names == ["MNLI-m.tsv", "MNLI-mm.tsv", "AX.tsv"]


def test_answers_are_written_by_id(tmp_path):
    assert json.loads(submit("squad2", ["北京", ""], tmp_path).read_text()) == {
        "0": "北京",
        "1": "",
    }
    assert submit("xquad", ["a"], tmp_path, "test_zh").name == "predictions-test_zh.json"


@pytest.mark.parametrize(
    "name, message",
    [("snli", "no submission format"), ("mnli", "which part"), ("cola", "'neutral' is not")],
)
def test_what_cannot_be_submitted_is_refused(name, message, tmp_path):
    with pytest.raises(UserError, match=message):
        submit(name, ["neutral"], tmp_path)
    assert not list(tmp_path.iterdir())
