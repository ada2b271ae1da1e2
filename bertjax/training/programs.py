"""The training and evaluation steps, compiled for a mesh, and the batches that they are fed."""

import dataclasses
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Compiled

from bertjax.batching.batches import Batch, Batches, prefetch
from bertjax.batching.packing import Layout
from bertjax.checkpoints.records import read_kernels, write_kernels
from bertjax.config import TrainingConfig
from bertjax.kernels.backend import Backend, choose_dtype
from bertjax.kernels.compiler import compile_with, memory_of, options_for
from bertjax.models.transformer import flops_per_token
from bertjax.sharding import rules
from bertjax.sharding.backend import make_backend, workload_of
from bertjax.sharding.hosts import on_leader
from bertjax.sharding.mesh import row_shards
from bertjax.tasks.task import Objective, Params
from bertjax.training.state import State, shardings_of
from bertjax.training.step import Terms, evaluation_step, train_step, train_steps

log = logging.getLogger(__name__)


# About the FLOPs that a device could do while one layer compiles. They are fixed and not measured,
# since a resumed run must choose the same shape buckets.
CPU_FLOPS, ACCELERATOR_FLOPS = 2e11, 1e15

LARGE_ON_CPU = 2**27
"""The bytes of scratch or of state from which a CPU waits rather than hold a second copy."""
FREEING_SECONDS = 0.002


class Programs:
    """The compiled steps. Each shape of batch is compiled once, and that time is counted apart."""

    def __init__(
        self,
        config: TrainingConfig,
        task: Objective,
        mesh: Mesh,
        layout: Layout,
        like: State,
        run: Path | None = None,
    ) -> None:
        self.backend, self.description = _choose_backend(config, task, mesh, layout, run)
        self.options = options_for(mesh.devices.flat[0], config.deterministic)
        self.accumulation = layout.accumulation
        self.compile_seconds = 0.0
        self.on_cpu = mesh.devices.flat[0].platform == "cpu"
        self._mesh = mesh
        self._compiled: dict[Any, Compiled] = {}
        # XLA serializes the whole program to answer, which takes as long as a small model's step.
        self._memory_of = functools.cache(memory_of)
        self._train, self._train_several = (
            jax.jit(
                functools.partial(function, config, task, self.backend),
                out_shardings=(shardings_of(like), rules.replicated(mesh)),
                donate_argnums=0,
            )
            for function in (train_step, train_steps)
        )
        self._evaluate = jax.jit(
            functools.partial(evaluation_step, config, task, self.backend),
            out_shardings=rules.replicated(mesh),
        )

    def put(self, batch: Batch) -> Batch:
        """Moves this host's rows to its devices."""
        sharding = rules.batch_sharding(self._mesh, _is_stacked(batch))
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), batch)

    def train(self, state: State, batch: Batch, *steps: int) -> tuple[State, Terms]:
        """Runs one step, or several if the batch is stacked. `state` is donated."""
        numbers = np.array(steps if _is_stacked(batch) else steps[0], np.int32)
        program = self.training_program(state, batch)
        if self.on_cpu and self._memory_of(program).scratch >= LARGE_ON_CPU:
            # XLA frees a step's scratch just after its results are ready. A step that is queued
            # behind it starts sooner than that, and so takes a second copy.
            jax.block_until_ready(state)
            time.sleep(FREEING_SECONDS)
        return program(state, batch, numbers)

    def evaluate(self, params: Params, batch: Batch) -> tuple[Terms, Terms]:
        return self._program("evaluation", self._evaluate, params, batch)(params, batch)

    def training_program(self, state: State, batch: Batch) -> Compiled:
        """Returns the compiled step without running it, so the arguments may be mere shapes."""
        jitted = self._train_several if _is_stacked(batch) else self._train
        numbers = np.zeros(batch.tokens.shape[:-3], np.int32)
        return self._program("training", jitted, state, batch, numbers)

    def forget(self) -> None:
        """Drops the compiled programs."""
        self._compiled.clear()
        self._memory_of.cache_clear()

    def _program(self, name: str, jitted: Any, weights: Any, batch: Batch, *rest: Any) -> Compiled:
        key = (name, batch.shapes)
        if key not in self._compiled:
            jax.block_until_ready(weights)  # So that no training is counted as compiling.
            started = time.perf_counter()
            try:
                with self.backend.precision():
                    lowered = jitted.lower(weights, batch, *rest)
                    self._compiled[key], self.options = compile_with(lowered, self.options)
            finally:
                seconds = time.perf_counter() - started
                self.compile_seconds += seconds
            *outer, rows, length = batch.tokens.shape
            shape = " x ".join(map(str, [*(size for size in outer if size > 1), rows, length]))
            log.info(f"Compiled the {name} step for {shape} tokens in {seconds:.1f} s.")
        return self._compiled[key]


