"""ROUGE, BLEU and CoQA's F1, against arithmetic done by hand."""

import math

import pytest

from bertjax.metrics import bleu_scores, coqa_scores, rouge_scores


def test_rouge_stems_words_and_matches_sentences_in_any_order():
    scores = rouge_scores(["cats sat\ndogs ran"], ["Dog ran.\nCat sat."])
    expected = {"rouge_1": 1, "rouge_2": 2 / 3, "rouge_l": 1, "rouge_average": 8 / 9}
    assert scores == pytest.approx(expected)


def test_bleu_is_a_fraction_with_a_brevity_penalty():
    bleu = bleu_scores(["a b c d e f"], ["a b c d x"])["bleu"]
    assert bleu == pytest.approx(math.exp(1 - 6 / 5) * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)


def test_coqa_leaves_out_each_answer_in_turn():
    assert coqa_scores([["red", "blue"]], ["Red."]) == {"f1": 0.5, "exact_match": 0.5}
    assert coqa_scores([["red mat"]], ["the mat"])["f1"] == pytest.approx(2 / 3)
    assert coqa_scores([["A"]], [""])["f1"] == 1
