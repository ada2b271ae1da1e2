"""A classifier's positive class, calibration and threshold, from its run to its exports."""

import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from scipy.special import expit, softmax
from sklearn.metrics import f1_score, precision_recall_curve

import bertjax
from bertjax.checkpoints.pretrained import open_pretrained
from bertjax.cli import reports
from bertjax.config import EvaluateConfig, ExportConfig, FinetuneConfig, TaskSpec
from bertjax.errors import UserError
from bertjax.finetune.data import read_splits
from bertjax.finetune.decisions import findings, warn_of_decisions, with_decisions
from bertjax.finetune.split_half import with_new_decisions
from tests.compatibility.test_documented_examples import SMALL_BERT, follow  # noqa: F401
from tests.export.served import Served
from tests.manual import commands, current
from tests.support import changed, exhaustive, read_metrics, results
from tests.tiny_models import rows_for, tuning_config, write_rows

pytestmark = pytest.mark.usefixtures("quick_compiles")

TEXTS = [row["text"] for row in rows_for("classify", 12, seed=9)]


def rare_rows(count, seed):
    """A third of the red texts are fraud, and no others, so none is more likely fraud than not."""
    random = np.random.default_rng(seed)
    for row in rows_for("classify", count, seed):
        is_fraud = row["label"] == "red" and random.random() < 1 / 3
        yield {"text": row["text"], "label": "fraud" if is_fraud else "honest"}


def rare_config(model, folder, **changes):
    short = {"steps": 40, "evaluation": {"every": 20}}
    config = tuning_config(model, "classify", folder, **short | changes)
    write_rows(Path(config.train), rare_rows(600, 0))
    write_rows(Path(config.dev), rare_rows(200, 1))
    return config


def best_f1(gold, probabilities):
    """Returns scikit-learn's best F1, and its threshold."""
    precision, recall, thresholds = precision_recall_curve(gold, probabilities)
    scores = 2 * precision * recall / np.maximum(precision + recall, 1e-9)
    return scores.max(), thresholds[scores.argmax()]


def predicted(model, texts=TEXTS, **options):
    made = bertjax.load(str(model), mesh="data=1").predict(texts, **options)
    labels = [each.get("label", each.get("labels")) for each in made]
    return labels, np.array([[*each["probabilities"].values()] for each in made])