def _is_stacked(batch: Batch) -> bool:
    return batch.tokens.ndim == 4


def _choose_backend(
    config: TrainingConfig, task: Objective, mesh: Mesh, layout: Layout, run: Path | None = None
) -> tuple[Backend, str]:
    """Returns the backend, and a line that describes it.

    A run records its kernels, and keeps them while its devices and settings stay the same.
    """
    compute, device = config.compute, mesh.devices.flat[0]
    dtype, logits = choose_dtype(compute, device).name, task.predicted_share > 0
    workload = workload_of(
        config.model, dtype, layout.length, packed=layout.pack, training=True, logits=logits
    )
    if run is None:
        backend, choice = make_backend(compute, workload, mesh)
    else:
        conditions = {"device": device.device_kind, "devices": mesh.size, "dtype": dtype}
        conditions |= {"compute.kernels": compute.kernels, "compute.attention": compute.attention}
        recorded = on_leader(lambda: read_kernels(run, layout.length, conditions))
        backend, choice = make_backend(compute, workload, mesh, recorded)
        if choice.names != recorded:
            on_leader(lambda: write_kernels(run, layout.length, conditions, choice.names))
    # Several CPU devices simulate an accelerator, so they compute the loss as one does.
    if backend.one_cpu and compute.kernels == "auto":
        backend = dataclasses.replace(backend, chunks_loss=True)
    layers = ("scanned" if backend.scan else "unrolled") + " layers" + " with remat" * backend.remat
    return backend, f"{choice.description}, {dtype}, {layers}"


def layout_for(config: TrainingConfig, mesh: Mesh, length: int, steps: int, pack: bool) -> Layout:
    """Returns how a phase's examples are laid out in rows. The layout knows what a compilation
    costs in rows of training, which bounds the number of shape buckets."""
    compute, on_cpu = config.compute, mesh.devices.flat[0].platform == "cpu"
    compiling = (config.model.layers + 2) * (CPU_FLOPS if on_cpu else ACCELERATOR_FLOPS)
    one_row = (
        max(1, steps) * compute.accumulation * length * flops_per_token(config.model, length, 0)
    )
    # Steps that share a call must share a shape.
    cost = compiling / one_row if compute.steps_per_call == 1 else math.inf
    return Layout(length, row_shards(mesh), compute.accumulation, pack, cost)


class Call(NamedTuple):
    """The input of one call to the compiled step, which may run several steps."""

    steps: list[int]
    """The steps, counted from 0."""
    batch: Batch
    """On the devices. Several steps' batches are stacked."""
    tokens: list[int]
    """The number of tokens in each step, without padding."""


def load_calls(
    batches: Batches,
    first: int,
    steps: Iterable[int],
    size: int,
    ends_call: Callable[[int], bool],
    put: Callable[[Batch], Batch],
) -> Iterator[Call]:
    """Yields the calls for these steps, loaded ahead in the background.

    A call has `size` steps or one, so that only two programs are compiled. `first` is the phase's
    first step, and `ends_call` says whether the loop needs the state after a step.
    """
    load = functools.partial(_load, batches, first, size, put)
    return itertools.chain.from_iterable(prefetch(load, _groups(steps, size, ends_call)))


def _groups(
    steps: Iterable[int], size: int, ends_call: Callable[[int], bool]
) -> Iterator[list[int]]:
    group: list[int] = []
    for step in steps:
        group.append(step)
        if (step + 1) % size == 0 or len(group) == size or ends_call(step + 1):
            yield group
            group = []
    if group:
        yield group


def _load(
    batches: Batches, first: int, size: int, put: Callable[[Batch], Batch], steps: list[int]
) -> list[Call]:
    rows, tokens = zip(*(batches.load(step - first) for step in steps), strict=True)
    if len(steps) == size > 1 and len({batch.shapes for batch in rows}) == 1:
        return [Call(steps, put(jax.tree.map(lambda *each: np.stack(each), *rows)), list(tokens))]
    return [Call([s], put(batch), [n]) for s, batch, n in zip(steps, rows, tokens, strict=True)]
