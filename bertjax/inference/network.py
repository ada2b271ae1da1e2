"""A model's weights on a device mesh, and the shape buckets that its programs are compiled for."""

import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from bertjax.config import ComputeConfig, ModelConfig
from bertjax.config.training import Kernels
from bertjax.errors import UserError
from bertjax.kernels import heap, unsigned
from bertjax.kernels.backend import Backend
from bertjax.kernels.cross_entropy import Vocabulary, float32_logits, with_bias_and_cap
from bertjax.kernels.matrices import (
    Matrix,
    as_kernel,
    as_unsigned,
    is_matrix,
    laid_out,
    multiply,
    quantized_table,
)
from bertjax.models.transformer import Transformer, vocabulary_of
from bertjax.sharding import rules
from bertjax.sharding.backend import make_backend, workload_of
from bertjax.sharding.mesh import is_one_cpu, row_shards
from bertjax.tasks.task import Params
from bertjax.tokenizer.frame import Frame, plain_frame
from bertjax.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_SHORTEST_BUCKET = 16
# Rows have many lengths in inference, but the kernels are chosen once, for this length.
_KERNEL_LENGTH = 512
_SECONDS_WORTH_LOGGING = 1.0


def power_of_two(size: int) -> int:
    """Rounds up to a power of two."""
    return 1 << max(0, size - 1).bit_length()


def lay_out(params: Params, mesh: Mesh, int8: bool) -> None:
    """Turns each kernel of the transformer's layers into a `Matrix`, on one CPU or for int8.

    It works in place, so that the weights are never held twice.
    """
    if not (int8 or is_one_cpu(mesh)):
        return
    for layer in params["encoder"].values():
        for name, dense in (layer.get("attention", {}) | layer.get("feed_forward", {})).items():
            matrix = laid_out(dense["kernel"], 2 if name == "output" else 1, int8)
            dense["kernel"] = jax.block_until_ready(_quickest(matrix, mesh) if int8 else matrix)
        if int8:
            heap.release()


def _quickest(int8: Matrix, mesh: Mesh) -> Matrix:
    return as_unsigned(int8) if is_one_cpu(mesh) and unsigned.is_quicker() else int8


def as_stored(params: Params) -> Params:
    """Undoes `lay_out`."""
    return jax.tree.map(lambda x: as_kernel(x) if is_matrix(x) else x, params, is_leaf=is_matrix)


@dataclass(frozen=True, eq=False)
class Network:
    """Everything that a forward pass needs: weights, tokenizer, devices, precision and kernels."""

    name: str
    """What messages call the model."""
    config: ModelConfig
    params: Params
    tokenizer: Tokenizer
    mesh: Mesh
    dtype: Any
    kernels: Kernels = "auto"
    int8: bool = False
    """Whether `params` were laid out in int8. `dtype` is that of the activations."""

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @functools.cached_property
    def frame(self) -> Frame:
        """The special tokens round a text: [CLS] and [SEP] for a BERT, and none for a GPT."""
        return plain_frame(self.config, self.tokenizer)

    @property
    def backend(self) -> Backend:
        return self._chosen[0]

    @property
    def description(self) -> str:
        """The chosen kernels and the dtype, as the log names them."""
        return self._chosen[1]

    @functools.cached_property
    def _chosen(self) -> tuple[Backend, str]:
        dtype, length = jnp.dtype(self.dtype).name, min(self.config.max_positions, _KERNEL_LENGTH)
        workload = workload_of(
            self.config, dtype, length, packed=True, training=False, logits=False
        )
        backend, choice = make_backend(ComputeConfig(kernels=self.kernels), workload, self.mesh)
        description = f"{choice.description}, {'int8' if self.int8 else dtype}"
        if self.kernels != "auto" or self.platform != "cpu":
            log.info(f"Kernels: {description}.")
        return backend, description

    def transform(self, params: Params, *rows: Any, **options: Any) -> Any:
        """Applies the transformer. The arguments after `params` are the module's own."""
        module = Transformer(self.config, self.backend)
        return module.apply({"params": params["encoder"]}, *rows, **options)

    def jit(self, function: Callable[..., Any], what: str, **options: Any) -> Callable[..., Any]:
        """`jax.jit` at this network's precision. A slow compilation is logged as that of `what`."""
        traces: list[float] = []
        backend = self.backend  # Choosing the kernels runs programs, so it cannot wait for a trace.

        def traced(*arguments: Any) -> Any:
            traces.append(time.perf_counter())
            with backend.precision():
                return function(*arguments)

        traced.__name__ = getattr(function, "func", function).__name__.lstrip("_")
        jitted = jax.jit(traced, **options)

        def call(*arguments: Any) -> Any:
            result = jitted(*arguments)
            if traces and (seconds := time.perf_counter() - traces.pop()) > _SECONDS_WORTH_LOGGING:
                shapes = [x.shape for x in arguments if getattr(x, "ndim", 0) == 2]
                size = " for {} x {} tokens".format(*shapes[0]) if shapes else ""
                log.info(f"Compiled {what}{size} in {seconds:.1f} s.")
            return result

        return call

    def length_bucket(self, tokens: int) -> int:
        """Rounds a length up to one that is compiled: a power of two, or the whole context."""
        return min(max(_SHORTEST_BUCKET, power_of_two(tokens)), self.config.max_positions)

    def row_bucket(self, rows: int) -> int:
        """Rounds a batch size up, so that each device's share of the rows is a power of two."""
        shards = row_shards(self.mesh)
        return shards * power_of_two(-(-rows // shards))

    def put(self, rows: Any) -> Any:
        """Shards arrays over the devices by their first axis. Every host passes the same arrays."""
        sharding = rules.row_sharding(self.mesh)
        if sharding.is_fully_addressable:
            return jax.device_put(rows, sharding)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), rows
        )

    @functools.cached_property
    def cast_params(self) -> Params:
        """The parameters with each matrix in the activations' dtype, so that no step casts one.

        In int8, a GPT's output table is added, as "table".
        """
        if self.int8 and self.config.direction != "both":
            table_VD = vocabulary_of(self.config, self.params["encoder"]).table_VD
            table = jax.block_until_ready(_quickest(quantized_table(table_VD), self.mesh))
            heap.release()
            return self.params | {"table": table}
        if self.dtype == jnp.float32:
            return self.params
        return jax.tree.map_with_path(
            lambda path, x: x.astype(self.dtype) if path[-1].key == "kernel" else x,
            self.params,
            is_leaf=is_matrix,
        )

    def logits(self, params: Params, x: Any, output: Vocabulary) -> jax.Array:
        """Returns float32 logits over the tokenizer's vocabulary, which leaves out any padding of
        the embedding. The output's table is from `output_table`."""
        table_VD = output.table_VD
        if self.int8 or self.backend.one_cpu:
            table = params.get("table") or Matrix(table_VD, table_VD.shape[1:], table_VD.shape[:1])
            logits = with_bias_and_cap(multiply(x, table, self.backend.one_cpu), output)
        else:
            logits = float32_logits(x, output)
        return logits[..., : self.tokenizer.vocab_size]

    def require_mlm_head(self, purpose: str) -> None:
        if "mlm" not in self.params["heads"]:
            raise UserError(
                f"{purpose} needs a masked language model's head, and {self.name} has none. Give "
                "a model that was saved with it."
            )
