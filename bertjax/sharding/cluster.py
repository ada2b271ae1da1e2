"""Finds the job's other hosts and connects to them. A lone machine asks the network nothing."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from bertjax.config import ClusterConfig
from bertjax.errors import UserError, first_line
from bertjax.kernels.chips import PCI, has_tpu
from bertjax.terminal import console

START_SECONDS = 900


def join(config: ClusterConfig) -> None:
    """Connects to the job's other hosts, if it has any, which must come before JAX is first used.
    From then on only host 0 logs and prints."""
    how = None if jax.distributed.is_initialized() else find_cluster(config, os.environ)
    if how and not _started_alone(how):
        # It would swallow SIGTERM while data is prepared. The loop has its own way to stop.
        jax.config.update("jax_enable_preemption_service", False)
        try:
            jax.distributed.initialize(
                **how,
                initialization_timeout=START_SECONDS,
                heartbeat_timeout_seconds=config.timeout_seconds,
                shutdown_timeout_seconds=config.timeout_seconds,
            )
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"Cannot join the other hosts: {first_line(error)} Run the same command on each, "
                "before anything else uses JAX, or give --hosts.count 1 to work alone."
            ) from None
    if jax.process_index():
        console.quiet = True


def _started_alone(how: Mapping[str, Any]) -> bool:
    """Whether JAX is already running on a TPU VM that is no part of a pod. Any TPU VM might be in
    one, but libtpu finds a pod's other hosts by itself, so a running JAX knows their number."""
    on_tpu_vm = how["cluster_detection_method"] == "gcetpu"
    one_slice = int(os.environ.get("MEGASCALE_NUM_SLICES") or 1) == 1
    return on_tpu_vm and one_slice and _jax_has_started() and jax.process_count() == 1


def _jax_has_started() -> bool:
    # Every public way to ask would start it.
    from jax._src.xla_bridge import backends_are_initialized

    return backends_are_initialized()


def find_cluster(
    config: ClusterConfig, environment: Mapping[str, str], pci: Path = PCI
) -> dict[str, Any] | None:
    """The arguments for jax.distributed, or None to work alone."""
    given = (config.coordinator, config.count, config.index)
    if config.count == 1:
        return None
    if given != (None, None, None):
        return _explicit(*given)
    if "SLURM_STEP_NODELIST" in environment and int(environment.get("SLURM_NTASKS", 1)) > 1:
        return {"cluster_detection_method": "slurm"}
    if "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu") or not has_tpu(pci):
        return None
    if workers := environment.get("TPU_PROCESS_ADDRESSES", environment.get("TPU_WORKER_HOSTNAMES")):
        several = "," in workers or int(environment.get("MEGASCALE_NUM_SLICES") or 1) > 1
        return {"cluster_detection_method": "gketpu"} if several else None
    # Only a TPU VM's metadata server knows whether it is part of a pod.
    return None if "TPU_SKIP_MDS_QUERY" in environment else {"cluster_detection_method": "gcetpu"}


def _explicit(coordinator: str | None, count: int | None, index: int | None) -> dict[str, Any]:
    if coordinator is None or count is None or index is None:
        raise UserError("Give --hosts.coordinator, --hosts.count and --hosts.index together.")
    if not re.fullmatch(r"\S+:\d+", coordinator):
        raise UserError(f"--hosts.coordinator is {coordinator}. Give a port too: 10.0.0.2:1234.")
    local = coordinator.startswith(("127.", "localhost:"))
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator if local else None,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }
