import numpy as np
import pytest
from sklearn.metrics import f1_score

from bertjax.probe import report
from bertjax.probe.report import draw


def figures(percentages, weights):
    """Of ten alike sentences."""
    counts = np.array([[percentages, [100] * len(percentages)]] * 10)
    return report.measures(counts, np.array(weights))


def test_figures_worked_by_hand():
    row = figures([50, 70, 80, 80], [0.25] * 4)
    assert (row["f1_layer0"], row["f1"]) == (0.5, 0.8)
    assert row["differential_f1"] == pytest.approx([0.2, 0.1, 0])
    assert row["expected_layer"] == pytest.approx(4 / 3)
    assert (row["centre_of_gravity"], row["mixing_kl"]) == (1.5, 0)
    assert row["differential_kl"] == pytest.approx(2 / 3 * np.log(2))

    row = figures([50, 70, 60, 80], [0, 0, 1.0, 0])
    assert row["expected_layer"] == pytest.approx((20 - 2 * 10 + 3 * 20) / 30)
    assert row["differential_kl"] == pytest.approx(np.log(1.5))
    assert (row["centre_of_gravity"], row["mixing_kl"]) == pytest.approx((2, np.log(4)))


def test_without_a_gain_the_expected_layer_is_undefined_and_is_still_drawn():
    rows = [figures(f1, [0.2, 0.3, 0.5]) for f1 in ([70, 70, 70], [70, 90, 70], [70, 90, 60])]
    for row in rows:
        assert row["expected_layer"] is row["expected_layer_low"] is row["differential_kl"] is None
    assert draw([rows[0] | {"task": r"$\no$"}], "model").startswith(b"\x89PNG")


def test_f1_is_scikit_learn_s_micro_average():
    random = np.random.default_rng(0)
    wanted, predicted = random.random((50, 6)) < 0.3, random.random((3, 50, 6)) < 0.4
    counts = report.sentence_counts(predicted, wanted, np.sort(random.integers(9, size=50)))
    expected = [f1_score(wanted, each, average="micro") for each in predicted]
    assert report.micro_f1(counts) == pytest.approx(expected)


def test_the_interval_is_the_binomial_one_and_needs_a_sure_gain():
    # Half of 400 sentences come right in layer 1, and the rest in layer 2.
    counts = np.array([[[0, 2, 2], [2, 2, 2]], [[0, 0, 2], [2, 2, 2]]] * 200)
    reach = 1.96 * 0.5 / 20
    interval = report.expected_layer_interval(counts)
    assert interval == pytest.approx((1.5 - reach, 1.5 + reach), abs=0.008)
    gains_and_losses = np.array([[[0, 2], [2, 2]]] * 21 + [[[2, 0], [2, 2]]] * 20)
    assert report.expected_layer_interval(gains_and_losses) == (None, None)
