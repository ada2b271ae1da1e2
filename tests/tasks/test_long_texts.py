"""Texts over the model's context: what is read, how it is pooled, and how steps are laid out."""

import tracemalloc
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.batching.examples import MarkedExamples
from bertjax.config import FinetuneConfig, ModelConfig, Predicting, TaskSpec, TrainingConfig
from bertjax.config.fields import from_record
from bertjax.errors import UserError
from bertjax.finetune.batches import training_batches, training_examples
from bertjax.finetune.model import plan_task, with_class_weights, with_fitted_limits
from bertjax.inference.predicting import as_item, encoded, scored_as, with_settings
from bertjax.labelled.items import Dataset, Item
from bertjax.labelled.subjects import find_subject
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.kinds import KINDS, SCHEMAS
from bertjax.tasks.labelled import Setting
from bertjax.tasks.long_texts import pair_windows, pool
from bertjax.tokenizer import compact
from bertjax.tokenizer.frame import Marked
from tests.tiny_models import task_for

UNCASED, GPT2 = "google-bert/bert-base-uncased", "openai-community/gpt2"


def numbers(start, end):
    """A text with one token for each number, in BERT's and GPT-2's vocabularies."""
    return "".join(f" {number}" for number in range(start, end))


@given(st.integers(0, 400), st.integers(0, 400), st.integers(4, 40))
def test_a_pairs_windows_cover_both_texts_in_linear_room(first, second, room):
    pairs = [
        (range(first)[a], range(second)[b]) for a, b in pair_windows(first, second, room, False)
    ]
    assert {at for a, _ in pairs for at in a} == set(range(first))
    assert {at for _, b in pairs for at in b} == set(range(second))
    assert max(len(a) + len(b) for a, b in pairs) <= room
    assert len(pairs) <= (1 if first + second <= room else 16 * (first + second) / room)


@pytest.mark.parametrize(("name", "gpt"), [(UNCASED, False), (GPT2, True)])
@pytest.mark.parametrize(
    ("kind", "item"),
    [
        ("classify", Item((numbers(0, 200),), "a")),
        ("multilabel", Item((numbers(0, 3), numbers(3, 200)), ("a",))),
        ("regress", Item((numbers(0, 100), numbers(100, 200)), 1.0)),
        ("choice", Item((numbers(0, 90), numbers(90, 140)), 1, choices=("a", numbers(140, 200)))),
        ("span", Item((numbers(0, 100), numbers(100, 200)), ())),
        ("span", Item((numbers(0, 200), ""), ())),
    ],
)
def test_every_token_is_read_and_trained_on(released_tokenizer, name, gpt, kind, item):
    task = task_for(released_tokenizer(name), kind, gpt, length=24, labels=("a", "b"))
    [one] = task.encode([item])
    trained = [each for example in task.examples(item, one) for each in example]
    wanted = set(task.setting.tokenizer.encode(numbers(0, 200)).ids)
    for sequences in (one.sequences, trained):
        assert wanted <= {token for each in sequences for token in each.tokens}
        assert max(len(each.tokens) for each in sequences) <= 24
    assert one.windowed and not one.cut


@pytest.mark.parametrize("kind", ["classify", "choice"])
def test_a_huge_text_is_shared_among_bounded_examples(released_tokenizer, kind):
    task = task_for(released_tokenizer(UNCASED), kind, labels=("a", "b"))
    item = Item(("a b " * 15_000,), {"classify": "a"}.get(kind, 1), choices=("x", "y"))
    [one] = task.encode([item])
    examples = task.examples(item, one)
    assert sum(map(len, examples)) == len(one.sequences)
    assert max(sum(len(each.tokens) for each in example) for example in examples) <= 8192 + 1024
    assert sum(each.weights[0] for example in examples for each in example) == pytest.approx(1)


@pytest.mark.parametrize(("texts", "expected"), [(1, -2.5), (2, 0.5), (0, 0.5)])
def test_one_window_can_lower_a_number_but_not_a_rerankers_score(texts, expected):
    outputs = [np.array([[value]]) for value in (0.5, -3.0, 0.0)]
    assert task_for(None, "regress", texts=texts).predict(None, None, outputs) == {
        "label": expected
    }


