"""The device's side of generation: prefill, and a loop that decodes and samples.

Rows are aligned at their last token, so that all of them write to the same column of the cache.
Positions count each row's real tokens, and its padding is sequence 0.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from bertjax.checkpoints.hf_generation import GenerationSettings
from bertjax.config import Sampling
from bertjax.inference.network import Network
from bertjax.kernels.cross_entropy import Vocabulary, centring_shift, output_table
from bertjax.models.cache import Cache, empty_cache
from bertjax.models.transformer import vocabulary_of
from bertjax.sharding import rules
from bertjax.sharding.hosts import fetch

MOST_STEPS = 256
"""The most tokens that one call of the decoding loop returns."""
FIRST_ROOM = 64
"""Room for new tokens in a fresh cache. Attention reads the whole cache, so it starts small."""
LONGEST_REST = 512
"""With windows, a prefix is shared only if at most this many tokens follow it. Their attention to
each other is dense, where that of a whole prompt is linear."""
# Dividing by a lower temperature could overflow, and would give the greedy choice anyway.
_COLDEST = 1e-6


class Controls(NamedTuple):
    """The sampler's settings as arrays, so that changing one compiles nothing."""

    temperature: ArrayLike
    top_k: ArrayLike
    """0 for no limit."""
    top_p: ArrayLike
    repetition_penalty: ArrayLike

    @staticmethod
    def of(sampling: Sampling) -> "Controls":
        values = (
            1 if sampling.temperature is None else sampling.temperature,
            sampling.top_k or 0,
            sampling.top_p or 1,
            sampling.repetition_penalty or 1,
        )
        return Controls(*(np.float32(min(value, 1e30)) for value in values))


class Rows(NamedTuple):
    """What the loop carries for each row, besides the cache."""

    token_R: Any
    """The last token, which the model has not read yet."""
    position_R: Any
    made_R: Any
    """The new tokens so far."""
    done_R: Any
    seen_RV: Any
    barred_RV: Any
    """The tokens that may not be the first new one."""
    key_R2: Any


