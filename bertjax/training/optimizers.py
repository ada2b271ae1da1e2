"""The optimizers and their schedules. All three keep the same two moments."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bertjax.config import OptimizerConfig

DECAYED = ("kernel", "tokens", "positions", "types")


def learning_rate(config: OptimizerConfig, steps: int, step: Array | int) -> Array:
    """The rate of the update that follows `step` earlier ones. With warm-up, the first is 0."""
    warmup = config.warmup_steps
    progress = (
        step / steps if config.schedule == "bert" else (step - warmup) / max(1, steps - warmup)
    )
    height = (1 + jnp.cos(jnp.pi * progress)) / 2 if config.schedule == "cosine" else 1 - progress
    decayed = config.final_ratio + (1 - config.final_ratio) * height
    return config.learning_rate * jnp.where(step < warmup, step / max(1, warmup), decayed)


def update(
    config: OptimizerConfig, rate: Array, step: Array, params: Any, moments: Any, gradients: Any
) -> tuple[Any, Any]:
    """New parameters and moments. Optax's own state is rebuilt here, so none of it is stored."""
    chain = _chain(config, rate)
    state = optax.tree.set(chain.init(params), count=step, **moments)
    changes, state = chain.update(gradients, state, params)
    return optax.apply_updates(params, changes), {k: optax.tree.get(state, k) for k in moments}


def zero_moments(params: Any) -> dict[str, Any]:
    return {"mu": optax.tree.zeros_like(params), "nu": optax.tree.zeros_like(params)}


def _decays(params: Any) -> Any:
    # By name, since a bias for each head has two dimensions too.
    return jax.tree.map_with_path(lambda path, _: path[-1].key in DECAYED, params)


def _chain(config: OptimizerConfig, rate: Array) -> optax.GradientTransformation:
    adam = _adam_without_correction if config.kind == "bert-adam" else optax.scale_by_adam
    lamb = config.kind == "lamb"
    return optax.chain(
        optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
        adam(config.beta1, config.beta2, config.epsilon),
        optax.add_decayed_weights(config.weight_decay, _decays),
        optax.masked(optax.scale_by_trust_ratio(), _decays) if lamb else optax.identity(),
        optax.scale_by_learning_rate(rate),
    )


def _adam_without_correction(
    beta1: float, beta2: float, epsilon: float
) -> optax.GradientTransformation:
    def step(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        mu = optax.tree.update_moment(gradients, state.mu, beta1, 1)
        nu = optax.tree.update_moment(gradients, state.nu, beta2, 2)
        changes = jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + epsilon), mu, nu)
        return changes, state._replace(mu=mu, nu=nu)

    return optax.GradientTransformation(optax.scale_by_adam().init, step)
