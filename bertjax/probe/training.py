"""Trains a probe for each layer, side by side, and predicts the dev targets.

A probe is a mix of layers, attention over each span's pieces, and an MLP. The paper projects each
piece, pools, and applies the MLP's first layer. All three are linear in the piece, so pooling first
and applying one matrix gives the same functions for far less work.

The probes share their starting weights, batches and dropout, but no parameter. So noise moves
all their scores alike, and largely cancels in the differences.

N pieces, L layers, D features, B targets, S spans for each, W hidden units and C labels.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from bertjax.batching.order import Order
from bertjax.config.commands import ProbeConfig
from bertjax.errors import DivergedError
from bertjax.inference.network import power_of_two
from bertjax.labelled.items import Item
from bertjax.terminal import show_progress

Params = dict[str, Array]


FEWEST_STEPS, MOST_STEPS = 200, 10_000
WARMUP_SHARE = 0.05
# Adam's steps have one size for all weights, and these weights must move much further.
RATE_FACTORS = {"mix": 10, "output": 10, "output_bias": 10}
CENTRING_TARGETS = 1024


class TargetArrays(NamedTuple):
    """A split's T targets as arrays, with S spans for each and C labels."""

    spans_TS2: np.ndarray
    """Half-open ranges of rows in the states."""
    labels_TC: np.ndarray
    sentences_T: np.ndarray


class SpanBatch(NamedTuple):
    """The N pieces of B targets' spans, one after another, with L layers of D features."""

    states_NLD: np.ndarray
    spans_N: np.ndarray
    """The span that each piece is in: side * B + target. Padding has the index S * B."""


class Probes(NamedTuple):
    params: Params
    """Along the first axis, probe P mixes layers 0 to P."""
    means_LD: Array
    """Subtracted from the states. A bias could do the same, but would be slow to learn."""


def train(states_NLD: np.ndarray, examples: TargetArrays, config: ProbeConfig, name: str) -> Probes:
    """Trains a probe for each layer, all on the same batches."""
    (count, sides, _), size = examples.spans_TS2.shape, config.batch_size
    steps, order = steps_for(config, count), Order([count], [1], config.seed)

    def picked(start: int, number: int) -> np.ndarray:
        return order.picks(start, number)[0][2].index

    firsts = examples.spans_TS2[picked(0, CENTRING_TARGETS), 0, 0]
    means_LD = jnp.asarray(states_NLD[firsts].mean(0, dtype=np.float32))
    prior_C = (examples.labels_TC.sum(0) + 0.5) / (count + 1)
    start, noise = jax.random.split(jax.random.key(config.seed))
    params, moments = _start(start, prior_C, means_LD.shape, sides, config.width)
    room = usual_pieces(examples.spans_TS2, size)
    with show_progress(f"Training {name}", steps, "steps") as progress:
        for step in range(steps):
            share = min((step + 1) / (WARMUP_SHARE * steps), 1) * (1 - step / steps)
            rate = config.learning_rate * share
            chosen = picked(step * size, size)
            given = (
                batch_of(states_NLD, examples.spans_TS2[chosen], room),
                examples.labels_TC[chosen],
            )
            params, moments = _step(params, moments, means_LD, *given, noise, rate, config.dropout)
            progress(step + 1)
    if not all(np.isfinite(leaf).all() for leaf in params.values()):
        raise DivergedError(f"The probes of {name} diverged. Try a lower --learning-rate.")
    return Probes(params, means_LD)


def predict(probes: Probes, states_NLD: np.ndarray, spans_TS2: np.ndarray, size: int) -> np.ndarray:
    """Returns whether each label's probability is over one half, as [probes, targets, labels]."""
    count, room = len(spans_TS2), usual_pieces(spans_TS2, size)
    predicted_PTC = np.zeros((len(probes.means_LD), count, probes.params["output"].shape[-1]), bool)
    # Neighbouring targets have spans of similar lengths, which would make batches of many shapes.
    shuffled = np.random.default_rng(0).permutation(count)
    for chosen in np.resize(shuffled, (math.ceil(count / size), size)):
        batch = batch_of(states_NLD, spans_TS2[chosen], room)
        predicted_PTC[:, chosen] = np.asarray(scores(probes, batch, size)) > 0
    return predicted_PTC


def learned_mix(probes: Probes) -> np.ndarray:
    """Returns the mixing weights of the probe that sees every layer."""
    last = {"mix": probes.params["mix"][-1]}
    return np.asarray(mixing_weights(last, len(probes.means_LD) - 1))


def steps_for(config: ProbeConfig, targets: int) -> int:
    wanted = math.ceil(config.epochs * targets / config.batch_size)
    return config.steps or min(max(wanted, FEWEST_STEPS), MOST_STEPS)


def initial(key: Array, shape: tuple[int, ...], sides: int, width: int, prior_C: Array) -> Params:
    """Returns a probe with an even mix and mean pooling, which predicts each label's prior."""
    layers, features = shape
    scale = 0.5 / math.sqrt(sides * features)
    return {
        "mix": jnp.zeros(layers),
        "gain": jnp.ones((), jnp.float32),
        "attention": jnp.zeros((sides, features)),
        "hidden": scale * jax.random.normal(key, (sides, features, width)),
        "hidden_bias": jnp.zeros(width),
        "output": jnp.zeros((width, len(prior_C))),
        "output_bias": jax.scipy.special.logit(prior_C),
    }


def mixing_weights(params: Params, top: Array | int) -> Array:
    """Returns each layer's weight in the mix, which is exactly zero above the layer `top`."""
    return jax.nn.softmax(params["mix"], where=jnp.arange(len(params["mix"])) <= top)


