"""The training state: created, loaded and restored already sharded."""

import logging
import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from bertjax.checkpoints import steps
from bertjax.checkpoints.pretrained import Pretrained
from bertjax.config import ModelConfig
from bertjax.errors import UserError
from bertjax.kernels import compiler
from bertjax.kernels.backend import Backend
from bertjax.sharding.hosts import gather, on_leader
from bertjax.tasks.task import Objective, Params, abstract_params, init_params
from bertjax.training.optimizers import zero_moments

log = logging.getLogger(__name__)

# MERGED: How much memory a device has, and whether the training state fits it.


def bytes_per_device(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def least_memory(mesh: Mesh) -> int | None:
    """The bytes of the smallest device of any host. All hosts must ask."""
    return min(filter(None, gather(compiler.memory_limit(mesh.local_devices[0]))), default=None)


def check_room(like: Any) -> None:
    mesh = jax.tree.leaves(like)[0].sharding.mesh
    limit = least_memory(mesh) or min(gather(_machine_memory()))
    if limit and (size := bytes_per_device(like)) > limit:
        raise UserError(
            f"The weights and the optimizer's moments alone need {size / 2**30:,.2f} GiB of a "
            f"device's {limit / 2**30:,.2f} GiB. Share them out among the devices, as with "
            "--mesh fsdp=8, which does not change the result, or train a smaller model."
        )


def _machine_memory() -> int:
    """0 where the system does not tell."""
    if "SC_PHYS_PAGES" not in getattr(os, "sysconf_names", ()):
        return 0
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class State(NamedTuple):
    """Always float32, with one entry for each layer and the true vocabulary."""

    params: Params
    moments: dict[str, Params]
    """A part of the encoder that has none is frozen."""


def abstract_state(
    model: ModelConfig, task: Objective, mesh: Mesh, frozen: Collection[str] = ()
) -> State:
    params = abstract_params(model, task.heads(model, Backend()), mesh)
    trained = params | {"encoder": {k: v for k, v in params["encoder"].items() if k not in frozen}}
    return State(params, {"mu": trained, "nu": trained})


def split_frozen(state: State) -> tuple[Params, Params]:
    """The parameters that are trained, and the parts of the encoder that are not."""
    encoder, moving = state.params["encoder"], state.moments["mu"]["encoder"]
    trained = state.params | {"encoder": {name: encoder[name] for name in moving}}
    return trained, {name: part for name, part in encoder.items() if name not in moving}


def with_frozen(trained: Params, frozen: Params) -> Params:
    return trained | {"encoder": trained["encoder"] | frozen}


def describe(like: State, mesh: Mesh) -> None:
    count, frozen = (
        sum(x.size for x in jax.tree.leaves(t)) for t in (like.params, split_frozen(like)[1])
    )
    axes = ",".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    log.info(
        f"{count:,} parameters{f', {frozen:,} of them frozen,' if frozen else ''} on {mesh.size} x "
        f"{mesh.devices.flat[0].device_kind} ({axes})."
    )
    if mesh.size < jax.device_count():
        log.warning(f"The mesh uses only {mesh.size} of the {jax.device_count()} devices.")


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, tree)


def new_state(
    model: ModelConfig,
    task: Objective,
    like: State,
    seed: int,
    pretrained: Pretrained | None = None,
) -> State:
    check_room(like)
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
                f"The initial model lacks these heads, which start random: {', '.join(fresh)}. "
                "That is expected for a new task."
            )
            params["heads"] |= random(lambda tree: {name: tree["heads"][name] for name in fresh})
    zeros = jax.jit(zero_moments, out_shardings=shardings_of(like.moments))
    return State(params, zeros(split_frozen(State(params, like.moments))[0]))


def latest_state(run: Path, like: State) -> tuple[int, State]:
    """Later checkpoints that are damaged are moved aside, once an earlier one has been read."""
    on_leader(lambda: steps.complete_merges(run))
    saved = on_leader(lambda: steps.saved_steps(run))
    step, state = steps.first_whole(saved[::-1], lambda step: restore_state(run, step, like))
    on_leader(lambda: steps.set_aside(run, [later for later in saved if later > step]))
    return step, state


def restore_state(run: Path, step: int, like: State) -> State:
    check_room(like)
    return State(
        steps.restore(run, step, "params", like.params),
        steps.restore(run, step, "optimizer", like.moments),
    )


@jax.jit
def is_finite(state: State) -> jax.Array:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(state)]).all()
