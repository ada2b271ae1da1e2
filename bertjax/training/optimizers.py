"""The optimizers, the learning-rate schedule, and the update that applies them.

An optimizer is a function from the config and this step's learning rate to an Optax
transformation, with a line in `config.training.OPTIMIZERS`.
"""

import pkgutil
import re
from fractions import Fraction
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from bertjax.config.training import OPTIMIZERS, OptimizerConfig
from bertjax.errors import UserError
from bertjax.kernels.backend import Backend
from bertjax.sharding.rules import path_name
from bertjax.training.muon import directions, is_matrix

MOMENTS = {"bert-adam": 2, "adamw": 2, "lamb": 2, "muon": 1}
"""How many arrays each optimizer keeps for a layer's matrix."""


def adamw(config: OptimizerConfig, rate: ArrayLike) -> optax.GradientTransformation:
    """Adam with decoupled weight decay, as torch.optim.AdamW."""
    return _with_named_slots(
        optax.scale_by_adam(config.beta1, config.beta2, config.epsilon),
        _weight_decay(config),
        optax.scale_by_learning_rate(rate),
    )


def bert_adam(config: OptimizerConfig, rate: ArrayLike) -> optax.GradientTransformation:
    """AdamW without bias correction, as in the BERT paper's code."""

    def scale(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        mu = optax.tree.update_moment(gradients, state.mu, config.beta1, 1)
        nu = optax.tree.update_moment(gradients, state.nu, config.beta2, 2)
        updates = jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + config.epsilon), mu, nu)
        return updates, state._replace(mu=mu, nu=nu)

    return _with_named_slots(
        optax.GradientTransformation(optax.scale_by_adam().init, scale),
        _weight_decay(config),
        optax.scale_by_learning_rate(rate),
    )


def lamb(config: OptimizerConfig, rate: ArrayLike) -> optax.GradientTransformation:
    """AdamW with a trust ratio for each kernel and embedding."""
    return _with_named_slots(
        optax.scale_by_adam(config.beta1, config.beta2, config.epsilon),
        _weight_decay(config),
        optax.masked(optax.scale_by_trust_ratio(), decay_mask),
        optax.scale_by_learning_rate(rate),
    )


def muon(config: OptimizerConfig, rate: ArrayLike) -> optax.GradientTransformation:
    """Muon with Nesterov momentum for the layers' matrices, and AdamW for the rest.

    The slots are AdamW's, but a matrix has no second moment. Its `mu` is its momentum.
    """
    adam = _with_named_slots(optax.scale_by_adam(config.beta1, config.beta2, config.epsilon))
    finish = optax.chain(_weight_decay(config), optax.scale_by_learning_rate(rate))

    def part(tree: Any, matrices: bool) -> Any:
        return jax.tree.map_with_path(lambda at, x: x if is_matrix(at) == matrices else None, tree)

    def joined(*parts: Any) -> Any:
        return jax.tree.map(lambda a, b: b if a is None else a, *parts, is_leaf=lambda x: x is None)

    def zeros(params: Any) -> dict[str, Any]:
        return optax.tree.zeros_like({"mu": params, "nu": part(params, False)})

    def apply(gradients: Any, slots: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        own, others = part(gradients, True), part(gradients, False)
        momentum = optax.tree.update_moment(own, part(slots["mu"], True), config.momentum, 1)
        ahead = optax.tree.update_moment(own, momentum, config.momentum, 1)
        moments = slots | {"mu": part(slots["mu"], False)}
        rest, moments = adam.update(others, moments, part(params, False), **extra)
        updates = joined(directions(config, ahead, extra.get("backend", Backend())), rest)
        updates, _ = finish.update(updates, finish.init(params), params)
        return updates, moments | {"mu": joined(momentum, moments["mu"])}

    return optax.GradientTransformationExtraArgs(zeros, apply)


def _weight_decay(config: OptimizerConfig) -> optax.GradientTransformation:
    def kernels(params: Any) -> Any:
        return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)

    mask = decay_mask if config.decay_tables else kernels
    return optax.add_decayed_weights(config.weight_decay, mask)


def decay_mask(params: Any) -> Any:
    """Returns True for each kernel, embedding and untied head, and False for each bias and gain."""
    return jax.tree.map_with_path(lambda path, _: group_of(path) != "vector", params)


def group_of(path: Any) -> Literal["matrix", "embedding", "head", "vector"]:
    """Returns the group that decides a parameter's rate."""
    # By name, since an attention bias has two dimensions too.
    if is_matrix(path):
        return "matrix"
    if path[-1].key in ("tokens", "positions", "types"):
        return "embedding"
    is_head = path[-1].key == "kernel" or path_name(path).endswith("/embeddings/output")
    return "head" if is_head else "vector"