class Decoder:
    """Holds the compiled programs of generation, and the weights in the form that they read."""

    def __init__(self, network: Network, own: GenerationSettings) -> None:
        def known(*ids: int | None) -> tuple[int, ...]:
            # A model with a vocabulary of its own often keeps GPT-2's 50256 in its config.
            return tuple(i for i in ids if i is not None and 0 <= i < network.tokenizer.vocab_size)

        self.network, self.own = network, own
        self.ends = known(*own.ends) or known(network.tokenizer.separator)
        """The tokens that end a text."""
        self.start = known(own.start, network.tokenizer.separator)[:1]
        """What stands for an empty prompt."""
        head = vocabulary_of(network.config, network.params["encoder"])
        # The repetition penalty depends on a logit's sign, so the table's centring is undone.
        output = output_table(head, network.dtype), centring_shift(head, network.dtype)
        self._weights = (network.cast_params, *output)

        def jit(function: Any, what: str, **options: Any) -> Any:
            return network.jit(functools.partial(function, network), what, **options)

        self._prefill = jit(_prefill, "the prefill", static_argnums=0)
        self._decode = jit(_decode, "the decoding loop", static_argnums=0, donate_argnums=(2, 3))
        self._resized = jit(_resized, "the resizing of the cache", static_argnums=0)
        self._gathered = jit(_gathered, "the regrouping of the cache")
        self._uncached = jit(_uncached, "the step without a cache")

    def rows(
        self,
        texts: Sequence[Sequence[int]],
        contexts: Sequence[Sequence[int]],
        made: np.ndarray,
        done: np.ndarray,
        spaced: Sequence[int],
        keys: np.ndarray,
    ) -> Rows:
        """Returns the loop's first state. The model sees `contexts`, the ends of `texts`. The rows
        that are listed in `spaced` must go on with a space."""
        seen_RV = np.zeros((len(texts), self.network.tokenizer.vocab_size), bool)
        for row, text in enumerate(texts):
            seen_RV[row, text] = True
        barred_RV = np.zeros_like(seen_RV)
        if spaced:
            barred_RV[spaced] = self._unspaced_V
        last_R = np.array([context[-1] for context in contexts], np.int32)
        position_R = np.array([len(context) - 1 for context in contexts], np.int32)
        return self.network.put(Rows(last_R, position_R, made, done, seen_RV, barred_RV, keys))

    @functools.cached_property
    def _unspaced_V(self) -> np.ndarray:
        """Which tokens put no space after a word, unless that is all of them."""
        tokenizer = self.network.tokenizer
        word = tokenizer.encode("a").ids
        size = len(tokenizer.decode(word))
        texts = (tokenizer.decode([*word, token]) for token in range(tokenizer.vocab_size))
        unspaced_V = np.array([not text.startswith(" ", size) for text in texts])
        return unspaced_V & ~unspaced_V.all()

    def prefill(self, contexts: Sequence[Sequence[int]], steps: int, shared: int = 0) -> Cache:
        """Returns a cache of each context but its last token, for up to `steps` more tokens.

        The first `shared` tokens, which all unfinished rows have in common, are computed once
        for each data shard. A shorter row's padding then lies between that prefix and the rest.
        """
        longest, start = max(contexts, key=len), None
        if self.network.config.window and len(longest) - shared > LONGEST_REST:
            shared = 0
        if shared:
            start = self._aligned([longest[:shared]] * self.network.row_bucket(1)), np.int32(shared)
        arrays = self._aligned([context[shared:-1] for context in contexts], shared)
        capacity = self.capacity(len(longest) - 1, steps)
        return self._prefill(capacity, self._weights, arrays, np.int32(len(longest) - 1), start)

    def capacity(self, filled: int, steps: int) -> int:
        """Returns the capacity of a new cache with `filled` columns, for up to `steps` more."""
        return self.network.length_bucket(filled + min(steps, FIRST_ROOM))

    def with_room(self, cache: Cache, filled: int) -> tuple[Cache, int]:
        """Returns the cache, grown to the next bucket if it is full, and its free length."""
        if filled == cache.capacity:
            cache = self._resized(self.network.length_bucket(filled + 1), cache)
        return cache, cache.capacity - filled

    def regrouped(
        self, parts: Sequence[tuple[Cache, Sequence[int]]], count: int, capacity: int
    ) -> Cache:
        """Returns a cache of `count` rows that begins with the listed rows of each cache.

        Each row's tokens close up, and end in the column of the longest row's last.
        """
        chosen, first = [], 0
        for cache, rows in parts:
            ids_RM = fetch(cache.sequence_ids_RM)[:, : int(fetch(cache.filled))]
            chosen += [(first + row, np.flatnonzero(ids_RM[row])) for row in rows]
            first += len(ids_RM)
        filled = max(len(columns) for _, columns in chosen)
        rows_R = np.zeros(count, np.int32)
        columns_RM, ids_RM = np.zeros((2, count, capacity), np.int32)
        for at, (row, columns) in enumerate(chosen):
            span = at, slice(filled - len(columns), filled)
            rows_R[at], columns_RM[span], ids_RM[span] = row, columns, 1
        *where, placed_RM = self.network.put([rows_R, columns_RM, ids_RM])
        layers = jax.tree.map(
            lambda *arrays: self._gathered(arrays, *where), *(cache.layers for cache, _ in parts)
        )
        everywhere, value = parts[0][0].filled.sharding, np.array(filled, np.int32)
        return Cache(
            layers, placed_RM, jax.make_array_from_callback((), everywhere, value.__getitem__)
        )

    def decode(
        self, cache: Cache, rows: Rows, controls: Controls, steps: int
    ) -> tuple[Cache, Rows, Array]:
        """Samples up to `steps` tokens for each row. An ended row gets -1."""
        return self._decode(self.ends, self._weights, cache, rows, controls, np.int32(steps))

    def uncached(self, contexts: Sequence[Sequence[int]], rows: Rows, controls: Controls) -> Array:
        """Samples one token for each row, by running the model over its whole context."""
        last = np.int32(max(map(len, contexts)) - 1)
        return self._uncached(self._weights, self._aligned(contexts), last, rows, controls)

    def _aligned(self, contexts: Sequence[Sequence[int]], first: int = 0) -> list[Array]:
        end = max(map(len, contexts))
        shape = (4, len(contexts), self.network.length_bucket(end))
        tokens, positions, _, ids = arrays = np.zeros(shape, np.int32)
        for row, context in enumerate(contexts):
            span = row, slice(end - len(context), end)
            tokens[span], positions[span], ids[span] = context, first + np.arange(len(context)), 1
        return self.network.put(list(arrays))


