"""Checks of the collectives that a mesh relies on, against values worked out in NumPy."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from bertjax.check.outcomes import REINSTALL, Outcome

VALUES = 2**20
"""Sent by all the devices together: enough for the protocols that carry a step's gradients."""
AXIS = "devices"

REMEDY_FOR_DEVICES = (
    "On GPUs, run again with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 cures it, the links between "
    f"the cards are at fault; in a container, raise --shm-size. Or {REINSTALL}."
)
REMEDY_FOR_HOSTS = (
    "Let the hosts reach each other on every port. On GPUs, run again with NCCL_DEBUG=INFO, and "
    "name the network interface in NCCL_SOCKET_IFNAME."
)


def check_between_devices() -> Outcome:
    if jax.local_device_count() == 1:
        return Outcome("skipped", "This host has one device.")
    return _check(jax.local_devices(), f"{jax.local_device_count()} devices", REMEDY_FOR_DEVICES)


def check_between_hosts() -> Outcome:
    if jax.process_count() == 1:
        return Outcome("skipped", "There is one host.")
    among = f"{jax.device_count()} devices on {jax.process_count()} hosts"
    return _check(jax.devices(), among, REMEDY_FOR_HOSTS)


def _check(devices: Sequence[Any], among: str, remedy: str) -> Outcome:
    count, mesh = len(devices), Mesh(np.array(devices), (AXIS,))
    # Each device has a piece for every device. Sums of these small integers are exact in any order.
    shape = (count, count, max(1, VALUES // count**2))
    sent = np.random.default_rng(0).integers(0, 256, shape).astype(np.float32)
    total = sent.sum(0)
    wanted = {
        "all-reduce": np.broadcast_to(total, shape),
        "all-gather": np.broadcast_to(sent[:, 0], shape),
        "reduce-scatter": total,
        "all-to-all": sent.swapaxes(0, 1),
        "permute": np.roll(sent, 1, 0),
    }
    spec = jax.P(AXIS)
    placed = jax.make_array_from_callback(shape, NamedSharding(mesh, spec), sent.__getitem__)
    exchange = jax.shard_map(_exchange, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    wrong = [
        f"{name} on device {shard.device.id}"
        for name, received in jax.jit(exchange)(placed).items()
        for shard in received.addressable_shards
        if not np.array_equal(shard.data, wanted[name][shard.index])
    ]
    if wrong:
        more = f", and {len(wrong) - 1} more results" * (len(wrong) > 1)
        return Outcome("failed", f"Among {among}, these were wrong: {wrong[0]}{more}.", remedy)
    return Outcome("passed", f"Exact among {among}: {', '.join(wanted)}.")


def _exchange(block: Array) -> dict[str, Array]:
    pieces, count = block[0], block.shape[1]
    ring = [(source, (source + 1) % count) for source in range(count)]
    received = {
        "all-reduce": lax.psum(pieces, AXIS),
        "all-gather": lax.all_gather(pieces[0], AXIS),
        "reduce-scatter": lax.psum_scatter(pieces, AXIS),
        "all-to-all": lax.all_to_all(pieces, AXIS, 0, 0),
        "permute": lax.ppermute(pieces, AXIS, ring),
    }
    return {name: each[None] for name, each in received.items()}
