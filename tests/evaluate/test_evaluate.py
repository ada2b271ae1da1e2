"""evaluate and predict, on an imported classifier with large random weights."""

import csv
import gc
import re
import shutil

import jax
import pyarrow
import pytest
import torch
import transformers
from sklearn import metrics

import bertjax
from bertjax.cli.main import main
from bertjax.config import EvaluateConfig, PredictConfig
from bertjax.errors import UserError
from tests.support import changed, results
from tests.tiny_models import rows_for, write_rows

pytestmark = pytest.mark.usefixtures("quick_compiles")

LABELS = ["negative", "positive"]


@pytest.fixture(scope="module")
def classifier(tiny_model, tmp_path_factory):
    """Its folder, and a function that gives transformers' probabilities for a text."""
    torch.manual_seed(1)
    folder = shutil.copytree(tiny_model("bert"), tmp_path_factory.mktemp("model") / "classifier")
    options = {"initializer_range": 0.5, "id2label": dict(enumerate(LABELS))}
    config = transformers.AutoConfig.from_pretrained(folder, **options)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def probabilities(text):
        inputs = tokenizer(text, return_tensors="pt", truncation=True, max_length=32)
        return dict(zip(LABELS, model(**inputs).logits[0].softmax(0).tolist(), strict=True))

    return str(folder), probabilities


def labelled(probabilities, count, wrong):
    """Rows that the model gets right, all but the last few."""
    for number, row in enumerate(rows_for("classify", count)):
        pick = max if number < count - wrong else min
        yield row | {"label": pick(LABELS, key=probabilities(row["text"]).get)}


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (10, {"mesh": "data=1", "batch_size": 4, "pack": False}),
        (10, {"mesh": "data=2,fsdp=2,tensor=2"}),
        (3, {"mesh": "data=8", "pack": False}),
    ],
)
def test_every_example_counts_once(classifier, tmp_path, count, settings):
    folder, probabilities = classifier
    data = write_rows(tmp_path / "dev.csv", labelled(probabilities, count, wrong=2))
    [report] = bertjax.evaluate.run(EvaluateConfig(model=folder, data=data, **settings))
    assert (report["n"], report["accuracy"]) == (count, pytest.approx((count - 2) / count))


def test_metrics_do_not_depend_on_batches_packing_or_devices(classifier, tmp_path):
    folder, probabilities = classifier
    rows = list(labelled(probabilities, 150, wrong=40))
    gold, data = [row["label"] for row in rows], write_rows(tmp_path / "dev.csv", rows)
    theirs = [max(LABELS, key=probabilities(row["text"]).get) for row in rows]
    assert len(set(theirs)) == 2
    for settings in ({"mesh": "data=1", "batch_size": 1}, {"batch_size": 24, "pack": False}, {}):
        [report] = bertjax.evaluate.run(EvaluateConfig(model=folder, data=data, **settings))
        assert report["macro_f1"] == pytest.approx(metrics.f1_score(gold, theirs, average="macro"))
        assert report["mcc"] == pytest.approx(metrics.matthews_corrcoef(gold, theirs))
        assert report["confusion"]["counts"] == metrics.confusion_matrix(gold, theirs).tolist()


def test_the_device_holds_no_more_for_more_inputs(classifier):
    model = bertjax.load(classifier[0], mesh="data=1")
    held = []
    for number, _ in enumerate(model.predict(iter(["the old red cat sat " * 6] * 6000))):
        if number in (1000, 5000):
            gc.collect()
            held.append(sum(array.nbytes for array in jax.live_arrays()))
    assert held[1] <= held[0]


def test_predict_keeps_columns_and_order_and_marks_a_bad_row(classifier, tmp_path, caplog):
    folder, probabilities = classifier
    texts = ["a red cat", "", "old " * 40, "the dog ran"]
    rows = [{"id": f"00{n}", "text": text, "label": "?"} for n, text in enumerate(texts)]
    out = tmp_path / "out.csv"
    source = write_rows(tmp_path / "in.csv", rows)
    config = PredictConfig(model=folder, input=source, out=str(out), length=32)
    assert bertjax.predict.run(config) == [{"out": str(out), "rows": 4, "errors": 1, "cut": 1}]
    assert "1 of the 3 inputs was cut" in caplog.text
    for row, found in zip(rows, csv.DictReader(out.open(encoding="utf-8-sig")), strict=True):
        assert (found["id"], found["text"], found["label"]) == tuple(row.values())
        assert bool(found["error"]) == (not row["text"]) == (not found["predicted_label"])
        if row["text"]:
            expected = probabilities(row["text"])
            assert {x: float(found[f"probability_{x}"]) for x in LABELS} == pytest.approx(
                expected, abs=1e-4
            )


