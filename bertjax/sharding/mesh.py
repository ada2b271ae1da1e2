"""The device mesh, whose axes are data, fsdp and tensor."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from bertjax.errors import UserError, suggestion
from bertjax.kernels.hardware import warn_of_gpu_fault

AXES = ("data", "fsdp", "tensor")
ROWS = ("data", "fsdp")
"""The axes over which a batch's rows are sharded."""


def make_mesh(spec: str, devices: Sequence[Any] | None = None) -> Mesh:
    """Builds a mesh from text such as "fsdp=2,tensor=2". Unless named, data takes the rest."""
    warn_of_gpu_fault()
    devices = list(devices or jax.devices())
    shape = mesh_shape(spec, len(devices), devices[0].device_kind)
    used = devices[: math.prod(shape)]
    if len({d.process_index for d in used}) < len({d.process_index for d in devices}):
        raise UserError(f"The mesh {spec} leaves a host with no device. Leave data out of it.")
    if len({getattr(device, "slice_index", 0) for device in used}) > 1:
        grid = across_slices(shape, used)
    else:
        # jax.make_mesh refuses an axis that is not whole sides of a slice, as fsdp=8 on 4 x 4.
        grid = mesh_utils.create_device_mesh(shape, used, allow_split_physical_axes=True)
    return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * 3)


def mesh_shape(spec: str, count: int, kind: str) -> tuple[int, ...]:
    """Returns the size of each axis, on `count` devices of this kind."""
    sizes = _parse(spec)
    named = math.prod(sizes.values())
    if named > count or ("data" not in sizes and count % named):
        raise UserError(
            f"The mesh {spec} needs {'' if 'data' in sizes else 'a multiple of '}{named} devices, "
            f"and there {'is' if count == 1 else 'are'} {count} ({kind})."
        )
    sizes.setdefault("data", count // named)
    return tuple(sizes.get(axis, 1) for axis in AXES)


def across_slices(shape: tuple[int, ...], devices: Sequence[Any]) -> np.ndarray:
    """Returns the grid of devices for a job on several slices."""
    slices = len({device.slice_index for device in devices})
    between = split_by_slices(shape, slices, is_tpu=devices[0].platform == "tpu")
    within = tuple(size // parts for size, parts in zip(shape, between, strict=True))
    return mesh_utils.create_hybrid_device_mesh(
        within, between, devices, allow_split_physical_axes=True
    )


def split_by_slices(shape: tuple[int, ...], slices: int, is_tpu: bool) -> tuple[int, int, int]:
    """Returns the number of slices that each axis crosses.

    The network between TPU slices is slow, so only the data axis crosses it, with one all-reduce a
    step. JAX calls each GPU machine a slice too, and there fsdp may cross as well.
    """
    data, fsdp, _ = shape
    by_data = math.gcd(data, slices)
    by_fsdp = slices // by_data
    if by_fsdp > 1 and (is_tpu or fsdp % by_fsdp):
        raise UserError(
            f"The devices lie in {slices} slices, so the mesh's data axis must be a multiple of "
            f"{slices}, and it is {data}. Lower fsdp or tensor to fit one slice."
        )
    return by_data, by_fsdp, 1


def _parse(spec: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for part in spec.replace(" ", "").split(",") if spec.strip() else []:
        axis, _, size = part.partition("=")
        if not size.isdecimal() or not int(size) or axis in sizes:
            raise UserError(f"Cannot read the mesh {spec!r}. Write it as data=2,fsdp=2,tensor=2.")
        if axis not in AXES:
            raise UserError(f"The mesh has no axis {axis}. {suggestion(axis, AXES)}")
        sizes[axis] = int(size)
    return sizes


def is_one_cpu(mesh: Mesh) -> bool:
    return mesh.size == 1 and mesh.devices.flat[0].platform == "cpu"


def row_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in ROWS)


def local_row_shards(mesh: Mesh) -> list[int]:
    """Returns the indices of the batch's shards that this host's devices hold."""
    by_shard = mesh.devices.reshape(row_shards(mesh), -1)
    host = jax.process_index()
    return [
        i for i, devices in enumerate(by_shard) if any(d.process_index == host for d in devices)
    ]
