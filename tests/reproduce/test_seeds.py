"""Intervals over seeds, and the verdict on two rows' order, against scipy."""

import numpy as np
import pytest
from scipy import stats

from bertjax.reproduce.seeds import contrasts, in_words, of_mean, summary


def cell(row, values, paper=None):
    return {"row": row, "column": "c", "values": list(values), "paper": paper}


@pytest.mark.parametrize("count", [2, 3, 10])
def test_an_interval_is_students(count):
    values = np.random.default_rng(count).normal(80, 2, count)
    wanted = stats.ttest_1samp(values, 0).confidence_interval()
    assert summary(values.tolist())["interval"] == pytest.approx(wanted)
    assert summary([80.0])["interval"] is None


def test_a_mean_of_columns_is_taken_seed_by_seed():
    assert of_mean([[1, 3], [5, 9]]) == [3, 6]
    assert of_mean([[1, 3], [8]]) == [5]


def test_an_order_is_decided_where_welchs_statistic_passes_two():
    draw, verdicts = np.random.default_rng(0), set()
    for _ in range(40):
        a, b = draw.normal(draw.normal(0, 3), 1, 3).tolist(), draw.normal(0, 2, 5).tolist()
        t = stats.ttest_ind(a, b, equal_var=False).statistic
        [found] = contrasts([["a", "b"]], [cell("a", a), cell("b", b)])
        assert found["ours"] / found["standard_error"] == pytest.approx(t)
        wanted = "confirmed" if t > 2 else "reversed" if t < -2 else "not resolved"
        assert found["verdict"] == wanted
        verdicts.add(wanted)
    assert len(verdicts) == 3


@pytest.mark.parametrize(
    ("papers", "first", "verdict"),
    [
        ((2, 1), "a", "confirmed"),
        ((1, 2), "b", "reversed"),
        ((1, None), "a", "confirmed"),
        ((1, 1), "a", "level in the paper"),
    ],
)
def test_the_papers_values_give_the_order(papers, first, verdict):
    cells = [cell("a", [9, 10], papers[0]), cell("b", [1, 2], papers[1])]
    [found] = contrasts([["a", "b"]], cells)
    assert (found["first"], found["verdict"]) == (first, verdict)


def test_one_seed_or_equal_scores_resolve_nothing():
    cells = [cell("a", [90]), cell("b", [5, 5]), cell("c", [5, 5]), cell("d", [])]
    found = contrasts([["a", "b"], ["b", "c"], ["c", "d"]], cells)
    assert [each["verdict"] for each in found] == ["not resolved"] * 2
    assert "in 1 of 2 comparisons, for lack of a second seed" in list(in_words(found))[-1]
