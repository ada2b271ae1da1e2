"""One transformer for BERT, GPT and GPT-2. layers.py has the legend of shapes."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax import checkpoint_policies as policies

from bertjax.config import ModelConfig
from bertjax.kernels.attention import SPLASH_RESULTS, visible
from bertjax.kernels.backend import Backend
from bertjax.kernels.dropout import Noise
from bertjax.models.cache import Cache, append
from bertjax.models.layers import Context, Embeddings, Layer, at_slots, layer_norm

# A scan stores whatever its backward pass reads, and the compiler cannot fuse any of it away. So it
# keeps only what is dear to compute, and repeats the norms, activations, softmax and dropout.
KEPT = policies.save_from_both_policies(
    policies.dots_saveable, policies.save_only_these_names(SPLASH_RESULTS)
)


class Output(NamedTuple):
    hidden_RLD: Array
    states: tuple[Array, ...] = ()
    """On request: the embeddings, then each layer's output. The last is hidden_RLD."""
    attention: tuple[Array, ...] = ()
    """On request: each layer's weights, [R, H, L, M]."""
    cache: Cache | None = None
    marked_STD: Array | None = None
    """hidden_RLD at the slots that were given. If nothing else is used, most of the last layer is
    computed only there."""


class Transformer(nn.Module):
    """Reads packed rows. Attention stays within a sequence id, and dropout needs `noise`.

    With tokens alone, each row is one whole sequence.
    """

    model: ModelConfig
    backend: Backend = Backend()

    @nn.compact
    def __call__(
        self,
        tokens_RL: Array,
        positions_RL: Array | None = None,
        types_RL: Array | None = None,
        sequence_ids_RL: Array | None = None,
        *,
        noise: Noise | None = None,
        cache: Cache | None = None,
        keep_states: bool = False,
        keep_attention: bool = False,
        slots_ST: Array | None = None,
    ) -> Output:
        model, backend = self.model, self.backend
        filled = cache.filled if cache else 0
        if positions_RL is None:
            positions_RL = filled + jnp.indices(tokens_RL.shape)[1]
        types_RL = jnp.zeros_like(tokens_RL) if types_RL is None else types_RL
        sequence_ids_RL = jnp.ones_like(tokens_RL) if sequence_ids_RL is None else sequence_ids_RL
        key_ids = (
            append(cache.sequence_ids_RM, sequence_ids_RL, filled, 1) if cache else sequence_ids_RL
        )
        mask = visible(sequence_ids_RL, key_ids, model.direction, filled)
        context = Context(sequence_ids_RL, mask, filled)

        embed = Embeddings(model, backend, name="embeddings")
        x_RLD = embed(tokens_RL, positions_RL, types_RL, _at(noise, 0))
        states = [x_RLD]
        weights: list[Any] = []
        caches: list[Any] = []
        marked_STD = None
        if backend.scan and not (self.is_initializing() or cache or keep_states or keep_attention):
            x_RLD = self._scan_layers(x_RLD, context, noise)
        else:
            for index in range(model.layers):
                layer = (nn.remat(Layer) if backend.remat else Layer)(
                    model, backend, keep_attention, name=f"layer_{index}"
                )
                x_RLD, layer_weights, layer_cache = layer(
                    x_RLD, context, _at(noise, index + 1), cache.layers[index] if cache else None
                )
                states.append(x_RLD)
                weights.append(layer_weights)
                caches.append(layer_cache)
            if slots_ST is not None:
                narrow = context._replace(slots_ST=slots_ST)
                marked_STD = layer(states[-2], narrow, _at(noise, model.layers), None)[0]
        if slots_ST is not None and marked_STD is None:
            marked_STD = at_slots(x_RLD, slots_ST)
        if model.norm == "pre":
            norm = layer_norm(model, backend, "final_norm")
            x_RLD = states[-1] = norm(x_RLD)
            marked_STD = jax.tree.map(norm, marked_STD)
        return Output(
            x_RLD,
            tuple(states) if keep_states else (),
            tuple(weights) if keep_attention else (),
            Cache(tuple(caches), key_ids, cache.filled + tokens_RL.shape[1]) if cache else None,
            marked_STD,
        )

    @nn.nowrap
    def _scan_layers(self, x_RLD: Array, context: Context, noise: Noise | None) -> Array:
        """Stacks the layers here, so parameters are the same tree whether or not a run scans."""
        layer, count = Layer(self.model, self.backend, parent=None), self.model.layers

        def stack(path: Any, *leaves: Array) -> Array:
            # The cast has to copy the kernels anyway, so stacking them costs nothing more.
            dtype = self.backend.dtype if path[-1].key == "kernel" else jnp.float32
            return jnp.stack([leaf.astype(dtype) for leaf in leaves])

        def body(x_RLD: Array, scanned: tuple[Any, Array]) -> tuple[Array, None]:
            params, number = scanned
            outputs: Any = layer.apply({"params": params}, x_RLD, context, _at(noise, number), None)
            return outputs[0], None

        layers = [self.variables["params"][f"layer_{index}"] for index in range(count)]
        scanned = (jax.tree.map_with_path(stack, *layers), jnp.arange(1, count + 1))
        step = jax.checkpoint(body, prevent_cse=False, policy=None if self.backend.remat else KEPT)
        return jax.lax.scan(step, x_RLD, scanned)[0]


def _at(noise: Noise | None, layer: Array | int) -> Noise | None:
    return noise and noise.at(layer)


def flops_per_token(model: ModelConfig, length: int, predicted_share: float) -> float:
    """Forward and backward, counting attention over the whole length, as PaLM's MFU does."""
    layer = 4 * model.hidden**2 + 2 * model.hidden * (model.feed_forward_size + length)
    return 6 * (model.layers * layer + predicted_share * model.hidden * (model.vocab_size or 0))
