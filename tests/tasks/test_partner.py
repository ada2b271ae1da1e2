"""A left-to-right model with a right-to-left partner."""

import dataclasses

import jax
import numpy as np
import pytest

from bertjax.checkpoints.pretrained import Pretrained, open_pretrained
from bertjax.config import HeadConfig, ModelConfig, TaskSpec
from bertjax.errors import UserError
from bertjax.finetune.model import open_partner, with_partner
from bertjax.kernels.backend import Backend
from bertjax.models.transformer import Transformer
from bertjax.tasks.kinds import make_task
from bertjax.tasks.labelled import Setting
from bertjax.tasks.task import init_params
from bertjax.tasks.tuning import Tuning

pytestmark = pytest.mark.usefixtures("quick_compiles")

LEFT = ModelConfig(layers=1, hidden=8, heads=2, vocab_size=20, direction="left", init_std=0.5)
RIGHT = dataclasses.replace(LEFT, direction="right")


def tuning(kind):
    spec = TaskSpec(kind=kind, labels=("a", "b"), head=HeadConfig(partner="other"))
    return Tuning(make_task(Setting(spec, LEFT, None)))


def test_the_head_reads_what_each_model_alone_makes_of_each_sequence():
    heads = tuning("tag").heads(LEFT, Backend())
    params = jax.jit(lambda key: init_params(LEFT, heads, key))(jax.random.key(0))
    rows = np.array([[3, 4, 5, 6, 7, 8], [0, 1, 2] * 2, [0] * 6, [1, 1, 1, 2, 2, 2]])[:, None]

    @jax.jit
    def results(params):
        left, right = ({"params": p} for p in (params["encoder"], params["heads"]["partner"]))
        states = Transformer(LEFT).apply(left, *rows, keep_states=True).states
        joined = [tuning(k).features(params, Backend(), states, rows) for k in ("tag", "classify")]
        apart = rows[0].reshape(2, 3)
        return (
            joined,
            Transformer(LEFT).apply(left, apart)[0],
            Transformer(RIGHT).apply(right, apart)[0],
        )

    (by_token, pooled), left, right = jax.device_get(results(params))
    np.testing.assert_allclose(
        by_token.reshape(2, 3, 16), np.concatenate([left, right], -1), atol=1e-5
    )
    np.testing.assert_allclose(
        pooled[0, [2, 5]], np.concatenate([left[:, -1], right[:, 0]], -1), atol=1e-5
    )


def test_each_tower_gets_its_own_weights():
    def filled(value):
        return Pretrained(LEFT, lambda like: [], lambda like: jax.tree.map(lambda _: value, like))

    like = {"encoder": {"w": 0}, "heads": {"partner": {"w": 0}, "classifier": {"w": 0}}}
    loaded = with_partner(filled(1), filled(2)).load_stored(like)
    assert loaded == {"encoder": {"w": 1}, "heads": {"partner": {"w": 2}}}


def test_a_partner_that_reads_the_same_way_is_refused(tiny_model):
    name = str(tiny_model("gpt2"))
    with pytest.raises(UserError, match="direction left, and needs right"):
        open_partner(name, open_pretrained(name).model, "")
