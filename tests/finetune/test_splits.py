"""A test set, the held-out rows and cross-validation, in whole runs."""

import csv
import json
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import bertjax
from bertjax.checkpoints.records import read_results
from bertjax.checkpoints.steps import saved_steps
from bertjax.cli import splits, training
from bertjax.config import CompareConfig, EvaluateConfig, ExportConfig
from bertjax.errors import UserError
from bertjax.finetune import folds
from bertjax.io import files
from tests.several_hosts import Job, command_of
from tests.support import changed, exhaustive, read_metrics
from tests.tiny_models import rows_for, tuning_config, write_rows

pytestmark = pytest.mark.usefixtures("quick_compiles")

SHORT = {"steps": 8, "evaluation": {"every": 4}, "log": {"every": 1}}


def customer_rows(count, seed=0, first=0):
    rows = enumerate(rows_for("classify", count, seed))
    return [row | {"customer": f"c{first + n // 4}"} for n, row in rows]


def read_csv(path):
    with files.any_path(path).open("r", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def grouped(tiny_model, tmp_path_factory):
    """Every other customer has written one common text."""
    folder, rows = tmp_path_factory.mktemp("grouped"), customer_rows(120)
    for row in rows[::8]:
        row.update(text="the red cat", label="red")
    train = write_rows(folder / "tickets.csv", rows)
    settings = SHORT | {"train": train, "dev": None, "group_column": "customer", "holdout": 0.25}
    return tuning_config(tiny_model("bert"), "classify", folder, **settings), rows


def test_the_test_set_is_scored_at_the_end_as_evaluate_would_and_decides_nothing(grouped, tmp_path):
    config, rows = grouped
    fresh = customer_rows(24, seed=5, first=100)
    old = [row | {"text": f"old {row['text']}"} for row in rows[::4]]
    test, run = write_rows(tmp_path / "later.csv", fresh + old), tmp_path / "run"
    config = changed(config, out=str(run))
    assert "test" not in bertjax.finetune.run(changed(config, test=test, stop_at=4))
    plain = bertjax.finetune.run(config)
    log = read_metrics(run)
    [(result, shown)] = training.finetune(changed(config, test=test), False)
    assert result == plain | {"test": result["test"]} and read_metrics(run) == log
    assert read_results(run)["test"] == json.loads(files.to_json(result["test"]))

    [report] = bertjax.evaluate.run(EvaluateConfig(model=str(run), data=test, mesh="data=1"))
    assert all(report[key] == x for key, x in result["test"].items() if key != "fingerprint")
    held = read_jsonl(run / "held-out.jsonl")
    in_dev = len({row["customer"] for row in held})
    assert (report["n"], report["chose"]["n"], report["trained"]["n"]) == (24, in_dev, 30 - in_dev)
    assert report["trained"]["groups"] == 30 - in_dev and "or share a group with one" in shown
    said = bertjax.load(run, mesh="data=1").predict([row["text"] for row in fresh])
    gold = [row["label"] for row in fresh]
    assert report["accuracy"] == metrics.accuracy_score(gold, [x["label"] for x in said])
    assert "later.csv: 24 unseen examples" in shown.partition("The test set")[2]
    from_table = bertjax.finetune.run(config, test=iter(fresh))["test"]
    assert (from_table["n"], from_table["accuracy"]) == (24, report["accuracy"])

    # The held-out rows name their lines, give the dev scores, and stay out of an export.
    for row in held:
        assert rows[int(row["place"].removeprefix("line ")) - 2].items() <= row.items()
    data = str(run / "held-out.jsonl")
    [again] = bertjax.evaluate.run(EvaluateConfig(model=str(run), data=data, mesh="data=1"))
    assert (again["n"], again["accuracy"]) == (result["n"], result["accuracy"])
    bertjax.export.run(ExportConfig(model=str(run), out=str(tmp_path / "export")))
    exported = b"".join(path.read_bytes() for path in (tmp_path / "export").iterdir())
    assert not any(row["text"].encode() in exported for row in held)


@pytest.mark.parametrize(
    ("settings", "test", "message"),
    [
        ({"test": "missing.csv"}, None, "missing.csv does not exist"),
        ({}, [{"text": "a red cat", "label": "spam"}], "not one of the model's"),
        ({}, [{"text": "a red cat", "label": None}], "has no label"),
        ({}, [("The red cat.", "red")], "none is left to test on"),
        ({"test": "a.csv"}, [("a cat", "red")], "both as a table and as a file"),
        ({"folds": 3}, [("a cat", "red")], "Leave out --folds or --test"),
        ({"folds": 3, "stop_at": 2}, None, "--stop-at pauses one run"),
        ({"folds": 3, "dev": "dev.jsonl"}, None, "dev.jsonl would be ignored"),
        ({"folds": 31}, None, "at least 31 groups"),
    ],
)
def test_what_cannot_work_is_refused_before_training(
    grouped, tmp_path, monkeypatch, settings, test, message
):
    monkeypatch.chdir(Path(grouped[0].train).parent)
    with pytest.raises(UserError, match=message):
        bertjax.finetune.run(changed(grouped[0], out=str(tmp_path / "run"), **settings), test=test)
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def folded(grouped):
    """Three folds, which SIGKILL has interrupted in the second. Only the steps left are trained."""
    config, out, trained = changed(grouped[0], folds=3), Path(grouped[0].out), []
    command = [sys.executable, str(Path(__file__).with_name("killed_folds.py"))]
    killed = subprocess.run(command, input=pickle.dumps(config), capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr.decode()
    assert saved_steps(out / "fold-2") == [4] and not (out / "predictions.csv").exists()
    result = bertjax.finetune.run(config, callbacks=lambda x: trained.append((str(x.out), x.step)))
    left = [(2, step) for step in range(5, 9)] + [(3, step) for step in range(1, 9)]
    assert trained == [(str(out / f"fold-{fold}"), step) for fold, step in left]
    return config, result, splits.cross_validated(result)


def test_after_a_kill_each_row_is_predicted_by_a_model_that_lacked_its_group(grouped, folded):
    (_, rows), (config, result, shown) = grouped, folded
    predicted = read_csv(result["predictions"])
    assert [(x["text"], x["label"], x["group"]) for x in predicted] == [
        tuple(row.values()) for row in rows
    ]
    assert predicted[0]["place"].endswith("tickets.csv, line 2") and result["n"] == 120
    scores = []
    for number, fold in enumerate(result["folds"], 1):
        own = [row for row in predicted if row["fold"] == str(number)]
        others = [row for row in predicted if row["fold"] != str(number)]
        assert not {row["group"] for row in own} & {row["group"] for row in others}
        # What the run has stored of its own data shows that it had none of these.
        run, texts = Path(fold["out"]), {row["text"] for row in own}
        sizes = json.loads((run / "config.json").read_text())["data"]
        dev = read_jsonl(run / "held-out.jsonl")
        assert sizes["train"]["n"] + len(dev) == sum(row["text"] not in texts for row in others)
        assert not {row["customer"] for row in dev} & {row["group"] for row in own}
        assert {row["seen"] for row in own} == {"false"} and not {"trained", "chose"} & fold.keys()
        said = bertjax.load(run, mesh="data=1").predict([row["text"] for row in own])
        assert [float(row["probability_red"]) for row in own] == pytest.approx(
            [each["probabilities"]["red"] for each in said], abs=1e-5
        )
        gold, labels = ([row[name] for row in own] for name in ("label", "predicted_label"))
        scores.append(metrics.accuracy_score(gold, labels))
        assert fold["accuracy"] == pytest.approx(scores[-1])
    assert result["accuracy"] == pytest.approx(np.mean(scores))
    assert result["spread"]["accuracy"] == pytest.approx(np.std(scores, ddof=1))
    assert sum(each["support"] for each in result["per_class"].values()) == 120
    assert f"{np.mean(scores):.4f}" in shown and "3 folds of tickets.csv" in shown

    compared = bertjax.compare.run(CompareConfig(runs=(config.out,), plot=False))
    assert [run["figures"]["test_accuracy"] for run in compared["runs"]] == pytest.approx(scores)
    assert f"a mean of {np.mean(scores):.4f}" in compared["notes"][0]
    assert "test set" in [caveat["about"] for caveat in compared["caveats"]]
    with pytest.raises(UserError, match=r"is a cross-validation.*fold-1"):
        bertjax.load(config.out)


def test_finished_folds_train_nothing_and_refuse_changes(grouped, folded, monkeypatch):
    config, result, _ = folded
    with pytest.raises(UserError, match="holds a bertjax cross-validation"):
        bertjax.finetune.run(changed(config, folds=None))
    monkeypatch.setattr(bertjax.finetune, "_run", None)
    assert bertjax.finetune.run(config) == result
    with pytest.raises(UserError, match="folds was 3, and is now 4"):
        bertjax.finetune.run(changed(config, folds=4))
    with pytest.raises(UserError, match="other train data"):
        bertjax.finetune.run(changed(config, train=None), train=grouped[1][1:])


@pytest.mark.exhaustive
def test_a_kill_changes_no_prediction(folded, tmp_path):
    config, resumed, _ = folded
    result = bertjax.finetune.run(changed(config, out=str(tmp_path)))
    assert read_csv(result["predictions"]) == read_csv(resumed["predictions"])
    assert (result["accuracy"], result["spread"]) == (resumed["accuracy"], resumed["spread"])


def test_more_folds_than_examples_of_one_of_two_classes_are_refused(grouped, tmp_path):
    rows = [{"text": f"cat {n}", "label": "urgent" if n < 3 else "usual"} for n in range(40)]
    config = changed(grouped[0], out=str(tmp_path / "run"), train=None, group_column=None, folds=5)
    with pytest.raises(UserError, match=r"5 folds have no example of .?urgent.*fewer --folds"):
        bertjax.finetune.run(config, train=rows)
    assert not (tmp_path / "run").exists()


def test_a_metric_that_a_fold_lacks_has_no_mean():
    common = {"metric": "f1", "lower_is_better": False, "source": None, "n": 5, "threshold": 0.3}
    reports = [{"f1": 0.2, "auc": 0.9}, {"f1": 0.4, "auc": None}]
    result = folds.summarize([common | each for each in reports])
    assert result["f1"] == pytest.approx(0.3) and list(result["spread"]) == ["f1"]
    assert not {"auc", "threshold"} & result.keys()


@pytest.mark.exhaustive
def test_a_sweep_tests_only_its_best_run_and_is_repeated_in_each_fold(grouped, tmp_path):
    config = changed(grouped[0], out=str(tmp_path / "sweep"), sweep={"seeds": (1, 2)})
    result = bertjax.finetune.run(config, test=customer_rows(24, seed=5, first=100))
    tested = [run for run in tmp_path.glob("sweep/seed-*") if "test" in read_results(run)]
    assert tested == [Path(result["out"])] and result["test"]["n"] == 24
    config = changed(config, out=str(tmp_path / "nested"), folds=2)
    [(nested, shown)] = training.finetune(config, False)
    for fold in nested["folds"]:
        assert fold["best"] == json.loads(Path(fold["out"], "sweep.json").read_text())["best"]
    assert "best run" in shown and bertjax.finetune.run(config) == nested


@pytest.mark.exhaustive
def test_rows_that_the_starting_model_trained_on_are_marked_and_scored_apart(folded, tmp_path):
    config, first, _ = folded
    config = changed(config, model=first["folds"][0]["out"], out=str(tmp_path), train=None, folds=2)
    known = [row for row in read_csv(first["predictions"]) if row["text"] != "the red cat"]
    dev = {row["text"] for row in read_jsonl(Path(config.model, "held-out.jsonl"))}
    old = [x for x in known if x["fold"] != "1" and x["text"] not in dev][:6]
    rows = [{"text": x["text"], "label": x["label"], "customer": x["group"]} for x in old]
    result = bertjax.finetune.run(config, train=rows + customer_rows(60, seed=7, first=100))
    seen = [row["seen"] for row in read_csv(result["predictions"])]
    assert seen == ["true"] * 6 + ["false"] * 60 and result["n"] == 60


@pytest.mark.parametrize(
    ("kind", "column"),
    [
        exhaustive("multilabel", "predicted_labels"),
        exhaustive("regress", "predicted_label"),
        exhaustive("tag", "predicted_tags"),
        exhaustive("span", "predicted_answer"),
        exhaustive("choice", "predicted_label"),
        exhaustive("embed", "cosine"),
        exhaustive("lm", "logprob"),
    ],
)
def test_every_kind_of_task_is_cross_validated_in_a_bucket(
    kind, column, tiny_model, tmp_path, bucket
):
    rows = list(rows_for("classify" if kind == "embed" else kind, 60))
    if kind == "embed":
        rows = [{"anchor": row["text"], "positive": f"new {row['text']}"} for row in rows]
    settings = SHORT | {"task": kind, "train": write_rows(tmp_path / "a.jsonl", rows), "dev": None}
    model = tiny_model("gpt2" if kind == "lm" else "bert")
    config = tuning_config(model, "classify", tmp_path, **settings, folds=2, out=f"{bucket}/run")
    [(result, shown)] = training.finetune(config, False)
    metric, predicted = result["metric"], read_csv(result["predictions"])
    assert result[metric] == pytest.approx(np.mean([fold[metric] for fold in result["folds"]]))
    assert len(predicted) == result["n"] == 60 and column in predicted[0] and metric in shown


@pytest.mark.exhaustive
def test_two_hosts_cross_validate_and_write_one_file(grouped, tmp_path):
    config = changed(grouped[0], out=str(tmp_path / "run"), mesh="data=2", folds=2, steps=2)
    with Job(tmp_path, 2, lambda index: [command_of("finetune", config)]) as job:
        assert job.statuses() == [0, 0], job.logged(0) + job.logged(1)
    result = job.printed(0)[0]
    predicted = read_csv(result["predictions"])
    right = sum(row["label"] == row["predicted_label"] for row in predicted)
    assert len(predicted) == 120
    assert right == pytest.approx(sum(fold["accuracy"] * fold["n"] for fold in result["folds"]))