def test_the_commands_print_results_and_write_a_submission(classifier, tmp_path, capsys):
    folder, probabilities = classifier
    texts = [row["text"] for row in rows_for("classify", 8)]
    theirs = [max(LABELS, key=probabilities(text).get) for text in texts]
    flags = ["--model", folder, "--mesh", "data=1"]
    [one] = results(capsys, "predict", *flags, "--text", texts[0])
    assert (one["label"], one["probability"]) == (
        theirs[0],
        pytest.approx(max(probabilities(texts[0]).values()), abs=1e-4),
    )

    (tmp_path / "test.tsv").write_text(
        "index\tsentence\n" + "".join(f"{n}\t{x}\n" for n, x in enumerate(texts))
    )
    (tmp_path / "dev.tsv").write_text("sentence\tlabel\n" + "".join(f"{x}\t1\n" for x in texts))
    flags += ["--task", "SST-2", "--data", str(tmp_path)]
    assert main(["evaluate", *flags]) == 0
    assert re.search(f"accuracy +{theirs.count('positive') / 8:.4f}", capsys.readouterr().out)
    assert main(["evaluate", *flags, "--split", "test"]) == 2
    assert "--submission" in capsys.readouterr().err
    results(capsys, "evaluate", *flags, "--split", "test", "--submission", tmp_path / "server")
    lines = (tmp_path / "server" / "SST-2.tsv").read_text().splitlines()
    assert lines[1:] == [f"{n}\t{LABELS.index(label)}" for n, label in enumerate(theirs)]


def test_a_table_in_memory_is_scored_and_an_unseen_label_is_a_mistake(classifier, caplog):
    folder, probabilities = classifier
    rows = [*labelled(probabilities, 59, wrong=0), {"text": "a red cat", "label": "neutral"}]
    config = EvaluateConfig(model=folder, mesh="data=1")
    [report] = bertjax.evaluate.run(config, data=pyarrow.Table.from_pylist(rows))
    assert (report["n"], report["accuracy"]) == (60, pytest.approx(59 / 60))
    assert "count as mistakes: neutral" in caplog.text
    with pytest.raises(UserError, match="cannot be read as lambada"):
        bertjax.evaluate.run(changed(config, task="lambada"), data=rows)
    with pytest.raises(UserError, match=r"config\.data would be ignored"):
        bertjax.evaluate.run(changed(config, data="dev.csv"), data=rows)


def test_unknown_tokens_are_logged(classifier, caplog):
    bertjax.load(classifier[0], mesh="data=1").predict("a red zebra")
    assert "20.0% of the tokens in the inputs are [UNK]" in caplog.text


def test_an_input_of_the_wrong_form_is_named(classifier):
    model = bertjax.load(classifier[0], mesh="data=1")
    for wrong in (7, {"question": "what", "text": "a"}, ("a", "b", "c")):
        with pytest.raises(UserError, match="Input 2 does not suit"):
            model.predict(["a", wrong])
    with pytest.raises(UserError, match="has an empty text"):
        model.predict(" ")
    with pytest.raises(UserError, match="must give 2 different names"):
        model.predict("a", labels=["x", "x", "y"])
    with pytest.raises(UserError, match="is a span task"):
        bertjax.evaluate.run(EvaluateConfig(model=classifier[0], task="squad", data="."))
    for data in ("train.csv", "hf:me/moods#train[:9]"):
        with pytest.raises(UserError, match="a train set, so --split test would be ignored"):
            bertjax.evaluate.run(EvaluateConfig(model=classifier[0], data=data, split="test"))
    with pytest.raises(UserError, match="--answer-rule is for span"):
        bertjax.evaluate.run(EvaluateConfig(model=classifier[0], data=".", answer_rule="mixed"))
