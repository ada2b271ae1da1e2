"""One training step and one evaluation step, as pure functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bertjax.config import PretrainConfig
from bertjax.data.batches import Batch
from bertjax.kernels.backend import Backend
from bertjax.kernels.dropout import Noise
from bertjax.tasks.task import Params, Task, run_forward
from bertjax.training import optimizers
from bertjax.training.state import State

Terms = dict[str, Array]


def train_step(
    config: PretrainConfig, task: Task, backend: Backend, state: State, batch: Batch, step: Array
) -> tuple[State, Terms]:
    metrics, gradients = loss_and_gradients(config, task, backend, state.params, batch, step)
    rate = optimizers.learning_rate(config.optimizer, config.steps, step)
    state = State(*optimizers.update(config.optimizer, rate, step, *state, gradients))
    return state, metrics | {"gradient_norm": optax.tree.norm(gradients), "learning_rate": rate}


def loss_and_gradients(
    config: PretrainConfig, task: Task, backend: Backend, params: Params, batch: Batch, step: Array
) -> tuple[Terms, Params]:
    # Dividing by the whole batch's counts makes the micro-batches' results simply add up.
    counts = task.counts(batch)

    def loss(params: Params, micro: Batch) -> tuple[Array, Terms]:
        noise = Noise.for_step(jnp.uint32(config.seed), step, micro.sequence_ids, micro.positions)
        sums = task.sums(run_forward(config.model, task, backend, params, micro, noise))
        terms = {name: sums[name] / jnp.maximum(counts[name], 1) for name in task.loss_weights}
        total = jnp.asarray(sum(task.loss_weights[name] * term for name, term in terms.items()))
        return total, {"loss": total, **terms}

    gradients, terms = _total(lambda micro: jax.grad(loss, has_aux=True)(params, micro), batch)
    return terms, gradients


def evaluation_step(
    config: PretrainConfig, task: Task, backend: Backend, params: Params, batch: Batch
) -> tuple[Terms, Terms]:
    """Every term's sum and count, without dropout. Only these scalars leave the device."""

    def sums(micro: Batch) -> Terms:
        return task.sums(run_forward(config.model, task, backend, params, micro))

    return _total(sums, batch), task.counts(batch)


def _total(function: Callable[[Batch], Any], batch: Batch) -> Any:
    """The sum of a function over the micro-batches."""
    first = jax.tree.map(lambda x: x[0], batch)
    if len(batch.tokens) == 1:
        return function(first)
    traced_once = jax.jit(function)
    zeros = optax.tree.zeros_like(jax.eval_shape(traced_once, first))

    def add(total: Any, micro: Batch) -> tuple[Any, None]:
        return optax.tree.add(total, traced_once(micro)), None

    return jax.lax.scan(add, zeros, batch)[0]
