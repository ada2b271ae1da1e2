import numpy as np
import pytest
from sklearn.metrics import label_ranking_average_precision_score

from bertjax.metrics import mean_reciprocal_rank


def test_with_one_right_answer_it_is_scikit_learns_ranking_precision():
    random = np.random.default_rng(0)
    right, merits = (
        np.eye(5, dtype=bool)[random.integers(5, size=40)],
        random.integers(4, size=(40, 5)),
    )
    questions = np.repeat(np.arange(40), 5).astype(str)
    ours = mean_reciprocal_rank(questions, right.ravel(), merits.ravel())
    assert ours == pytest.approx(label_ranking_average_precision_score(right, merits))


def test_the_first_right_answer_counts_and_a_question_without_one_is_zero():
    right, merits = [False, True, True, False], [0.9, 0.8, 0.1, 0.5]
    assert mean_reciprocal_rank(["a", "a", "a", "b"], right, merits) == 0.25
