"""A model's weights on a mesh, and the few shapes that its programs are compiled for."""

import functools
import logging
import time
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from bertjax.config import ComputeConfig, ModelConfig
from bertjax.config.training import Kernels
from bertjax.errors import UserError
from bertjax.kernels.backend import Backend
from bertjax.models.transformer import Transformer
from bertjax.sharding import rules
from bertjax.sharding.backend import make_backend, workload_of
from bertjax.sharding.mesh import row_shards
from bertjax.tasks.task import Params
from bertjax.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

SHORTEST_BUCKET = 16
TRIED_LENGTH = 512
"""Rows have many lengths here, and the kernels are chosen for this one."""
WORTH_LOGGING = 1.0
"""Seconds."""


def power_of_two(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()


@dataclass(frozen=True, eq=False)
class Network:
    name: str
    config: ModelConfig
    params: Params
    tokenizer: Tokenizer
    mesh: Mesh
    dtype: Any
    kernels: Kernels = "auto"

    @property
    def backend(self) -> Backend:
        return self._chosen[0]

    @property
    def description(self) -> str:
        """The kernels and the dtype, in the log's words."""
        return self._chosen[1]

    @functools.cached_property
    def _chosen(self) -> tuple[Backend, str]:
        dtype, length = jnp.dtype(self.dtype).name, min(self.config.max_positions, TRIED_LENGTH)
        workload = workload_of(
            self.config, dtype, length, packed=True, training=False, logits=False
        )
        backend, choice = make_backend(ComputeConfig(kernels=self.kernels), workload, self.mesh)
        description = f"{choice.description}, {dtype}"
        if self.kernels != "auto" or self.mesh.devices.flat[0].platform != "cpu":
            log.info(f"Kernels: {description}.")
        return backend, description

    def transform(self, params: Params, *rows: Any, **options: Any) -> Any:
        module = Transformer(self.config, self.backend)
        return module.apply({"params": params["encoder"]}, *rows, **options)

    def jit(self, function: Any, **options: Any) -> Any:
        """jax.jit at this network's precision, which logs the time that it spends compiling."""
        name, traces = getattr(function, "func", function).__name__.lstrip("_"), []
        backend = self.backend  # Choosing the kernels runs programs, so it cannot wait for a trace.

        def traced(*arguments: Any) -> Any:
            traces.append(time.perf_counter())
            with backend.precision():
                return function(*arguments)

        traced.__name__ = name
        jitted = jax.jit(traced, **options)

        def call(*arguments: Any) -> Any:
            result = jitted(*arguments)
            if traces and (seconds := time.perf_counter() - traces.pop()) > WORTH_LOGGING:
                log.info(f"Compiled the {name.replace('_', ' ')} step in {seconds:.1f} s.")
            return result

        return call

    def length_bucket(self, tokens: int) -> int:
        return min(max(SHORTEST_BUCKET, power_of_two(tokens)), self.config.max_positions)

    def row_bucket(self, rows: int) -> int:
        shards = row_shards(self.mesh)
        return shards * power_of_two(-(-rows // shards))

    def put(self, rows: Any) -> Any:
        """Shares out the first axis of each array, which every host has whole."""
        sharding = rules.row_sharding(self.mesh)
        if sharding.is_fully_addressable:
            return jax.device_put(rows, sharding)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), rows
        )

    @functools.cached_property
    def cast_params(self) -> Params:
        """With the kernels in the activations' type, so that no step has to cast them."""
        if self.dtype == jnp.float32:
            return self.params
        return jax.tree.map_with_path(
            lambda path, x: x.astype(self.dtype) if path[-1].key == "kernel" else x, self.params
        )

    def require_mlm_head(self, purpose: str) -> None:
        if "mlm" not in self.params["heads"]:
            raise UserError(
                f"{purpose} needs a masked language model's head, and {self.name} has none (no "
                "cls.predictions tensors). Give a BERT that was saved with it."
            )
