"""The scores of generated completions, and the tutorial of docs/own-completions.md."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

import bertjax
from bertjax.config import EvaluateConfig
from bertjax.errors import UserError
from bertjax.evaluate.completions import completion_scores
from tests.compatibility.test_documented_examples import follow  # noqa: F401
from tests.manual import commands, current
from tests.tiny_models import COLOURS, FILLERS, write_rows

pytestmark = pytest.mark.usefixtures("quick_compiles")

GOOGLE = RougeScorer(["rouge1", "rouge2", "rougeLsum"], use_stemmer=True)
ENGLISH = ["The", "cats", "cat", "isn't", "running,", "runs", "3.5", "e-mail", "a_b", "\n", "?"]


def texts_of(pieces, joint):
    return st.lists(st.sampled_from(pieces), max_size=12).map(joint.join)


def rouge(scores):
    return [scores[name] for name in ("rouge_1", "rouge_2", "rouge_l")]


def googles(reference, completion):
    return [each.fmeasure for each in GOOGLE.score(reference, completion).values()]


@given(texts_of(ENGLISH, " "), texts_of(ENGLISH, " "))
def test_english_gets_google_s_rouge(reference, completion):
    assert rouge(completion_scores(reference, completion)) == googles(reference, completion)


@given(texts_of("我们爱北京猫の，。", ""), texts_of("我们爱北京猫の，。", ""))
def test_chinese_gets_the_rouge_of_its_characters(reference, completion):
    def numbered(text):
        return " ".join(str(ord(character)) for character in text if character.isalpha())

    expected = googles(numbered(reference), numbered(completion))
    assert rouge(completion_scores(reference, completion)) == expected


@pytest.mark.parametrize(
    ("reference", "completion", "exact", "rouge_1"),
    [
        (" caf\u00e9\n", "cafe\u0301", 1, 1),
        ("Paris", "paris.", 0, 1),
        ("-5", "5", 0, 1),
        ("für", "f r", 0, 0),
        ("Привет мир", "привет", 0, 2 / 3),
        ("नमस्ते दुनिया", "नमस्ते", 0, 2 / 3),
        ("用GPU训练", "GPU 训", 0, 2 / 3),
    ],
)
def test_words_keep_their_accents_and_a_match_is_strict(reference, completion, exact, rouge_1):
    scores = completion_scores(reference, completion)
    assert (scores["exact_match"], scores["rouge_1"]) == (exact, pytest.approx(rouge_1))


def pairs(count, seed):
    """Every completion is the same, which is all that a tiny model learns in a few steps."""
    random = np.random.default_rng(seed)
    for number in range(count):
        yield {
            "id": number,
            "instruction": " ".join(random.choice(FILLERS, 4)),
            "input": COLOURS[number % 3],
            "output": "the red cat",
        }


def rows_of(name):
    with open(name, newline="") as file:
        return list(csv.DictReader(file))


def test_from_pairs_to_completions_and_their_score(follow, caplog):  # noqa: F811
    write_rows(Path("pairs.csv"), pairs(120, 0))
    test = list(pairs(9, 1))
    test[0]["output"], test[1]["instruction"] = "the old road", "cat " * 40
    write_rows(Path("test.csv"), test)
    blocks = current("own-completions.md")
    steps = [s for b in blocks for s in ([b.code] if b.language == "python" else commands(b))]
    steps[1] += ["--epochs", "16", "--batch-size", "16", "--evaluation.every", "1000"]
    # The tiny model's context holds no sentence that is spelled letter by letter.
    steps[-1] = (
        steps[-1].replace("Write a subject line.", "a").replace("Where is my refund?", "red")
    )
    (before, _, summary, after), names = follow(steps)
    written = rows_of("completions.csv")
    assert [list(row.values())[:4] for row in written] == [[*map(str, x.values())] for x in test]
    assert (
        summary["errors"] == after["generated"]["failed"] == 1 and "line 3" in written[1]["error"]
    )
    exact = [row["completion"] == row["output"] for row in written]
    assert before["exact_match"] == 0 and after["exact_match"] == np.mean(exact) == 7 / 9
    expected = np.mean([googles(row["output"], row["completion"]) for row in written], 0)
    assert rouge(after) == pytest.approx(expected) and after["perplexity"] < before["perplexity"]
    low, high = after["intervals"]["exact_match"]
    assert 0.3 < low < 7 / 9 < high < 1
    assert after["baselines"]["exact_match"] == 8 / 9 and '"the red cat"' in after["baseline"]
    mistakes = [(row["id"], row["generated"]) for row in rows_of("mistakes.csv")]
    assert mistakes == [("1", ""), ("0", "the red cat")]
    assert names["written"].prompt == "a\nred\nAnswer: "

    assert "Give a shorter prompt" in caplog.text and "--window" not in caplog.text

    # The released model gets the run's prompts, as it did in the first step.
    base = json.loads(Path("runs/writer/config.json").read_text())["config"]["model"]
    given = {"task": "lm", "data": "test.csv", "completions": False, "mesh": "data=1"}
    both = bertjax.evaluate.run(EvaluateConfig(model=base, other_models=("runs/writer",), **given))
    assert both[0]["loss"] == pytest.approx(before["loss"], rel=1e-4)
    assert "different texts" not in caplog.text

    bertjax.export.run(bertjax.config.ExportConfig(model="runs/writer", out="my-writer"))
    assert bertjax.load("my-writer")._read_as == bertjax.load("runs/writer")._read_as
    assert r"`{instruction}\n{input}\nAnswer: `" in Path("my-writer/README.md").read_text()


def test_the_settings_of_completions_are_refused_without_any(tiny_model, tmp_path):
    (path := tmp_path / "dev.jsonl").write_text(json.dumps({"prompt": "a", "completion": " cat"}))
    given = {"model": str(tiny_model("gpt2")), "task": "lm", "mesh": "data=1", "completions": False}
    [report] = bertjax.evaluate.run(EvaluateConfig(data=str(path), **given))
    assert "perplexity" in report and "exact_match" not in report
    with pytest.raises(UserError, match="--max-new-tokens is for a task that generates"):
        bertjax.evaluate.run(EvaluateConfig(data=str(path), max_new_tokens=3, **given))
    with pytest.raises(UserError, match="--completions is for a task that generates"):
        bertjax.evaluate.run(EvaluateConfig(**given | {"completions": True}), data=["a cat sat"])
