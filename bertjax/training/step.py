"""One training step and one evaluation step, as pure functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bertjax.batching.batches import Batch
from bertjax.config import TrainingConfig
from bertjax.kernels.backend import Backend
from bertjax.tasks.task import Objective, Params, run_forward
from bertjax.training import optimizers
from bertjax.training.state import State, split_frozen, with_frozen

Terms = dict[str, Array]


def train_step(
    config: TrainingConfig,
    task: Objective,
    backend: Backend,
    state: State,
    batch: Batch,
    step: Array,
) -> tuple[State, Terms]:
    """Returns the state after one update, and the step's metrics."""
    trained, frozen = split_frozen(state.params, state.frozen)
    metrics, gradients = loss_and_gradients(config, task, backend, trained, batch, step, frozen)
    rate = optimizers.learning_rate(config.optimizer, config.steps, step)
    with jax.named_scope("optimizer"):
        extra = {"step": step, "value": metrics["loss"]}
        trained, optimizer = optimizers.update(
            config.optimizer, rate, trained, state.optimizer, gradients, **extra
        )
        metrics |= {"gradient_norm": optax.tree.norm(gradients), "learning_rate": rate}
    return State(with_frozen(trained, frozen), optimizer, state.frozen), metrics


def train_steps(
    config: TrainingConfig,
    task: Objective,
    backend: Backend,
    state: State,
    batches: Batch,
    steps: Array,
) -> tuple[State, Terms]:
    """Runs several steps in one program. Their batches are stacked, and so are their metrics."""

    def one(state: State, scanned: tuple[Batch, Array]) -> tuple[State, Terms]:
        return train_step(config, task, backend, state, *scanned)

    return jax.lax.scan(one, state, (batches, steps))


def loss_and_gradients(
    config: TrainingConfig,
    task: Objective,
    backend: Backend,
    params: Params,
    batch: Batch,
    step: Array,
    frozen: Params | None = None,
) -> tuple[Terms, Params]:
    """Returns the loss with its terms, and the gradients, both summed over the micro-batches."""
    # Dividing by the whole batch's counts makes the micro-batches' results simply add up.
    counts = task.counts(batch)

    def loss(params: Params, micro: Batch) -> tuple[Array, Terms]:
        whole, seed = with_frozen(params, frozen or {}), jnp.uint32(config.seed)
        forward = run_forward(config.model, task, backend, whole, micro, (seed, step))
        with jax.named_scope("heads"):
            sums = task.sums(forward)
        terms = {k: sums[k] / jnp.where(counts[k] > 0, counts[k], 1) for k in task.loss_weights}
        total = jnp.asarray(sum(task.loss_weights[name] * term for name, term in terms.items()))
        return total, {"loss": total, **terms}

    gradients, terms = _total(lambda micro: jax.grad(loss, has_aux=True)(params, micro), batch)
    return terms, gradients


def evaluation_step(
    config: TrainingConfig, task: Objective, backend: Backend, params: Params, batch: Batch
) -> tuple[Terms, Terms]:
    """Returns each term's sum and count, without dropout. Only these scalars leave the device."""

    def sums(micro: Batch) -> Terms:
        return task.sums(run_forward(config.model, task, backend, params, micro))

    return _total(sums, batch), task.counts(batch)


def _total(function: Callable[[Batch], Any], batch: Batch) -> Any:
    """Returns the sum of a function over the micro-batches."""
    first = jax.tree.map(lambda x: x[0], batch)
    if len(batch.tokens) == 1:
        return function(first)
    traced_once = jax.jit(function)
    zeros = optax.tree.zeros_like(jax.eval_shape(traced_once, first))

    def add(total: Any, micro: Batch) -> tuple[Any, None]:
        return optax.tree.add(total, traced_once(micro)), None

    return jax.lax.scan(add, zeros, batch)[0]