@pytest.fixture(scope="module")
def tuned(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    config = rare_config(tiny_model("bert"), folder, class_weights="balanced", threshold="f1")
    return config, bertjax.finetune.run(config)


def test_predict_and_evaluate_use_the_tuned_threshold(tuned):
    config, result = tuned
    dev = pd.read_json(config.dev, lines=True)
    dev = dev[~dev.text.isin(pd.read_json(config.train, lines=True).text)]
    labels, probabilities = predicted(config.out, dev.text)
    gold, fraud = dev.label == "fraud", probabilities[:, 0]
    assert result["metric"] == "f1" and result["f1"] == pytest.approx(best_f1(gold, fraud)[0])
    assert result["f1"] == pytest.approx(f1_score(dev.label, labels, pos_label="fraud"))
    assert result["f1"] > 0.3 and fraud.mean() == pytest.approx(gold.mean(), abs=0.02)
    assert "calibrated with a temperature of" in reports.finetuned(result)

    def evaluated(**settings):
        settings |= {"model": config.out, "data": config.dev, "mesh": "data=1"}
        return bertjax.evaluate.run(EvaluateConfig(**settings))[0]

    stored, given = evaluated(), evaluated(threshold=0.99)
    assert (stored["f1"], stored["threshold"]) == (result["f1"], result["threshold"])
    assert (given["f1"], given["threshold"]) == (0, 0.99)
    assert evaluated(threshold="recall:1")["recall"] == 1
    assert evaluated(threshold="f1")["threshold"] == pytest.approx(result["threshold"])
    assert set(predicted(config.out, threshold=1e-9)[0]) == {"fraud"}
    with pytest.raises(UserError, match="Without true labels"):
        predicted(config.out, threshold="f1")


def test_a_resumed_run_is_exact_and_keeps_its_threshold_until_it_ends(tuned, tmp_path):
    config, result = tuned
    paused, seen = changed(config, out=str(tmp_path), stop_at=25), {}

    def remember(progress):
        if progress.step == 20:
            seen["live"] = progress.model.predict(TEXTS[0])["probabilities"]["fraud"]

    bertjax.finetune.run(paused, callbacks=remember)
    assert seen["live"] == pytest.approx(predicted(paused.out)[1][0, 0], abs=1e-6)
    with pytest.raises(UserError, match=r"threshold was f1, and is now 0\.3"):
        bertjax.finetune.run(changed(paused, threshold=0.3))
    assert bertjax.finetune.run(changed(paused, stop_at=None)) == result | {"out": paused.out}
    assert open_pretrained(paused.out).spec == open_pretrained(config.out).spec


def test_a_finished_run_takes_another_threshold_without_training(tuned, tmp_path, caplog):
    config, result = tuned
    run = shutil.copytree(config.out, tmp_path / "run")
    config = changed(config, out=str(run))
    wide = bertjax.finetune.run(changed(config, threshold="recall:1"))
    assert wide["per_class"]["fraud"]["recall"] == 1 and wide["step"] == result["step"]
    assert open_pretrained(str(run)).spec.thresholds[0] == wide["threshold"]
    assert read_metrics(run) == read_metrics(Path(tuned[0].out))

    missed = bertjax.finetune.run(changed(config, threshold=0.99))
    assert missed["finds_none"] == ["fraud"] and "learned_nothing" not in missed
    assert "finds no example labelled fraud" in caplog.text
    assert "--threshold f1 in place of --threshold 0.99, which" in caplog.text
    several = changed(config, threshold=("f1", "a=recall:0.9", "B=0.8"))
    warn_of_decisions({"finds_none": ["b"], "data": "dev"}, several)
    assert "with --threshold f1 a=recall:0.9 b=f1 in place of" in caplog.text
    assert set(predicted(run)[0]) == {"honest"}

    assert bertjax.finetune.run(config) == result | {"out": str(run)}
    assert open_pretrained(str(run)).spec == open_pretrained(tuned[0].out).spec


def test_a_model_that_is_trained_further_inherits_nothing(tuned, tmp_path):
    config, _ = tuned
    plain = {"class_weights": (), "threshold": (), "calibrate": False}
    result = bertjax.finetune.run(
        changed(config, model=config.out, out=str(tmp_path), stop_at=20, **plain)
    )
    spec = open_pretrained(str(tmp_path)).spec
    assert "before_training" in result and not (spec.temperatures or spec.shifts or spec.thresholds)


def transformers_logits(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        rows = [model(**tokenizer(text, return_tensors="pt")).logits[0] for text in TEXTS]
    return torch.stack(rows).numpy()


@pytest.mark.parametrize("format", ["transformers", "onnx", exhaustive("stablehlo")])
def test_an_export_has_the_calibration_and_names_the_threshold(tuned, tmp_path, caplog, format):
    config, result = tuned
    labels, probabilities = predicted(config.out)
    if format == "transformers":
        bertjax.export.run(ExportConfig(model=config.out, out=str(tmp_path)))
        logits, (again, same) = transformers_logits(tmp_path), predicted(tmp_path)
        thresholds = json.loads((tmp_path / "config.json").read_text())["bertjax_task"][
            "thresholds"
        ]
        assert again == labels and same == pytest.approx(probabilities, abs=1e-5)
    else:
        served = Served(config.out, tmp_path, format)
        [logits], thresholds = served.run(served.encode(TEXTS)), served.about["thresholds"]
    np.testing.assert_allclose(softmax(logits, -1), probabilities, atol=1e-5)
    chosen = (softmax(logits, -1) / thresholds).argmax(-1)
    assert [("fraud", "honest")[at] for at in chosen] == labels
    note = f"give 'fraud' where its probability is at least {result['threshold']}"
    assert note in caplog.text and note in (tmp_path / "README.md").read_text()


@pytest.mark.exhaustive
def test_a_gpts_export_says_that_it_cannot_hold_the_shifts(tiny_model, tmp_path, caplog):
    settings = {"steps": 4, "class_weights": "red=5", "threshold": ("f1", "cool=0.9")}
    config = tuning_config(tiny_model("gpt2"), "multilabel", tmp_path, **settings)
    result, out = bertjax.finetune.run(config), tmp_path / "export"
    assert result["metric"] == "macro_f1" and result["thresholds"]["cool"] == 0.9
    bertjax.export.run(ExportConfig(model=config.out, out=str(out)))
    assert "subtract the shifts in config.json's bertjax_task" in caplog.text
    labels, probabilities = predicted(config.out)
    assert predicted(out)[0] == labels
    np.testing.assert_allclose(predicted(out)[1], probabilities, atol=1e-5)
    shifts = json.loads((out / "config.json").read_text())["bertjax_task"]["shifts"]
    np.testing.assert_allclose(expit(transformers_logits(out) - shifts), probabilities, atol=1e-5)


def planned(labels, kind="classify", **settings):
    config = FinetuneConfig(task=kind, **settings)
    splits = read_splits(config, [{"text": f"row {n}", "label": x} for n, x in enumerate(labels)])
    return with_decisions(TaskSpec(kind=kind, labels=splits.train.labels), config, splits)


def test_the_settings_choose_the_positive_class_and_the_metric(caplog):
    labels = ["fraud"] * 10 + ["honest"] * 30
    assert (planned(labels).positive, planned(labels).metric) == ("fraud", None)
    assert "The positive class is fraud, the rarer one" in caplog.text
    assert planned(["yes"] * 30 + ["no"] * 10).positive == "yes"
    assert planned(labels, positive="Honest").positive == "honest"
    assert planned(labels, threshold="recall:0.9").metric == "average_precision"
    with pytest.raises(UserError, match="Did you mean fraud"):
        planned(labels, positive="frauds")
    with pytest.raises(UserError, match="two classes, and there are 3"):
        planned([*"abc"] * 10, positive="a")
    with pytest.raises(UserError, match="this task is regress"):
        planned(range(30), "regress", threshold=0.3)


def test_a_threshold_that_falls_short_is_reported(caplog):
    spec = TaskSpec(kind="multilabel", labels=tuple("abc"), goals=("precision:0.9",))
    rows = zip("abc", (0.95, 0.6, 0.0), (10, 10, 0), strict=True)
    per_class = {x: {"precision": p, "recall": 0.5, "support": n} for x, p, n in rows}
    found = findings(spec, {"n": 50, "per_class": per_class})
    assert found == {"untuned": ["c"], "unreached": {"b": {"wanted": 0.9, "precision": 0.6}}}
    warn_of_decisions(found | {"data": "dev.csv"}, FinetuneConfig())
    assert "b reaches 0.600" in caplog.text and "No threshold was tuned for c" in caplog.text


def test_a_new_threshold_has_a_split_half_score_only_if_both_halves_chose_the_kept_step():
    def earlier(*steps):
        return {"halves": [{"n": 5, "step": step, "scores": {"f1": 0.0}} for step in steps]}

    entry = {"half_1/f1": 0.2, "half_1/fitted": 0.9, "half_2/f1": 0.4, "half_2/fitted": 0.9}
    assert with_new_decisions(earlier(7, 7), 7, entry)["f1"] == pytest.approx(0.3)
    assert with_new_decisions(earlier(7, 3), 7, entry) is None


def thinned_sst2(data_path):
    """Writes train.csv, dev.csv and test.csv, in which one sentence in twenty is positive.

    GLUE's training rows are overlapping phrases and its test labels are hidden, so those two
    splits' sentences come from the treebank that it was made from.
    """
    tables = {"dev": pd.read_csv(data_path("glue/SST-2/dev.tsv.gz"), sep="\t", quoting=3)}
    for split in ("train", "test"):
        trees = gzip.decompress(data_path(f"sst5/{split}.txt.gz").read_bytes()).decode()
        tables[split] = pd.DataFrame(
            {"sentence": " ".join(re.findall(r"([^ ()]+)\)", tree)), "label": int(tree[1] > "2")}
            for tree in trees.splitlines()
            if tree[1] != "2"
        )
    for split, table in tables.items():
        negative, positive = (table[table.label == label] for label in (0, 1))
        kept = pd.concat([negative, positive.sample(len(negative) // 19, random_state=0)])
        kept.sample(frac=1, random_state=0).to_csv(f"{split}.csv", index=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "weights", [(), ("--class-weights", "balanced")], ids=["plain", "weighted"]
)
def test_a_rare_class_of_sst2(released, data_path, tmp_path, monkeypatch, capsys, weights):
    monkeypatch.chdir(tmp_path)
    thinned_sst2(data_path)
    command = ["finetune", "--model", released(SMALL_BERT), "--task", "classify", "--out", "run"]
    command += ["--train", "train.csv", "--dev", "dev.csv", "--mesh", "data=1", *weights]
    use, figures = ["--model", "run", "--mesh", "data=1"], {}

    def probabilities(split):
        files = ["--input", f"{split}.csv", "--out", "out.csv", "--overwrite"]
        results(capsys, "predict", *use, *files)
        return (table := pd.read_csv("out.csv")).label, table.probability_1

    for name, flags in {"raw": ["--no-calibrate"], "tuned": ["--threshold", "f1"]}.items():
        results(capsys, *command, *flags)
        [report] = results(capsys, "evaluate", *use, "--data", "test.csv", "--overlap", "keep")
        gold, test = probabilities("test")
        figures[name] = {"f1": report["f1"], "mean": test.mean(), "rate": gold.mean()}
    threshold = best_f1(*probabilities("dev"))[1]
    figures["scikit-learn"] = {"f1": f1_score(gold, test >= threshold), "threshold": threshold}
    with capsys.disabled():
        print(figures, report["threshold"], report["calibration"])
    assert figures["tuned"]["f1"] == pytest.approx(figures["scikit-learn"]["f1"], abs=0.02)
    if weights:
        assert figures["tuned"]["mean"] == pytest.approx(gold.mean(), abs=0.02)
    else:
        assert figures["raw"]["f1"] < 0.05 and figures["tuned"]["f1"] > 0.15


def test_the_tutorial_from_a_spreadsheet_to_its_mistakes(follow):  # noqa: F811
    for seed, (name, count) in enumerate({"tickets": 800, "test": 150, "new": 20}.items()):
        table = pd.DataFrame(rare_rows(count, seed))
        table = table.replace({"fraud": "urgent", "honest": "routine"})
        table.insert(0, "customer", [f"{name}-{row // 4}" for row in range(count)])
        table.drop(columns=["label"] * (name == "new")).to_excel(f"{name}.xlsx", index=False)
    steps = [words for block in current("own-classifier.md") for words in commands(block)]
    for words in (step for step in steps if step[0] == "finetune"):
        words += ["--steps", "40", "--batch-size", "16", "--evaluation.every", "40"]
    (plain, by_f1, by_recall, report, _), _ = follow(steps)
    assert plain["finds_none"] == ["urgent"] and plain["test"]["f1"] == 0
    assert by_f1["test"]["f1"] > 0.3 and by_recall["per_class"]["urgent"]["recall"] >= 0.9
    assert (report["f1"], report["threshold"]) == (by_recall["test"]["f1"], by_recall["threshold"])
    assert len(pd.read_csv("mistakes.csv")) == round(report["n"] * (1 - report["accuracy"]))
    assert "urgent" in Path("report.html").read_text()
    new = pd.read_csv("labelled.csv")
    assert ((new.label == "urgent") == (new.probability_urgent >= report["threshold"])).all()


@pytest.mark.exhaustive
def test_a_run_in_a_bucket_takes_another_threshold(tiny_model, bucket, tmp_path):
    config = rare_config(tiny_model("bert"), tmp_path, out=f"{bucket}/run", threshold="precision:1")
    first = bertjax.finetune.run(config)
    assert first["metric"] == "average_precision"
    assert first["precision"] == 1 or first["unreached"]["fraud"]["precision"] == first["precision"]
    other = bertjax.finetune.run(changed(config, threshold=0.25, positive="honest"))
    spec = open_pretrained(config.out).spec
    assert (other["positive"], spec.positive, spec.thresholds) == ("honest", "honest", (0.75, 0.25))
    bertjax.finetune.run(config)
    assert open_pretrained(config.out).spec.thresholds[0] == first["threshold"]