def _prefill(
    network: Network, capacity: int, weights: Any, arrays: list[Array], filled: Array, start: Any
) -> Cache:
    count, length = arrays[0].shape
    if start is None:
        cache = empty_cache(network.config, count, length, network.dtype)
    else:
        cache = _shared_cache(network, weights, start, count, length)
    cache = network.transform(weights[0], *arrays, cache=cache).cache
    return _resized(network, capacity, cache._replace(filled=filled))


def _resized(network: Network, capacity: int, cache: Cache) -> Cache:
    spare = (0, max(0, capacity - cache.capacity))
    layers = jax.tree.map(
        lambda x: jnp.pad(x[:, :, :capacity], ((0, 0), (0, 0), spare, (0, 0))), cache.layers
    )
    ids_RM = jnp.pad(cache.sequence_ids_RM[:, :capacity], ((0, 0), spare))
    return _placed(network, Cache(layers, ids_RM, cache.filled))


def _gathered(network: Network, parts: Sequence[Array], rows_R: Array, columns_RM: Array) -> Array:
    """Gathers from the keys or values of several caches, whose rows are numbered throughout."""
    width = max(x.shape[2] for x in parts)
    x_RHMK = jnp.concatenate(
        [jnp.pad(x, ((0, 0), (0, 0), (0, width - x.shape[2]), (0, 0))) for x in parts]
    )
    heads_H1 = jnp.arange(x_RHMK.shape[1])[:, None]
    chosen_RHMK = x_RHMK[rows_R[:, None, None], heads_H1, columns_RM[:, None]]
    return network.backend.place(chosen_RHMK, "cache")


