"""Runs each side of a workload in a process of its own, so that it has the whole device."""

import logging
import multiprocessing
import re
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

from bertjax.bench import inference, training
from bertjax.bench.measuring import peak_resident_bytes
from bertjax.bench.peers import find_peer, time_peers
from bertjax.config import BenchConfig
from bertjax.errors import UserError
from bertjax.kernels.backend import choose_dtype
from bertjax.kernels.hardware import gpu_fault, keep_freed_memory

log = logging.getLogger(__name__)

# Each workload's function, and the script in benchmarks/ that does the same work in transformers.
WORKLOADS = {
    **dict.fromkeys(training.PRETRAINING, (training.time_pretraining, "pretrain")),
    **dict.fromkeys(training.FINETUNING, (training.time_finetuning, "finetune")),
    "decode": (inference.time_decoding, "inference"),
    "decode-batch": (inference.time_decoding, "inference"),
    "encode": (inference.time_encoding, "inference"),
    "cache": (inference.time_cache, None),
}


def run(config: BenchConfig) -> Iterator[dict[str, Any]]:
    python = find_peer(config)
    for workload in _feasible(config):
        script = WORKLOADS[workload][1]
        with tempfile.TemporaryDirectory(prefix="bertjax-bench-") as name:
            log.info(f"Timing bertjax on {workload}.")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                result = pool.submit(_time_ours, config, workload, Path(name)).result()
            if warning := result.pop("warning"):
                log.warning(warning)
            if script and python and result["platform"] != "tpu":
                result["peers"] = time_peers(config, python, script, result["platform"], Path(name))
        ours, peers = result["ours"], result["peers"].values()
        for peer in peers:
            peer["ratio"] = ours["tokens_per_second"] / peer["tokens_per_second"]
            if "mfu" in ours:  # Both sides are credited with the same work for a token.
                peer["mfu"] = ours["mfu"] / peer["ratio"]
        yield result | {"ratio": min((peer["ratio"] for peer in peers), default=None)}


def _feasible(config: BenchConfig) -> list[str]:
    """Without GLUE's files, the default leaves fine-tuning out. Asked for by name, it fails."""
    lacking = [name for name in config.workloads if name in training.FINETUNING and not config.glue]
    if lacking:
        message = f"To time {' and '.join(lacking)}, give --glue, the folder with MRPC and SST-2."
        if config.workloads != BenchConfig().workloads:
            raise UserError(message)
        log.warning(message)
    return [name for name in config.workloads if name not in lacking]


class _KernelsLog(logging.Handler):
    """Keeps the kernels that a run names in its log, which are those that it really used."""

    kernels: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.fullmatch(r"Kernels: (.*?)\.(?: MFU is of .*)?", record.getMessage(), re.S):
            self.kernels = found[1]
        elif record.levelno >= logging.ERROR:
            print(self.format(record), file=sys.stderr)


def _time_ours(config: BenchConfig, workload: str, folder: Path) -> dict[str, Any]:
    announced = _KernelsLog()
    logger = logging.getLogger("bertjax")
    logger.setLevel(logging.INFO)
    logger.addHandler(announced)
    logger.propagate = False
    keep_freed_memory()  # The entry points do this first, but here JAX starts before them.
    jax.config.update("jax_enable_compilation_cache", False)
    device = jax.devices()[0]
    result: dict[str, Any] = {"workload": workload, "platform": device.platform}
    result |= {"device": device.device_kind, "dtype": choose_dtype(config.compute, device).name}
    result |= {"peers": {}} | WORKLOADS[workload][0](config, workload, folder)
    result |= {"kernels": result.get("kernels", announced.kernels), "warning": gpu_fault()}
    on_device = (device.memory_stats() or {}).get("peak_bytes_in_use")
    result["ours"]["peak_bytes"] = peak_resident_bytes() if device.platform == "cpu" else on_device
    return result
