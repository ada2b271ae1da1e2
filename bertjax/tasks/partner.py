"""A right-to-left transformer beside a left-to-right one, with their states joined as in ELMo."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bertjax.config import ModelConfig
from bertjax.kernels.backend import Backend
from bertjax.kernels.dropout import Noise
from bertjax.models.transformer import Transformer


class Partner(Transformer):
    @nn.nowrap
    def sample_inputs(self) -> tuple[Array]:
        return (jnp.zeros((1, 1), jnp.int32),)


def partner_of(model: ModelConfig, backend: Backend) -> Partner:
    return Partner(dataclasses.replace(model, direction="right"), backend)


def joined_states(
    partner: Partner,
    params: Any,
    states: Sequence[Array],
    rows: Sequence[Array],
    noise: Noise | None,
    summed_up: bool,
) -> list[Array]:
    """Each layer's states beside the partner's. Only at a sequence's first token has the partner
    read all of it, so with `summed_up` that state stands at every position."""
    output: Any = partner.apply({"params": params}, *rows, noise=noise, keep_states=True)
    first_RL1 = (jnp.arange(rows[1].shape[1]) - rows[1])[..., None]
    theirs = [jnp.take_along_axis(x, first_RL1, 1) if summed_up else x for x in output.states]
    return [jnp.concatenate(pair, -1) for pair in zip(states, theirs, strict=True)]
