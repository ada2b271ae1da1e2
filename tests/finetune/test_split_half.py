"""The split-half score, against figures that are worked out by hand."""

import numpy as np
import pytest

from bertjax.checkpoints.pretrained import open_pretrained
from bertjax.cli import reports
from bertjax.config import FinetuneConfig, TaskSpec, TokenizerConfig
from bertjax.errors import UserError
from bertjax.finetune.data import read_splits
from bertjax.finetune.dev_scores import DevScorer
from bertjax.finetune.split_half import of_run, of_sweep, why_misleading
from bertjax.inference.predicting import Predictor, encoded
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.kinds import make_task
from bertjax.tasks.labelled import Scored, Setting
from bertjax.tokenizer.loading import find_tokenizer
from bertjax.training.log import Selection

F1 = Selection("f1")


def log_of(first, second):
    return [
        {"step": step, "eval_f1": a * b, "half_1/f1": a, "half_2/f1": b}
        for step, (a, b) in enumerate(zip(first, second, strict=True), 1)
    ]


def test_each_half_is_scored_at_the_step_that_the_other_chose():
    entries = log_of([0.9, 0.5, 0.4, 1.0], [0.2, 0.8, 0.6, 0.7])

    def score(selection):
        return of_run([{"step": 0, "loss": 1.0}, *entries], selection, [1, 3])["f1"]

    assert score(F1) == pytest.approx((0.5 + 3 * 0.7) / 4)
    assert score(Selection("f1", patience=2)) == pytest.approx((0.5 + 3 * 0.2) / 4)
    assert score(Selection("f1", lower_is_better=True)) == pytest.approx((0.9 + 3 * 0.6) / 4)
    assert of_run(entries[2:], F1, [1, 3])["f1"] == 0.7, "halves that agree give the whole's score"
    assert of_run([{"step": 0, "eval_f1": 0.1}, *entries], F1, [1, 3]) is None


def test_thresholds_of_a_few_examples_or_far_from_the_stored_one_give_no_score():
    def reason(support, precision, tuned=("urgent",)):
        whole = {"n": 200, "per_class": {"urgent": {"support": support}}}
        whole["intervals"] = {"precision": [0.09, 0.47]}
        return why_misleading({"precision": precision}, whole, tuned)

    assert "needs 20 examples" in reason(7, 0.3) and "needs 20 examples" in reason(190, 0.3)
    assert "far above" in reason(20, 0.65)
    assert reason(20, 0.3) is None and reason(7, 0.65, ()) is None


def test_the_best_of_many_useless_models_scores_as_chance():
    right = np.random.default_rng(0).random((300, 40, 2, 25)) < 0.5
    accuracies, whole = right.mean(-1), right.mean((-1, -2))
    logs = (
        [entry | {"eval_f1": x} for entry, x in zip(log_of(*each.T), both, strict=True)]
        for each, both in zip(accuracies, whole, strict=True)
    )
    assert whole.max(1).mean() > 0.64
    assert np.mean([of_run(each, F1, [25, 25])["f1"] for each in logs]) == pytest.approx(0.5, 0.03)


def test_each_half_picks_a_sweeps_setting_and_seed_for_the_other():
    def run(first, second):
        return {"split_half": of_run(log_of([first], [second]), F1, [5, 5])}

    settings = [{"a": run(0.9, 0.1), "b": run(0.8, 1.0)}, {"c": run(0.3, 0.6), "d": run(0.2, 0.7)}]
    found = of_sweep(settings, F1)
    assert [half["run"] for half in found["halves"]] == ["d", "a"]
    assert found["f1"] == pytest.approx((0.2 + 0.1) / 2)
    assert of_sweep([*settings, {"old": {}}], F1) is None


def scorer_of(model, spec, train, dev):
    config = FinetuneConfig(task=spec.kind)
    splits = read_splits(config, train, dev)
    tokenizer = find_tokenizer(str(model), TokenizerConfig())
    task = make_task(Setting(spec, open_pretrained(str(model)).model, tokenizer))
    return DevScorer(config, task, None, splits, make_mesh("data=1"))


