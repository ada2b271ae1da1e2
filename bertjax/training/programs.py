"""The steps, compiled for a mesh with the fastest kernels that suit the model."""

import functools
import logging
import time
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from bertjax.config import TrainingConfig
from bertjax.data.batches import Batch
from bertjax.data.packing import Layout
from bertjax.kernels.backend import Backend, choose_attention, choose_dtype
from bertjax.sharding import rules
from bertjax.tasks.task import Objective, Params
from bertjax.training.state import State, shardings_of
from bertjax.training.step import Terms, evaluation_step, train_step

log = logging.getLogger(__name__)


def choose_backend(config: TrainingConfig, mesh: Mesh, layout: Layout) -> tuple[Backend, str]:
    """The backend, and a line that describes it."""
    compute, device = config.compute, mesh.devices.flat[0]
    kernel, attention = choose_attention(
        config.model,
        compute,
        device,
        length=layout.length,
        packed=layout.pack,
        spread=functools.partial(rules.spread, mesh),
        shards=layout.shards,
    )
    dtype = choose_dtype(compute, device)
    scan = device.platform == "tpu" if compute.scan is None else compute.scan
    backend = Backend(dtype, kernel, scan, compute.remat, functools.partial(rules.place, mesh))
    layers = ("scanned" if scan else "unrolled") + " layers" + (" with remat" * compute.remat)
    return backend, f"{attention}, {dtype.name}, {layers}"


class Programs:
    """Compiles once for each shape of batch, ahead of the call, so that time is counted apart."""

    def __init__(
        self, config: TrainingConfig, task: Objective, mesh: Mesh, layout: Layout, like: State
    ) -> None:
        self.backend, self.description = choose_backend(config, mesh, layout)
        self.compile_seconds = 0.0
        self._mesh = mesh
        self._compiled: dict[Any, Any] = {}
        gpu = mesh.devices.flat[0].platform == "gpu"
        self._options = {"xla_gpu_deterministic_ops": True} if config.deterministic and gpu else {}
        self._train = jax.jit(
            functools.partial(train_step, config, task, self.backend),
            out_shardings=(shardings_of(like), rules.replicated(mesh)),
            donate_argnums=0,
        )
        self._evaluate = jax.jit(
            functools.partial(evaluation_step, config, task, self.backend),
            out_shardings=rules.replicated(mesh),
        )

    def put(self, batch: Batch) -> Batch:
        """Moves this host's rows to its devices."""
        sharding = rules.batch_sharding(self._mesh)
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), batch)

    def train(self, state: State, batch: Batch, step: int) -> tuple[State, Terms]:
        return self._call("training", self._train, batch, (state, batch, np.int32(step)))

    def evaluate(self, params: Params, batch: Batch) -> tuple[Terms, Terms]:
        return self._call("evaluation", self._evaluate, batch, (params, batch))

    def _call(self, name: str, jitted: Any, batch: Batch, arguments: tuple[Any, ...]) -> Any:
        key = (name, *(x.shape for x in jax.tree.leaves(batch)))
        if key not in self._compiled:
            jax.block_until_ready(arguments)  # So that no step's time hides in the compiler's.
            started = time.perf_counter()
            with self.backend.precision():
                self._compiled[key] = jitted.lower(*arguments).compile(self._options)
            seconds = time.perf_counter() - started
            self.compile_seconds += seconds
            shape = " x ".join(map(str, batch.tokens.shape[len(batch.tokens) == 1 :]))
            log.info(f"Compiled the {name} step for {shape} tokens in {seconds:.1f} s.")
        return self._compiled[key](*arguments)
