import jax
import numpy as np
import pytest
from scipy.special import softmax

from bertjax.config.commands import ProbeConfig
from bertjax.probe import report, training
from bertjax.probe.training import TargetArrays, batch_of

pytestmark = pytest.mark.usefixtures("quick_compiles")

LAYERS, FEATURES, PLANTED, TARGETS = 5, 12, 3, 1200
CONFIG = ProbeConfig(steps=150, batch_size=32, width=16, learning_rate=0.01)


@pytest.fixture(scope="module")
def planted():
    """Noise, but for the label at the last piece of each second span, in one layer. The row after
    each span gives the label away in every layer."""
    random = np.random.default_rng(0)
    states = random.normal(size=(TARGETS, 5, LAYERS, FEATURES))
    labels = np.eye(3, dtype=bool)[random.integers(3, size=TARGETS)]
    states[:, 3, PLANTED, :3] += 8 * labels
    states[:, [1, 4], :, 3:6] += 8 * labels[:, None, None]
    spans = 5 * np.arange(TARGETS)[:, None, None] + [[0, 1], [2, 4]]
    return states.reshape(-1, LAYERS, FEATURES).astype(np.float16), spans, labels


def trained(states, spans, labels):
    return training.train(states, TargetArrays(spans[:900], labels[:900], None), CONFIG, "planted")


def test_a_signal_is_found_in_its_layer_and_not_beside_the_spans(planted):
    states, spans, labels = planted
    probes = trained(*planted)
    predicted = training.predict(probes, states, spans[900:], 32)
    counts = report.sentence_counts(predicted, labels[900:], np.arange(300))
    row = report.measures(counts, training.learned_mix(probes))
    assert max(row["cumulative_f1"][:PLANTED]) < 0.4 and min(row["cumulative_f1"][PLANTED:]) > 0.95
    assert row["expected_layer"] == pytest.approx(PLANTED, abs=0.25)
    assert row["centre_of_gravity"] == pytest.approx(PLANTED, abs=0.25)


def test_training_is_blind_outside_the_spans_and_above_each_probe_s_layer(planted):
    states, spans, labels = planted
    other = states.copy()
    other[1::5] = other[4::5] = np.nan
    other[:, 2:] *= -3
    before, after = (trained(each, spans, labels).params for each in (states, other))
    for name in before:
        np.testing.assert_array_equal(before[name][:2], after[name][:2])
    assert np.abs(before["hidden"][2] - after["hidden"][2]).max() > 0.01


def test_it_computes_the_paper_s_probe():
    """Projections, attention over the projected pieces, concatenation and an MLP, written out."""
    random = np.random.default_rng(0)
    states = random.normal(size=(40, 3, 6)).astype(np.float16)
    spans = np.array([[[0, 1], [3, 9]], [[2, 30], [2, 3]], [[39, 40], [8, 11]]])
    shapes = [(3,), (2, 6, 4), (2, 4), (8, 4), (4,), (4, 5), (5,)]
    mix, project, attend, first, first_bias, second, bias = (
        random.normal(size=s) / 2 for s in shapes
    )

    def paper(top, pair):
        mixed = 1.5 * np.einsum("l,nld->nd", softmax(mix[: top + 1]), states[:, : top + 1])
        pieces = [mixed[start:end] @ project[side] for side, (start, end) in enumerate(pair)]
        pooled = [softmax(each @ attend[side]) @ each for side, each in enumerate(pieces)]
        hidden = np.tanh(np.concatenate(pooled) @ first + first_bias)
        return (hidden - hidden.mean()) / np.sqrt(hidden.var() + 1e-5) @ second + bias

    one = {
        "mix": mix,
        "gain": 1.5,
        "hidden_bias": first_bias,
        "output": second,
        "output_bias": bias,
    }
    one["attention"] = np.einsum("sdw,sw->sd", project, attend)
    one["hidden"] = project @ first.reshape(2, 4, 4)
    probes = training.Probes(jax.tree.map(lambda x: np.stack([x] * 3), one), np.zeros((3, 6)))
    ours = training.scores(probes, batch_of(states, spans, room=32), len(spans))
    expected = [[paper(top, pair) for pair in spans] for top in range(3)]
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize(("targets", "steps"), [(10, 200), (25_600, 300), (10**7, 10_000)])
def test_the_default_length_is_three_epochs_within_bounds(targets, steps):
    assert training.steps_for(ProbeConfig(), targets) == steps
