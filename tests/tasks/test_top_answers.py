import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import bertjax
from bertjax.config import EvaluateConfig, PredictConfig, TokenizerConfig
from bertjax.errors import UserError
from bertjax.labelled.items import Item
from bertjax.tasks.span import with_top_answers
from bertjax.tokenizer.loading import find_tokenizer
from tests import oracle
from tests.tiny_models import WORDS, task_for, write_rows


@functools.cache
def tokenizer_of(tiny_model):
    return find_tokenizer(str(tiny_model("bert")), TokenizerConfig())


def best_distinct(context, scored, count):
    """Takes the score, first word and last word of every span."""
    words, kept = context.split(), {}
    for _, first, last in sorted(scored, reverse=True):
        answer = words[first : last + 1]
        same = tuple(word.lower() for word in answer if word not in ("a", "the", "?"))
        kept.setdefault(same, (" ".join(answer), len(" ".join([*words[:first], ""]))))
    return list(kept.values())[:count]


@given(st.integers(0, 2**32), st.integers(1, 40), st.integers(1, 3), st.integers(1, 30))
def test_the_answers_are_the_best_of_all_windows(tiny_model, seed, size, longest, count):
    random, tokenizer = np.random.default_rng(seed), tokenizer_of(tiny_model)
    context = " ".join(random.choice(["cat", "Cat", "dog", "red", "the", "?"], size))
    plain = task_for(tokenizer, "span", length=16, answer_length=longest, threshold=0.0)
    item, logits, null = Item(("what", context)), random.normal(size=(size, 2)), [[1.5, 1.5]]
    [encoded] = plain.encode([item])
    outputs = [np.concatenate([null, logits[w.start : w.end]]) for w in encoded.detail.windows]
    found = with_top_answers(plain, count).predict(item, encoded, outputs)
    spans = [(a, b) for a in range(size) for b in range(a, min(size, a + longest))]
    expected = best_distinct(
        context, [(logits[a, 0] + logits[b, 1], a, b) for a, b in spans], count
    )
    assert [(each["answer"], each["start"]) for each in found.pop("top_answers")] == expected
    assert found == plain.predict(item, encoded, outputs)


def test_a_file_s_answers_are_those_of_transformers_logits(tiny_model, tmp_path, quick_compiles):
    folder = shutil.copytree(tiny_model("bert"), tmp_path / "reader")
    reader = oracle.random_model("bert", len(WORDS) + 5, architecture="BertForQuestionAnswering")
    reader.save_pretrained(folder)
    row = {"question": "what colour ?", "context": "the red cat sat by a red road"}
    inputs = transformers.BertTokenizer.from_pretrained(folder)(*row.values(), return_tensors="pt")
    with torch.no_grad():
        # [CLS], which stands for no answer, and the context's eight words.
        start, end = (x[0, [0, *range(5, 13)]].softmax(0)[1:] for x in reader(**inputs).values())
    spans = [(float(start[a] * end[b]), a, b) for a in range(8) for b in range(a, 8)]
    source, out = write_rows(tmp_path / "in.csv", [row]), tmp_path / "out.jsonl"
    settings = {"model": str(folder), "mesh": "data=1", "top_k": 4}
    bertjax.predict.run(PredictConfig(input=source, out=str(out), **settings))
    found = json.loads(out.read_text())["top_answers"]
    assert [(x["answer"], x["start"]) for x in found] == best_distinct(row["context"], spans, 4)
    assert found[0]["probability"] == pytest.approx(max(spans)[0], rel=1e-4)
    assert all(row["context"][x["start"] : x["end"]] == x["answer"] for x in found)


def test_other_tasks_and_evaluate_refuse_the_flag(tiny_model):
    with pytest.raises(UserError, match="--top-k is for span, and this task is regress"):
        with_top_answers(task_for(tokenizer_of(tiny_model), "regress"), 2)
    with pytest.raises(UserError, match="--top-k lists answers for predict"):
        EvaluateConfig(top_k=2)