def test_a_half_is_scored_with_the_other_halfs_threshold(tiny_model, monkeypatch):
    def rows(*contexts):
        return [
            {"question": question, "context": context, "answer": answer}
            for context in contexts
            for question, answer in (("what colour ?", "red"), ("what ?", ""))
        ]

    def read(self, task, items, params):
        """Points at "red". Each context has a threshold of its own that gets both right."""
        for item, one in encoded(task, items):
            logits = np.zeros((len(one.sequences[0].marks), 2))
            logits[1], logits[0, 0] = 1, 10 * ("cat" in item.texts[1]) + 3 * (not item.label)
            yield Scored(item, one, [logits])

    monkeypatch.setattr(Predictor, "read", read)
    spec = TaskSpec(kind="span", length=32, threshold=0.0)
    scorer = scorer_of(tiny_model("bert"), spec, rows("red mat"), rows("red cat", "red dog"))
    entry = {"step": 1} | scorer(None, {})
    found = of_run([entry], F1, [2, 2])
    assert (entry["eval_f1"], found["f1"]) == (0.75, 0.5)
    assert [half["chosen_by"] for half in found["halves"]] == [1, 1]


def test_examples_of_one_class_give_no_roc_auc(tiny_model, monkeypatch):
    def read(self, task, items, params):
        for item, one in encoded(task, items):
            yield Scored(item, one, [np.array([[0.0, 2.0 * (item.label == "yes") - 1]])])

    def scorer(metric, *labels):
        train = [{"text": "a mat", "label": "no"}, {"text": "a cat", "label": "yes"}]
        dev = [{"text": "dog " * (at + 1), "label": x} for at, x in enumerate(labels)]
        spec = TaskSpec(kind="classify", length=32, labels=("no", "yes"), positive="yes")
        made = scorer_of(tiny_model("bert"), spec, train, dev)
        made.selection = Selection(metric, None, False)
        made.check_metric({})
        return made

    monkeypatch.setattr(Predictor, "read", read)
    # The first examples lack the positive class, and so does one half.
    rare = ["no"] * 20 + ["yes"]
    assert scorer("roc_auc", *rare)(None, {})["eval_roc_auc"] == 1
    entry = scorer("accuracy", *rare)(None, {})
    assert [x for name, x in entry.items() if name.endswith("/roc_auc")] == [1]
    assert "eval_roc_auc" not in scorer("accuracy", *rare[:20])(None, {})
    with pytest.raises(UserError, match="roc_auc cannot choose a checkpoint"):
        scorer("roc_auc", *rare[:20])


def test_one_document_is_cut_in_two(tiny_model, monkeypatch):
    def read(self, task, items, params):
        for item, one in encoded(task, items):
            yield Scored(item, one, [np.full(4, -1.0 - item.texts[0].count("dog"))])

    monkeypatch.setattr(Predictor, "read", read)
    train, dev = [{"text": "a mat"}], [{"text": "a cat\na cat\na dog\na dog\n"}]
    scorer = scorer_of(tiny_model("gpt2"), TaskSpec(kind="lm", length=32), train, dev)
    entry = scorer(None, {})
    assert (entry["half_1/loss"], entry["half_2/loss"]) == (1, 3)


def test_a_report_leads_with_the_split_half_score():
    result = {"out": "run", "task": "classify", "data": "dev.csv", "n": 8, "accuracy": 0.75}
    result |= {"metric": "accuracy", "step": 1, "last_step": 2, "split_half": {"accuracy": 0.5}}
    result |= {"trained": {"n": 3, "left_out": True}, "versions": {"bertjax": "1", "jax": "2"}}
    result |= {"source": {"kind": "hub", "revision": "abc"}, "per_class": {"\x1b[2J": {"f1": 1.0}}}
    text = " ".join(reports.finetuned(result).split())
    assert "8 unseen examples split-half whole set accuracy 0.5000 0.7500 3 examples were" in text
    assert text.endswith(r"\x1b[2J 1.0000 bertjax 1, JAX 2, starting model at revision abc")
