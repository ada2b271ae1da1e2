"""Turns a fine-tuning task into an objective: its heads, its loss, and GPT's auxiliary loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bertjax.batching.batches import Batch
from bertjax.config import ModelConfig
from bertjax.kernels.backend import Backend
from bertjax.kernels.dropout import Noise, drop_features
from bertjax.models.features import Features, joined_states, partner_of
from bertjax.models.layers import initializer
from bertjax.tasks.labelled import LabelledTask
from bertjax.tasks.pretraining import Pooler
from bertjax.tasks.task import Forward, Params


class Linear(nn.Module):
    """A task's output layer, in float32."""

    model: ModelConfig
    inputs: int
    outputs: int
    bias: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        init = initializer(self.model)
        return nn.Dense(self.outputs, self.bias, jnp.float32, kernel_init=init, name="dense")(x)

    @nn.nowrap
    def sample_inputs(self) -> tuple[Array]:
        return (jnp.zeros((1, 1, self.inputs)),)


@dataclass(frozen=True)
class Tuning:
    """The Objective that trains a LabelledTask. Prediction shares `features` and `head_scores`."""

    task: LabelledTask

    @property
    def loss_weights(self) -> dict[str, float]:
        weight = self.task.setting.spec.lm_weight
        return {"task_loss": 1.0, "lm_loss": weight} if weight else {"task_loss": 1.0}

    @property
    def predicted_share(self) -> float:
        return float(self.task.head is None or "lm_loss" in self.loss_weights)

    def heads(self, model: ModelConfig, backend: Backend) -> dict[str, nn.Module]:
        head, settings = self.task.head, self.task.setting.spec.head
        if head is None:
            return {}
        features, both_ways = Features(model, settings), model.direction == "both"
        # GPT's classifier has no bias in transformers, so an export would have no place for one.
        bias = both_ways or head.name != "classifier"
        heads: dict[str, nn.Module] = {head.name: Linear(model, features.width, head.outputs, bias)}
        if settings.kind == "bilstm" or settings.combine == "mix":
            heads["features"] = features
        if settings.partner:
            heads["partner"] = partner_of(model, backend)
        if head.pooled and both_ways and settings.is_plain:
            heads["pooler"] = Pooler(model, backend)
        return heads

    def features(
        self,
        params: Params,
        backend: Backend,
        states: Sequence[Array],
        rows: Sequence[Array],
        noise: Noise | None = None,
    ) -> Array:
        """Returns the head's input, from every layer's states or, for a plain head, the last's.

        `rows` are the tokens, positions, types and sequence ids.
        """
        setting = self.task.setting
        if setting.spec.head.is_plain:
            return states[-1]
        if setting.spec.head.partner:
            pools = (
                bool(self.task.head and self.task.head.pooled)
                and setting.spec.head.kind == "linear"
            )
            module, weights = partner_of(setting.model, backend), params["heads"]["partner"]
            states = joined_states(module, weights, states, rows, noise, pools)
        chosen = [states[layer] for layer in setting.spec.head.layers]
        variables = {"params": params["heads"].get("features", {})}
        x_RLD: Any = Features(setting.model, setting.spec.head).apply(
            variables, chosen, rows[3], noise
        )
        return x_RLD

    def head_scores(
        self, params: Params, backend: Backend, x: Any, noise: Noise | None = None
    ) -> Any:
        """Applies any pooler, the dropout and the output layer."""
        head, setting = self.task.head, self.task.setting
        assert head
        modules = self.heads(setting.model, backend)
        if "pooler" in modules:
            x = modules["pooler"].apply({"params": params["heads"]["pooler"]}, x)
        x = drop_features(x, noise, 0, setting.spec.head.dropout if head.dropout else 0)
        return modules[head.name].apply({"params": params["heads"][head.name]}, x)

    def counts(self, batch: Batch) -> dict[str, Array]:
        tables = {"task_loss": "marks", "lm_loss": "lm"}
        return {name: batch.tables[tables[name]]["weight"].sum() for name in self.loss_weights}

    def sums(self, forward: Forward) -> dict[str, Array]:
        tables = forward.batch.tables
        losses_ST = self.task.losses(self._training_scores(forward), forward)
        sums = {"task_loss": jnp.sum(losses_ST * tables["marks"]["weight"])}
        if "lm_loss" in self.loss_weights:
            nats_ST = forward.cross_entropy(forward.read("lm"), tables["lm"]["label"])
            sums["lm_loss"] = jnp.sum(nats_ST * tables["lm"]["weight"])
        return sums

    def _training_scores(self, forward: Forward) -> Array:
        head, batch, params = self.task.head, forward.batch, forward.params
        if head is None:
            return forward.logits(forward.read("marks"))
        noise = forward.noise(batch.sequence_ids, batch.positions)
        x = self.features(params, forward.backend, forward.states, batch[:4], noise)
        if head.pooled:
            # As in GPT, an example's choices or orders share one dropout mask.
            example_ST = batch.tables["marks"]["example"]
            x = forward.read("marks", None if self.task.setting.spec.head.is_plain else x)
            noise = forward.noise(example_ST, 0 * example_ST)
        return self.head_scores(params, forward.backend, x, noise)
