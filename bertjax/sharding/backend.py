"""Builds the backend for a model on a mesh, in training and in inference."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
from jax.sharding import Mesh

from bertjax.config import ComputeConfig, ModelConfig
from bertjax.kernels.backend import Backend, choose_dot
from bertjax.kernels.candidates import Workload
from bertjax.kernels.choice import Choice, choose
from bertjax.models.transformer import attention_specs
from bertjax.sharding import hosts, rules
from bertjax.sharding.matrices import over_matrices
from bertjax.sharding.mesh import is_one_cpu

FIELDS = {
    "attention": "attention",
    "norm": "add_norm",
    "rotary": "rotate",
    "cross-entropy": "vocabulary_loss",
}


def workload_of(
    model: ModelConfig, dtype: str, length: int, *, packed: bool, training: bool, logits: bool
) -> Workload:
    """Returns what the choice of kernels needs to know about a model and its batches."""
    specs = attention_specs(model)
    if not training:
        specs = tuple(dataclasses.replace(spec, dropout=0.0) for spec in specs)
    return Workload(
        dtype=dtype,
        length=length,
        heads=model.heads,
        head_size=model.head_size,
        specs=tuple(dict.fromkeys(specs)),
        dropout=model.dropout * training,
        vocabulary=model.vocab_size if logits else None,
        packed=packed,
        training=training,
        norm_kind=model.norm_kind,
        rotary=model.positions == "rotary",
        qk_norm=model.qk_norm,
        soft_cap=model.soft_cap if logits else None,
    )


def make_backend(
    compute: ComputeConfig,
    workload: Workload,
    mesh: Mesh,
    recorded: Mapping[str, str] | None = None,
) -> tuple[Backend, Choice]:
    """Chooses the kernels, and returns the backend with that choice. Every host must call this."""
    devices = list(mesh.devices.flat)
    device = next((d for d in devices if d.process_index == jax.process_index()), devices[0])
    options = {"gather": hosts.gather} if mesh.is_multi_process else {}
    choice = choose(compute, workload, device, devices=mesh.size, recorded=recorded, **options)
    spread = functools.partial(rules.spread, mesh)
    kernels = {
        FIELDS[operation]: candidate.build(device, workload, spread)
        for operation, candidate in choice.kernels.items()
        if candidate
    }
    scan = device.platform == "tpu" if compute.scan is None else compute.scan
    backend = Backend(
        jax.numpy.dtype(workload.dtype),
        scan=scan and workload.training,
        remat=compute.remat,
        place=functools.partial(rules.place, mesh),
        over_matrices=functools.partial(over_matrices, mesh),
        shares_heads=mesh.shape["tensor"] > 1,
        dot=choose_dot(device),
        one_cpu=is_one_cpu(mesh),
    )
    return dataclasses.replace(backend, **kernels), choice  # type: ignore[arg-type]