def _with_named_slots(*parts: optax.GradientTransformation) -> optax.GradientTransformation:
    """Chains the parts of an Adam-like optimizer, with {"mu": ..., "nu": ...} as its whole state.

    Optax's own state is rebuilt in each step, so no checkpoint depends on Optax's classes.
    """
    chain = optax.chain(*parts)

    def zeros(params: Any) -> dict[str, Any]:
        return {"mu": optax.tree.zeros_like(params), "nu": optax.tree.zeros_like(params)}

    def apply(gradients: Any, slots: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        state = optax.tree.set(chain.init(params), count=extra["step"], **slots)
        updates, state = chain.update(gradients, state, params)
        return updates, {name: optax.tree.get(state, name) for name in slots}

    return optax.GradientTransformationExtraArgs(zeros, apply)


def learning_rate(config: OptimizerConfig, steps: int, step: Array | int) -> Array:
    """Returns the rate of the update that follows `step` earlier ones. Warm-up starts at 0."""
    warmup = config.warmup_steps
    share = _share_of_peak(config, steps, step)
    return config.learning_rate * jnp.where(step < warmup, step / max(1, warmup), share)


def check_decay(config: OptimizerConfig, steps: int) -> None:
    """Raises if the decay of wsd would begin before the warm-up ends."""
    room = max(0, steps - config.warmup_steps)
    if config.schedule == "wsd" and (config.decay_steps or 0) > room:
        raise UserError(
            f"A decay of {config.decay_steps:,} steps does not fit in {steps:,} steps after a "
            f"warm-up of {config.warmup_steps:,}. Lower --optimizer.decay-steps or "
            "--optimizer.warmup-steps, or train for longer."
        )


def _share_of_peak(config: OptimizerConfig, steps: int, step: Array | int) -> Array | float:
    """Returns the rate after warm-up, as a share of the peak."""
    warmup = config.warmup_steps
    if config.schedule == "constant":
        return 1.0
    if config.schedule == "wsd":
        by_share = int(steps * Fraction(str(config.decay_share)))  # In floats, 0.7 * 90 < 63.
        length = config.decay_steps or max(1, min(by_share, steps - warmup))
        progress = jnp.maximum(step - (steps - length), 0) / length
        fall = jnp.sqrt(progress) if config.decay == "sqrt" else progress
        # Exactly 1 before the decay, so that a cool-down shares those steps with a constant run.
        return 1 - (1 - config.final_ratio) * fall
    done = step / steps if config.schedule == "bert" else (step - warmup) / max(1, steps - warmup)
    height = (1 + jnp.cos(jnp.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
    return config.final_ratio + (1 - config.final_ratio) * height


def init(config: OptimizerConfig, params: Any) -> Any:
    """Returns the optimizer's state before the first step."""
    return _build(config, config.learning_rate).init(params)


def update(
    config: OptimizerConfig, rate: Array, params: Any, state: Any, gradients: Any, **extra: Any
) -> tuple[Any, Any]:
    """Clips the gradients, and returns the updates and the optimizer's next state.

    `extra` holds Optax's extra arguments: the `step`, the loss as `value`, and the `backend`.
    """
    if config.clip_norm:
        gradients = _clipped(gradients, config.clip_norm, extra.get("backend", Backend()))
    updates, state = _build(config, rate).update(gradients, state, params, **extra)
    return _with_group_rates(updates, config), state


def _clipped(gradients: Any, most: float, backend: Backend) -> Any:
    # Optax's clipping divides each gradient, which a CPU does in a pass and a copy of its own. But
    # a GPU's step needs more scratch with the product.
    if backend.one_cpu:
        return optax.tree.scale(jnp.minimum(1, most / optax.tree.norm(gradients)), gradients)
    return optax.clip_by_global_norm(most).update(gradients, optax.EmptyState())[0]


def _with_group_rates(updates: Any, config: OptimizerConfig) -> Any:
    """Scales the updates of the embeddings, the heads and the vectors by their own rates."""

    def scaled(path: Any, update: Array) -> Array:
        multiple = getattr(config, f"{group_of(path)}_rate", 1)
        return update if multiple == 1 else update * multiple

    return jax.tree.map_with_path(scaled, updates)


def with_layer_decay(updates: Any, decay: float, layers: int) -> Any:
    """Scales the top layer's updates by `decay`, the next one's by its square, and so on down to
    the embeddings, as BEiT does. The heads and the final norm keep the whole rate."""

    def scaled(path: Any, update: Array) -> Array:
        found = re.match(r"(?:encoder|heads/partner)/(?:embeddings|layer_(\d+))/", path_name(path))
        if not found or group_of(path) == "head":
            return update
        return update * decay ** (layers - int(found[1] or -1))

    return updates if decay == 1 else jax.tree.map_with_path(scaled, updates)


def _build(config: OptimizerConfig, rate: ArrayLike) -> optax.GradientTransformationExtraArgs:
    build = pkgutil.resolve_name(OPTIMIZERS[config.kind])
    return optax.with_extra_args_support(build(config, rate))
