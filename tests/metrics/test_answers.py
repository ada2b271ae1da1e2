import gzip
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertjax.labelled.squad import read_squad
from bertjax.metrics import answer_scores, best_threshold


@pytest.mark.parametrize(
    "dev, answers, published",
    [
        ("dev-v1.1", "bert-ensemble.dev-v1.1", (86.21, 92.20)),
        ("dev-v2.0.rebuilt", "bert-single.dev-v2.0", (78.74, 81.78)),
    ],
)
def test_the_leaderboard_s_answers_give_its_scores(dev, answers, published, data_path):
    items = read_squad(str(data_path(f"squad/{dev}.json.gz"))).items
    by_id = json.loads(
        gzip.decompress(data_path(f"squad/predictions/{answers}.json.gz").read_bytes())
    )
    gold = [[answer.text for answer in item.label] for item in items]
    scores = answer_scores(gold, [by_id[item.id] for item in items])
    assert (round(100 * scores["exact_match"], 2), round(100 * scores["f1"], 2)) == published


def test_scores_by_hand():
    gold = [["The Old Bridge", "bridge"], ["red red car"], [], []]
    scores = answer_scores(gold, ["old  bridge!", "red bus", "", "Oslo"])
    assert scores["has_answer"] == {"exact_match": 0.5, "f1": 0.7, "support": 2}
    assert scores["no_answer"] == {"exact_match": 0.5, "f1": 0.5, "support": 2}
    assert (scores["exact_match"], scores["f1"]) == (0.5, 0.6)


def test_the_two_scripts_differ_on_answers_that_normalise_to_nothing():
    assert answer_scores([["."]], ["the"]) == {"exact_match": 1.0, "f1": 0.0}
    assert answer_scores([["."]], ["the"], "squad2") == {"exact_match": 1.0, "f1": 1.0}
    assert answer_scores([[".", "Oslo"]], [""])["exact_match"] == 1.0
    assert answer_scores([[".", "Oslo"]], [""], "squad2")["exact_match"] == 0.0


def test_the_mixed_rule_counts_han_characters():
    assert answer_scores([["北京大学"]], ["《北京》"])["f1"] == 0.0
    assert answer_scores([["北京大学"]], ["《北京》"], "mixed")["f1"] == pytest.approx(2 / 3)
    assert answer_scores([["308分"]], ["308 分。"], "mixed")["exact_match"] == 1.0


MARGINS = [-1e30, -2.0, 0.0, 1.0, math.nextafter(1.0, 2), 3.0, 1e30, math.inf]
QUESTION = st.tuples(
    st.sampled_from([[], ["x y"]]), st.sampled_from(["x y", "x", "z", ""]), st.sampled_from(MARGINS)
)


@settings(max_examples=200)
@given(st.lists(QUESTION, min_size=1, max_size=8))
def test_no_threshold_beats_the_best(questions):
    gold, predicted, margins = zip(*questions, strict=True)

    def f1(threshold):
        return answer_scores(gold, ["" if m > threshold else p for _, p, m in questions])["f1"]

    best = best_threshold(gold, predicted, margins)
    assert math.isfinite(best)
    assert f1(best) == pytest.approx(max(map(f1, [-1e31, *MARGINS[:-1]])))


def test_the_threshold_lies_between_margins():
    assert best_threshold([["x"], []], ["x", "y"], [-5.0, -1.0]) == -3.0
