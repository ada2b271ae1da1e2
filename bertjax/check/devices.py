"""Checks of the devices and their libraries."""

import importlib
import importlib.metadata
import platform
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from bertjax import __version__
from bertjax.check.outcomes import REINSTALL, Outcome
from bertjax.errors import first_line
from bertjax.kernels.backend import cuda_capability
from bertjax.kernels.candidates import triton_obstacle
from bertjax.kernels.chips import PCI, has_tpu
from bertjax.sharding import hosts

LIBRARIES = re.compile(
    r"jax|jaxlib|flax|optax|orbax-checkpoint|numpy|libtpu|(jax-)?triton|jax-cuda\d+-plugin"
    r"|nvidia-(cudnn|nccl)(-cu\d+)?"
)
NVIDIA, DISPLAY_CLASS = "0x10de", "0x03"
_EXTRAS = "pip install '.[cuda13]' with a driver of version 580 or later, or else '.[cuda]'"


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
    elif _has_nvidia_card(pci):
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
    return (jax.config.values["jax_platforms"] or "").startswith("cpu")


def _gpu_with_driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    name, _, driver = listed.stdout.partition("\n")[0].rpartition(", ")
    return f"a GPU ({name}, driver {driver})" if name else None


def _has_nvidia_card(pci: Path) -> bool:
    return any(
        vendor.read_text().strip() == NVIDIA
        and vendor.with_name("class").read_text().startswith(DISPLAY_CLASS)
        for vendor in pci.glob("*/vendor")
    )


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