def test_one_text_of_a_pair_may_be_empty():
    spec = TaskSpec(kind="classify", texts=2)
    assert as_item(("", "a body"), spec, 1).texts == ("", "a body")
    with pytest.raises(UserError, match="has an empty text"):
        as_item(("", " "), spec, 1)


def test_the_gradient_reaches_every_window_of_its_own_text_alone():
    scores, groups = np.log([[[3.0], [9.0]], [[1.0], [5.0]]]), np.array([[2, 1], [2, 0]])
    first = jax.value_and_grad(lambda x: pool(x, groups).highest_STC[1, 0, 0])
    value, gradient = jax.jit(first)(scores)
    assert value == pytest.approx(np.log(3))
    np.testing.assert_allclose(gradient[..., 0], [[0.75, 0], [0.25, 0]], rtol=1e-6)


def planned(task, texts=("a",), model=None, **settings):
    subject = find_subject(task, SCHEMAS)
    train = Dataset("train", subject.kind, [Item(texts, "a"), Item(texts, "b")], ("a", "b"))
    splits = SimpleNamespace(subject=subject, train=train, dev=[train], is_held_out=False)
    return plan_task(FinetuneConfig(**settings), splits, model or ModelConfig(), (), None)


def test_only_a_given_length_a_benchmark_or_an_old_record_cuts():
    def reading(spec, benchmark=None, **settings):
        spec = with_settings(spec, Predicting(**settings), ModelConfig())
        setting = scored_as(Setting(spec, ModelConfig(), None), benchmark, Dataset("", "", []))
        return setting.spec.length, setting.cuts

    own, imported = planned("classify"), TaskSpec(kind="regress")
    assert reading(own) == reading(imported) == (512, False)
    assert reading(own, length=64) == reading(planned("classify", length=64)) == (64, True)
    assert reading(planned("span", length=64)) == (64, False)

    sst2, benchmark = planned("sst2", length=128), find_subject("sst2", SCHEMAS).benchmark
    assert Setting(sst2, ModelConfig(), None).cuts
    assert (reading(sst2, benchmark), reading(sst2)) == ((128, True), (128, False))
    assert reading(imported, benchmark) == (512, True)
    assert reading(from_record(TaskSpec, {"kind": "classify", "length": 128}, "")) == (128, True)

    gpt = ModelConfig(direction="left", max_positions=1024)
    assert [planned("lm", texts, gpt).length for texts in (("a",), ("a", "b"))] == [512, 1024]


@pytest.mark.parametrize(
    ("spec", "weights", "metric"),
    [
        (TaskSpec(kind="classify", labels=("a", "b")), "balanced", "mcc"),
        (TaskSpec(kind="classify", labels=("a", "b", "c")), "a=3", "macro_f1"),
        (TaskSpec(kind="multilabel", labels=("a", "b")), "balanced", "macro_f1"),
        (TaskSpec(kind="classify", labels=("a", "b"), benchmark="sst2"), "balanced", None),
    ],
)
def test_class_weights_choose_a_metric_that_heeds_rare_classes(spec, weights, metric):
    train = Dataset("train", spec.kind, [Item(("",), label) for label in "aab"])
    assert with_class_weights(spec, (weights,), train).metric == metric


