"""Checks of the libraries, the devices, the collectives between them, and the kernels."""

import importlib
import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from bertjax import __version__
from bertjax.check.worker import REINSTALL, Outcome
from bertjax.errors import first_line
from bertjax.kernels.backend import cuda_capability
from bertjax.kernels.candidates import Candidate, triton_obstacle
from bertjax.kernels.choice import survey
from bertjax.kernels.hardware import PCI, has_nvidia_card, has_tpu
from bertjax.sharding import hosts

LIBRARIES = re.compile(
    r"jax|jaxlib|flax|optax|orbax-checkpoint|numpy|libtpu|(jax-)?triton|jax-cuda\d+-plugin"
    r"|nvidia-(cudnn|nccl)(-cu\d+)?"
)
_EXTRAS = "pip install '.[cuda13]' with a driver of version 580 or later, or else '.[cuda]'"


VALUES = 2**20
"""Values sent by all devices together: enough to use the same protocols as real gradients."""
AXIS = "devices"

REMEDY_FOR_DEVICES = (
    "On GPUs, run again with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 cures it, the links between "
    f"the cards are at fault; in a container, raise --shm-size. Or {REINSTALL}."
)
REMEDY_FOR_HOSTS = (
    "Let the hosts reach each other on every port. On GPUs, run again with NCCL_DEBUG=INFO, and "
    "name the network interface in NCCL_SOCKET_IFNAME."
)


REMEDY_FOR_KERNELS = (
    "--compute.kernels auto leaves out a kernel that fails its trial, and --compute.kernels "
    f"reference avoids them all. To mend it, {REINSTALL}."
)


def check_libraries() -> Outcome:
    """Lists the versions, which must be the same on every host."""
    installed = {
        (each.name or "").lower().replace("_", "-"): each.version
        # Of two copies, the earlier on the path is the one that gets imported.
        for each in reversed(list(importlib.metadata.distributions()))
    }
    versions = {"bertjax": __version__, "Python": platform.python_version()}
    versions |= {name: installed[name] for name in sorted(installed) if LIBRARIES.fullmatch(name)}
    first, *others = hosts.gather(versions)
    for host, theirs in enumerate(others, 1):
        if names := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
            pairs = (f"{n} {first.get(n, 'none')} and {theirs.get(n, 'none')}" for n in names)
            reason = f"Hosts 0 and {host} differ: {', '.join(pairs)}."
            return Outcome("failed", reason, "Install the same versions on every host.")
    return Outcome("passed", ", ".join(f"{name} {each}" for name, each in versions.items()) + ".")


def check_devices() -> Outcome:
    """Multiplies matrices on each of this host's devices, and compares the result with NumPy's."""
    # Products and sums of these small integers are exact in float32.
    left, right = np.random.default_rng(0).integers(-8, 9, (2, 512, 512)).astype(np.float32)
    wanted = left @ right
    for device in jax.local_devices():
        if wrong := np.count_nonzero(_product(*jax.device_put((left, right), device)) != wanted):
            return Outcome(
                "failed",
                f"Device {device.id} ({device.device_kind}) got {wrong:,} of the {wanted.size:,} "
                "entries of a matrix product wrong.",
                "If the other devices are right, replace this one or leave it out. If none is, "
                f"{REINSTALL}.",
            )
    where = f" on {jax.process_count()} hosts" * (jax.process_count() > 1)
    kind = jax.local_devices()[0].device_kind
    reason = f"{jax.device_count()} x {kind}{where}. Each one's matrix product equals NumPy's."
    return Outcome("passed", reason)


def _product(left: jax.Array, right: jax.Array) -> np.ndarray:
    return np.asarray(jnp.matmul(left, right, precision="highest"))


def check_accelerator(pci: Path = PCI) -> Outcome:
    """Fails if the machine has a TPU chip or an NVIDIA GPU, and JAX has fallen back to the CPU."""
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        limit = (device.memory_stats() or {}).get("bytes_limit")
        memory = f", with {limit / 2**30:.1f} GiB to allocate" if limit else ""
        runtime = " ".join(device.client.platform_version.split())
        return Outcome("passed", f"JAX uses the {device.device_kind}{memory} ({runtime}).")
    if has_tpu(pci):
        found = "a TPU chip"
        remedy = "Run pip install '.[tpu]', and end any other process that holds the chip."
    elif gpu := _gpu_with_driver():
        found = gpu
        remedy = f"Run {_EXTRAS}. Check that CUDA_VISIBLE_DEVICES does not hide the GPU."
    elif has_nvidia_card(pci):
        found = "an NVIDIA GPU that no driver answers for"
        remedy = (
            "Install NVIDIA's driver, or start the container with its GPUs (docker run --gpus "
            f"all), until nvidia-smi lists it. Then run {_EXTRAS}."
        )
    else:
        return Outcome("skipped", "This machine has no TPU chip and no NVIDIA GPU.")
    if _cpu_was_chosen():
        reason = f"This machine has {found}, but JAX_PLATFORMS chooses the CPU."
        return Outcome("skipped", reason, "Unset JAX_PLATFORMS.")
    remedy += " To work on the CPU instead, set JAX_PLATFORMS=cpu."
    return Outcome("failed", f"This machine has {found}, but JAX uses only the CPU.", remedy)


def _cpu_was_chosen() -> bool:
    # Not JAX's own setting, which bertjax makes "cpu" where a GPU has no driver.
    return os.environ.get("JAX_PLATFORMS", "").startswith("cpu")


def _gpu_with_driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    name, _, driver = listed.stdout.partition("\n")[0].rpartition(", ")
    return f"a GPU ({name}, driver {driver})" if name else None


def check_triton() -> Outcome:
    """Imports the libraries of the fused GPU kernels, where the GPU can run them."""
    device, remedy = jax.local_devices()[0], f"Run {_EXTRAS}."
    if cuda_capability(device) < 80:
        return Outcome("skipped", "It is for NVIDIA GPUs of compute capability 8.0 or later.")
    if obstacle := triton_obstacle(device):
        return Outcome("skipped", f"Training works, but not on the fused path: {obstacle}.", remedy)
    for name in ("triton", "jax_triton"):
        try:
            importlib.import_module(name)
        except Exception as error:  # A damaged installation fails in any way.
            return Outcome("failed", f"{name} does not import: {first_line(error)}", remedy)
    return Outcome("passed", "triton and jax_triton import, in versions that suit this JAX.")


def check_between_devices() -> Outcome:
    """Compares each collective among this host's devices with NumPy's result."""
    if jax.local_device_count() == 1:
        return Outcome("skipped", "This host has one device.")
    return _check(jax.local_devices(), f"{jax.local_device_count()} devices", REMEDY_FOR_DEVICES)


def check_between_hosts() -> Outcome:
    """Compares each collective among all the hosts' devices with NumPy's result."""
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


def check_kernel(candidate: Candidate) -> Outcome:
    """Tests one kernel against the reference, without the cache of trials."""
    [(_, status, reason)] = survey(jax.local_devices()[0], [candidate])
    sentence = f"{reason[:1].upper()}{reason[1:].removesuffix('.')}."
    return Outcome(status, sentence, REMEDY_FOR_KERNELS if status == "failed" else None)