def _shared_cache(network: Network, weights: Any, start: Any, count: int, room: int) -> Cache:
    """Returns a cache of `count` rows that all hold one prefix, with `room` for more tokens."""
    arrays, shared = start
    shards, length = arrays[0].shape
    cache = empty_cache(network.config, shards, length, network.dtype)
    cache = network.transform(weights[0], *arrays, cache=cache).cache
    cache = _resized(network, length + room, cache)
    layers, ids_RM = jax.tree.map(lambda x: jnp.repeat(x, count // shards, axis=0), cache[:2])
    return Cache(layers, ids_RM, shared)


def _decode(
    network: Network,
    ends: tuple[int, ...],
    weights: Any,
    cache: Cache,
    rows: Rows,
    controls: Controls,
    steps: Array,
) -> tuple[Cache, Rows, Array]:
    def unfinished(carry: tuple[Array, Cache, Rows, Array]) -> Array:
        return (carry[0] < steps) & ~carry[2].done_R.all()

    def advance(carry: tuple[Array, Cache, Rows, Array]) -> tuple[Array, Cache, Rows, Array]:
        step, cache, rows, new_RN = carry
        arrays = rows.token_R[:, None], rows.position_R[:, None]
        output = network.transform(weights[0], *arrays, cache=cache)
        token_R = _next_token(network, weights, output.hidden_RLD[:, 0], rows, controls)
        new_RN = new_RN.at[:, step].set(jnp.where(rows.done_R, -1, token_R))
        rows = rows._replace(
            token_R=token_R,
            position_R=rows.position_R + 1,
            made_R=rows.made_R + 1,
            done_R=rows.done_R | jnp.isin(token_R, jnp.array(ends, jnp.int32)),
            seen_RV=rows.seen_RV | (jnp.arange(rows.seen_RV.shape[1]) == token_R[:, None]),
        )
        return step + 1, output.cache, rows, new_RN

    new_RN = jnp.full((len(rows.token_R), MOST_STEPS), -1, jnp.int32)
    _, cache, rows, new_RN = jax.lax.while_loop(
        unfinished, advance, (jnp.int32(0), cache, rows, new_RN)
    )
    rows = jax.lax.with_sharding_constraint(rows, rules.row_sharding(network.mesh))
    return _placed(network, cache), rows, new_RN


def _uncached(
    network: Network, weights: Any, arrays: list[Array], last: Array, rows: Rows, controls: Controls
) -> Array:
    hidden_RD = network.transform(weights[0], *arrays).hidden_RLD[:, last]
    token_R = _next_token(network, weights, hidden_RD, rows, controls)
    return jnp.where(rows.done_R, -1, token_R)[:, None]


def _next_token(
    network: Network, weights: Any, hidden_RD: Array, rows: Rows, controls: Controls
) -> Array:
    params, table_VD, shift_D = weights
    output = Vocabulary(table_VD, None, network.config.soft_cap)
    logits_RV = network.logits(params, hidden_RD, output)
    logits_RV += (hidden_RD * shift_D).sum(-1, keepdims=True)
    keys_R = jax.random.wrap_key_data(rows.key_R2, impl="threefry2x32")
    keys_R = jax.vmap(jax.random.fold_in)(keys_R, rows.made_R)
    logits_RV = jnp.where(rows.barred_RV & (rows.made_R == 0)[:, None], -jnp.inf, logits_RV)
    return choose(logits_RV, rows.seen_RV, keys_R, controls)


def _placed(network: Network, cache: Cache) -> Cache:
    """Shards the cache alike after prefill and after decoding, so that the loop compiles once."""
    layers = jax.tree.map(lambda x: network.backend.place(x, "cache"), cache.layers)
    ids_RM = jax.lax.with_sharding_constraint(
        cache.sequence_ids_RM, rules.row_sharding(network.mesh)
    )
    return Cache(layers, ids_RM, cache.filled)


def choose(logits_RV: Array, seen_RV: Array, keys_R: Array, controls: Controls) -> Array:
    """Samples a token for each row. As in transformers: penalty, temperature, top-k, then top-p."""
    temperature, top_k, top_p, penalty = map(jnp.asarray, controls)
    penalised_RV = jnp.where(logits_RV > 0, logits_RV / penalty, logits_RV * penalty)
    logits_RV = jnp.where(seen_RV, penalised_RV, logits_RV)

    def by_count(x_RV: Array) -> Array:
        return _keep_top(x_RV, jnp.ones_like(x_RV), top_k)

    def by_mass(x_RV: Array) -> Array:
        return _keep_top(x_RV, jax.nn.softmax(x_RV), top_p)

    def sample(x_RV: Array) -> Array:
        x_RV = (x_RV - x_RV.max(-1, keepdims=True)) / temperature
        x_RV = jax.lax.cond(top_k > 0, by_count, lambda x: x, x_RV)
        x_RV = jax.lax.cond(top_p < 1, by_mass, lambda x: x, x_RV)
        return jax.vmap(jax.random.categorical)(keys_R, x_RV)

    return jax.lax.cond(temperature > _COLDEST, sample, _likeliest, logits_RV)


def _likeliest(x_RV: Array) -> Array:
    """`argmax` as two plain reductions, which a CPU vectorises."""
    size = x_RV.shape[-1]
    tokens_V = jnp.arange(size, dtype=jnp.float32)
    is_lower_RV = x_RV < x_RV.max(-1, keepdims=True)
    return jnp.where(is_lower_RV, size, tokens_V).min(-1).astype(jnp.int32)


def _keep_top(x_RV: Array, weights_RV: Array, wanted: Array) -> Array:
    """Keeps the fewest of the highest values whose weights add up to `wanted`, and any ties.

    No value is above 0, so the bits of its negation rank it. Finding the cut-off one bit at a time
    is far cheaper than sorting the vocabulary.
    """
    depth_RV = jax.lax.bitcast_convert_type(jnp.abs(x_RV), jnp.int32)

    def refine(step: Array, limit_R1: Array) -> Array:
        trial_R1 = limit_R1 | (1 << (30 - step))
        above_R1 = jnp.where(depth_RV < trial_R1, weights_RV, 0).sum(-1, keepdims=True)
        return jnp.where(above_R1 < wanted, trial_R1, limit_R1)

    limit_R1 = jax.lax.fori_loop(0, 31, refine, jnp.zeros_like(depth_RV[:, :1]))
    return jnp.where((depth_RV <= limit_R1) | (depth_RV == 0), x_RV, -jnp.inf)
