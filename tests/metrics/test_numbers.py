import pytest

from bertjax.metrics import number_scores


def test_scores_by_hand_with_tied_ranks():
    expected = {"pearson": 6 / (2 * 24.75) ** 0.5, "spearman": 3.75 / 4.5, "mse": 4.25, "mae": 1.25}
    assert number_scores([1, 2, 2, 3], [1, 1, 2, 7]) == pytest.approx(expected)


@pytest.mark.parametrize("gold, predicted", [([1, 2], [3, 3]), ([2, 2], [1, 3]), ([1], [2])])
def test_an_undefined_correlation_is_zero_with_a_warning(gold, predicted, caplog):
    scores = number_scores(gold, predicted)
    assert scores["pearson"] == scores["spearman"] == 0.0
    assert "Correlations" in caplog.text


def test_a_prediction_that_is_not_finite_is_refused():
    with pytest.raises(ValueError):
        number_scores([1, 2], [1, float("nan")])
