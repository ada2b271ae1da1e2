"""Compiles one phase's training step, just as the loop would. It runs through `isolated`."""

import contextlib
import functools
import logging
import os
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from bertjax.config import PretrainConfig
from bertjax.data.batches import Batch
from bertjax.data.packing import Layout
from bertjax.kernels.cross_entropy import VOCABULARY_MULTIPLE
from bertjax.planning import reading
from bertjax.planning.cards import JAX_SHARE, Machine
from bertjax.planning.slices import Slice
from bertjax.planning.stand_ins import fullest_batch
from bertjax.planning.triton_kernels import DUMP_VARIABLE, resources
from bertjax.sharding import rules
from bertjax.sharding.mesh import make_mesh, row_shards
from bertjax.training.memory import Need, measure
from bertjax.training.programs import Programs
from bertjax.training.resolving import default_task
from bertjax.training.room import bytes_per_device
from bertjax.training.state import abstract_state


@dataclass(frozen=True)
class Step:
    """A compiled step, or one that the compiler had no room for, which has no text."""

    device_kind: str
    limit: int
    mesh: dict[str, int]
    parameters: int
    state_bytes: int
    rows: int
    """For each chip, in one micro-batch."""
    need: Need
    kernels: str
    options: dict[str, Any]
    seconds: float
    text: str | None
    excess_logits: list[tuple[int, ...]] | None
    triton: dict[str, dict[str, int]]
    """What each Triton kernel takes of a GPU's core."""
    warnings: list[str]


def compile_step(config: PretrainConfig, length: int, target: Slice | Machine, slices: int) -> Step:
    with target.answering_for_cudnn() if isinstance(target, Machine) else contextlib.nullcontext():
        return _compile_step(config, length, target.devices(slices))


def _compile_step(config: PretrainConfig, length: int, devices: list[Any]) -> Step:
    warnings = BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("bertjax").addHandler(warnings)

    task, compute = default_task(config), config.compute
    mesh = make_mesh(config.mesh, devices)
    layout = Layout(length, row_shards(mesh), compute.accumulation, compute.pack and task.packs)
    like = abstract_state(config.model, task, mesh)
    programs = Programs(config, task, mesh, layout, like)
    abstract = functools.partial(jax.ShapeDtypeStruct, sharding=rules.batch_sharding(mesh))
    batch = jax.tree.map(lambda x: abstract(x.shape, x.dtype), fullest_batch(config, layout))
    need, program = measure(programs, like, batch)
    text = program.as_text() if program else None
    return Step(
        device_kind=devices[0].device_kind,
        limit=_limit(devices[0]),
        mesh=dict(mesh.shape),
        parameters=sum(x.size for x in jax.tree.leaves(like.params)),
        state_bytes=bytes_per_device(like),
        rows=batch.tokens.shape[1] // layout.shards,
        need=need,
        kernels=programs.description,
        options=programs.options,
        seconds=programs.compile_seconds,
        text=text,
        excess_logits=_excess_logits(text, config, mesh, batch) if text else None,
        triton=resources(Path(os.environ[DUMP_VARIABLE])),
        warnings=[record.getMessage() for record in warnings.buffer],
    )


def _limit(device: Any) -> int:
    """The bytes that a run would have."""
    if device.platform != "gpu":
        return device.device_memory_bytes_limit
    given = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(
        "XLA_PYTHON_CLIENT_MEM_FRACTION"
    )
    return int(float(given or JAX_SHARE) * device.device_memory_bytes_limit)


def _excess_logits(
    text: str, config: PretrainConfig, mesh: Mesh, batch: Batch
) -> list[tuple[int, ...]]:
    _, rows, positions = (batch.tables["mlm"]["slot"] if batch.tables else batch.tokens).shape
    size, hidden, tensor = config.model.vocab_size or 0, config.model.hidden, mesh.shape["tensor"]
    padded = size + -size % VOCABULARY_MULTIPLE
    share = (rows // row_shards(mesh), positions, padded // tensor)
    fsdp = mesh.shape["fsdp"]
    in_parts = {(*parts, hidden // fsdp) for parts in ((), (1,), (fsdp,), (fsdp * tensor,))}
    return reading.excess_logits(text, share, padded, in_parts | {(hidden,)})
