"""The training state: created, loaded and restored already sharded."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from bertjax.checkpoints import steps
from bertjax.checkpoints.pretrained import Pretrained
from bertjax.config import ModelConfig
from bertjax.kernels.backend import Backend
from bertjax.tasks.task import Params, Task, abstract_params, init_params
from bertjax.training.optimizers import zero_moments

log = logging.getLogger(__name__)


class State(NamedTuple):
    """Always float32, with one entry for each layer and the true vocabulary."""

    params: Params
    moments: dict[str, Params]


def abstract_state(model: ModelConfig, task: Task, mesh: Mesh) -> State:
    params = abstract_params(model, task.heads(model, Backend()), mesh)
    return State(params, {"mu": params, "nu": params})


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, tree)


def new_state(
    model: ModelConfig, task: Task, like: State, seed: int, pretrained: Pretrained | None = None
) -> State:
    heads = task.heads(model, Backend())

    def random(select: Any) -> Any:
        shardings = shardings_of(select(like.params))
        make = jax.jit(lambda key: select(init_params(model, heads, key)), out_shardings=shardings)
        return make(jax.random.key(seed))

    if pretrained is None:
        params = random(lambda tree: tree)
    else:
        params = pretrained.load_stored(like.params)
        if fresh := [name for name in heads if name not in params["heads"]]:
            log.warning(
                f"The initial model lacks these heads, which start random: {', '.join(fresh)}."
            )
            params["heads"] |= random(lambda tree: {name: tree["heads"][name] for name in fresh})
    moments = jax.jit(zero_moments, out_shardings=shardings_of(like.moments))(params)
    return State(params, moments)


def restore_state(run: Path, step: int, like: State) -> State:
    return State(
        steps.restore(run, step, "params", like.params),
        steps.restore(run, step, "optimizer", like.moments),
    )


@jax.jit
def is_finite(state: State) -> jax.Array:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(state)]).all()