def test_an_outlier_costs_only_its_own_step_and_long_steps_are_split(monkeypatch):
    monkeypatch.setattr("bertjax.batching.batches._WEIGHED_STEPS", 10)
    monkeypatch.setattr("bertjax.batching.batches._SAMPLED_STEPS", 10)

    def shapes(lengths, cut="never"):
        one = np.zeros(1, int)
        examples = MarkedExamples([Marked(np.ones(n, int), one, one)] for n in lengths)
        config = TrainingConfig(batch_size=32, steps=100)
        spec = TaskSpec(kind="classify", cut=cut)
        batches = training_batches(config, examples, spec, make_mesh("data=1"))
        loaded = [batches.load(step) for step in range(len(lengths) // 32)]
        assert sum(each.batch.tokens.sum() for each in loaded) == sum(lengths)
        found = [each.batch.tokens.shape for each in loaded]
        assert np.prod(found[batches.heaviest_step][1:]) == max(np.prod(x[1:]) for x in found)
        return sorted(found)

    assert shapes([32] * 320) == [(1, 8, 128)] * 10
    assert shapes([32] * 319 + [500]) == [(1, 4, 512)] + [(1, 8, 128)] * 9
    assert shapes([512] * 64) == [(4, 8, 512)] * 2
    assert shapes([512] * 64, cut="always") == [(1, 32, 512)] * 2


@pytest.mark.parametrize("name", [UNCASED, GPT2])
def test_a_text_tokenized_in_pieces_has_the_ids_of_the_whole(released_tokenizer, monkeypatch, name):
    monkeypatch.setattr(compact, "PIECE_CHARACTERS", 7)
    texts = [
        "It's  done.\n\n\n  Ça va,\r\nKowalczyk?\t1,000 他住在北京。好，是 \u0301x " * 3,
        "",
        "a",
    ]
    tokenizer = released_tokenizer(name)
    found = [ids.tolist() for ids in compact.token_ids(tokenizer, texts)]
    assert found == [tokenizer.encode(text).ids for text in texts]


def test_a_corpus_takes_a_few_bytes_for_each_token(released_tokenizer, monkeypatch):
    monkeypatch.setattr(compact, "_CHARACTERS_TOGETHER", 1)
    task = task_for(released_tokenizer(GPT2), "lm", gpt=True)
    training_examples(task, Dataset("warm", "lm", [Item(("a",))]))
    train = Dataset("train", "lm", [Item((" word" * 100_000,))])
    tracemalloc.start()
    examples = training_examples(task, train)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert examples.lengths.sum() == 100_001 and peak < 40 * 100_000


def targets(task, item):
    [(_, one)] = encoded(task, [item])
    labels = [label for [each] in task.examples(item, one) for label in each.labels]
    return labels, one.spellings


def test_an_end_of_text_line_ends_a_document(released_tokenizer):
    tokenizer = released_tokenizer(GPT2)
    text = "One\n<|endoftext|>\r\n\n <|endoftext|> \nTwo <|endoftext|>\n<|endoftext|>\n"
    one, two = (tokenizer.encode(each).ids for each in ("One", "Two <|endoftext|>"))
    found = targets(task_for(tokenizer, "lm", gpt=True), Item((text,)))
    assert found == ([*one, 50256, *two, 50256], ("<|endoftext|>",))
    old, _ = targets(task_for(tokenizer, "lm", gpt=True, cut="always"), Item((text,)))
    assert old == [*tokenizer.encode(text).ids, 50256]


def test_a_prompts_last_space_goes_with_its_completion(released_tokenizer):
    tokenizer = released_tokenizer(GPT2)
    labels, _ = targets(task_for(tokenizer, "lm", gpt=True), Item(("Two and two make ", "four")))
    assert labels == [*tokenizer.encode(" four").ids, 50256]


def test_a_long_completion_is_whole_and_a_prompt_past_the_context_stops(released_tokenizer):
    task = task_for(released_tokenizer(GPT2), "lm", gpt=True, length=16)
    fits, over = (Item((numbers(0, n), numbers(0, 50)), place=f"line {n}") for n in (16, 17))
    assert len(targets(task, fits)[0]) == 51
    train = Dataset("train", "lm", [fits, over])
    with pytest.raises(UserError, match=r"1 of the prompts.*line 17.*--length 16"):
        with_fitted_limits(task.setting, FinetuneConfig(), train)
    assert with_fitted_limits(task.setting, FinetuneConfig(length=16), train) == task.setting.spec


@pytest.mark.parametrize(("loss", "is_blamed"), [(0.2, False), (0.9, True)])
def test_a_language_model_must_beat_the_unigrams(released_tokenizer, loss, is_blamed):
    task = task_for(released_tokenizer(GPT2), "lm", gpt=True)
    predictions = [{"logprob": -loss * 10, "tokens": 10, "targets": np.array([7, 8] * 5)}]
    report = task.scores([], predictions)
    assert report["unigrams"]["loss"] == pytest.approx(np.log(9 / 4))
    assert bool(KINDS["lm"].learned_nothing(report, [], predictions)) == is_blamed