def logits(params: Params, top: Array, states_NLD: Array, spans_N: Array, kept_BW: Array) -> Array:
    """Returns one probe's logits [B, C]. `kept_BW` is the scaled dropout mask."""
    sides, targets = len(params["attention"]), len(kept_BW)
    # With a copy of the weights for each piece, the gradient needs no transposed states.
    mix_NL = jnp.broadcast_to(params["gain"] * mixing_weights(params, top), states_NLD.shape[:2])
    mixed_ND = jnp.einsum("nl,nld->nd", mix_NL, states_NLD)
    query_ND = jnp.where(
        (spans_N < targets)[:, None], params["attention"][0], params["attention"][-1]
    )
    scores_N = (query_ND * mixed_ND).sum(-1)
    weighted_ND = _softmax_within(scores_N, spans_N, sides * targets + 1)[:, None] * mixed_ND
    pooled_SBD = jax.ops.segment_sum(weighted_ND, spans_N, sides * targets, indices_are_sorted=True)
    hidden_SBW = pooled_SBD.reshape(sides, targets, -1) @ params["hidden"]
    hidden_BW = jax.nn.standardize(jnp.tanh(hidden_SBW.sum(0) + params["hidden_bias"]))
    return (hidden_BW * kept_BW) @ params["output"] + params["output_bias"]


def _softmax_within(scores_N: Array, spans_N: Array, spans: int) -> Array:
    highest = jax.ops.segment_max(jax.lax.stop_gradient(scores_N), spans_N, spans)
    powers_N = jnp.exp(scores_N - highest[spans_N])
    return powers_N / jax.ops.segment_sum(powers_N, spans_N, spans)[spans_N]


def examples_of(
    items: Sequence[Item], bounds: list[np.ndarray], labels: Sequence[str]
) -> TargetArrays:
    """Returns the items' targets as arrays. `bounds` has each word's first row in the states."""
    spans = [
        rows[np.array([target.spans for target in item.label])]
        for item, rows in zip(items, bounds, strict=True)
    ]
    sentences = np.repeat(np.arange(len(items)), list(map(len, spans)))
    places = {label: at for at, label in enumerate(labels)}
    wanted = np.zeros((len(sentences), len(labels)), bool)
    for at, target in enumerate(target for item in items for target in item.label):
        for label in target.labels:
            wanted[at, places[label]] = True
    return TargetArrays(np.concatenate(spans), wanted, sentences)


def batch_of(states_NLD: np.ndarray, spans_BS2: np.ndarray, room: int) -> SpanBatch:
    """Gathers the spans' pieces, padded to `room`, which doubles until they fit."""
    starts, ends = spans_BS2.swapaxes(0, 1).reshape(-1, 2).T
    sizes = ends - starts
    spans = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    rows = np.arange(len(spans)) + (ends - np.cumsum(sizes))[spans]
    padding = (0, room * power_of_two(-(-len(rows) // room)) - len(rows))
    return SpanBatch(
        np.asarray(states_NLD[np.pad(rows, padding, mode="edge")]),
        np.pad(spans, padding, constant_values=len(sizes)),
    )


def usual_pieces(spans_TS2: np.ndarray, size: int) -> int:
    """Returns a padded length that fits nearly every batch of `size` targets, so few shapes are
    compiled."""
    pieces_T = np.diff(spans_TS2).sum((1, 2))
    return 32 * math.ceil((size * pieces_T.mean() + 2 * math.sqrt(size) * pieces_T.std()) / 32)


@functools.partial(jax.jit, static_argnums=2)
def scores(probes: Probes, batch: SpanBatch, size: int) -> Array:
    """Returns every probe's logits, without dropout."""
    return _logits(probes, batch, jnp.ones((size, probes.params["hidden"].shape[-1])))


def _logits(probes: Probes, batch: SpanBatch, kept_BW: Array) -> Array:
    states_NLD = jnp.subtract(batch.states_NLD, probes.means_LD)
    tops = jnp.arange(len(probes.means_LD))
    each = jax.vmap(logits, (0, 0, None, None, None))
    return each(probes.params, tops, states_NLD, jnp.asarray(batch.spans_N), kept_BW)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _start(
    key: Array, prior_C: Array, shape: tuple[int, ...], sides: int, width: int
) -> tuple[Params, optax.OptState]:
    one = initial(key, shape, sides, width, prior_C)
    params = {name: jnp.repeat(leaf[None], shape[0], 0) for name, leaf in one.items()}
    return params, optax.scale_by_adam().init(params)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _step(
    params: Params,
    moments: optax.ScaleByAdamState,
    means_LD: Array,
    batch: SpanBatch,
    labels_BC: Array,
    noise: Array,
    rate: float,
    dropout: float,
) -> tuple[Params, optax.OptState]:
    shape = (len(labels_BC), params["hidden"].shape[-1])
    kept_BW = jax.random.bernoulli(jax.random.fold_in(noise, moments.count), 1 - dropout, shape)

    def loss(params: Params) -> Array:
        logits_PBC = _logits(Probes(params, means_LD), batch, kept_BW / (1 - dropout))
        return optax.sigmoid_binary_cross_entropy(logits_PBC, labels_BC).sum() / len(labels_BC)

    updates, after = optax.scale_by_adam().update(jax.grad(loss)(params), moments)
    rates = {name: rate * RATE_FACTORS.get(name, 1) for name in params}
    return jax.tree.map(lambda leaf, r, update: leaf - r * update, params, rates, updates), after
