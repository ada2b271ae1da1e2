"""Times `pretrain` itself, and then transformers on the same batches.

Each side runs in a process of its own, so that it has the whole device.
"""

import dataclasses
import importlib.util
import json
import logging
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bertjax import pretrain
from bertjax.checkpoints.run_record import read_run_record
from bertjax.config import BenchConfig, PretrainConfig
from bertjax.kernels.allocator import keep_freed_memory
from bertjax.presets import load_config, shipped_folder
from bertjax.sharding.mesh import make_mesh
from bertjax.terminal import show_log
from bertjax.text.loading import load_tokenizer
from bertjax.training.history import read_entries
from bertjax.training.phases import build_phases
from bertjax.training.programs import choose_backend
from bertjax.training.resolving import default_task
from bertjax.training.run_data import reopen_data

log = logging.getLogger(__name__)

WARM_UP_STEPS = 2
# The preset, length and dropout of each workload.
WORKLOADS = {
    "gpt2": ("gpt2", 1024, 0.0),
    "bert-base": ("bert-base", 128, 0.1),
    "bert-base-512": ("bert-base", 512, 0.1),
}


def run(config: BenchConfig) -> Iterator[dict[str, Any]]:
    show_log()
    has_peer = all(map(importlib.util.find_spec, ("torch", "transformers")))
    if config.peers and not has_peer:
        log.warning("To time transformers too, install the bench extra: pip install '.[bench]'")
    for workload in config.workloads:
        with tempfile.TemporaryDirectory(prefix="bertjax-bench-") as name:
            log.info(f"Timing bertjax on {workload}.")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                result = pool.submit(_time_ours, config, workload, Path(name)).result()
            timed = config.peers and has_peer and result["platform"] != "tpu"
            peers = _time_peers(config, result["platform"], Path(name)) if timed else {}
        best = max((peer["tokens_per_second"] for peer in peers.values()), default=None)
        yield result | {
            "peers": peers,
            "ratio": best and result["ours"]["tokens_per_second"] / best,
        }


def _workload_config(config: BenchConfig, workload: str, folder: Path) -> PretrainConfig:
    name, length, dropout = WORKLOADS[workload]
    preset, cpu = load_config(name), jax.default_backend() == "cpu"
    model = {
        "layers": config.layers or preset.model.layers,
        # A small text gives a smaller vocabulary; the work must not shrink with it.
        "vocab_size": preset.tokenizer.vocab_size,
        "dropout": dropout,
        "attention_dropout": dropout,
    }
    return load_config(
        name,
        out=folder / "run",
        data=config.data,
        holdout=0.0,
        mesh="data=1",
        # One step more than is timed, since the last one has no next step to overlap with.
        steps=WARM_UP_STEPS + (config.steps or (5 if cpu else 30)) + 1,
        batch_size=config.batch_size or (1024 if cpu else 32_768) // length,
        model=model,
        tokenizer={"source": None},
        objective={"length": length, "final_length": None},
        optimizer={"kind": "adamw", "learning_rate": 1e-4, "warmup_steps": 0},
        log={"every": 1},
    )


def _time_ours(bench: BenchConfig, workload: str, folder: Path) -> dict[str, Any]:
    logging.getLogger("bertjax").setLevel(logging.ERROR)
    keep_freed_memory()  # As pretrain does first; here, the config needs JAX before that.
    pretrain.run(_workload_config(bench, workload, folder))
    config = read_run_record(folder / "run").config
    entries = read_entries(folder / "run", config.steps - 1)
    tokens = np.array([entry["tokens"] for entry in entries])
    seconds = tokens / [entry["tokens_per_second"] for entry in entries]
    compiling = sum(entry.get("compile_seconds", 0) for entry in entries)
    mfu = np.average([e["mfu"] for e in entries[WARM_UP_STEPS:]], weights=seconds[WARM_UP_STEPS:])
    device = jax.devices()[0]
    return {
        "workload": workload,
        "platform": device.platform,
        "device": device.device_kind,
        "layers": config.model.layers,
        "batch_size": config.batch_size,
        "length": config.objective.length,
        "dropout": config.model.dropout,
        "kernels": _leave_work_for_peers(folder),
        "ours": _speed(tokens, seconds, compiling) | {"mfu": float(mfu)},
    }


def _leave_work_for_peers(folder: Path) -> str:
    """Writes the run's own examples, one to a row, and returns the kernels that the run used."""
    run = folder / "run"
    record = read_run_record(run)
    config, mesh = record.config, make_mesh(record.config.mesh)
    data, tokenizer = reopen_data(config, record.stores, run), load_tokenizer(run / "tokenizer")

    def batches(config: PretrainConfig) -> Any:
        phases = build_phases(config, default_task(config), tokenizer, data, mesh, folder / "index")
        return phases[0].batches

    unpacked = batches(
        dataclasses.replace(config, compute=dataclasses.replace(config.compute, pack=False))
    )
    arrays: dict[str, Any] = {}
    for step in range(config.steps - 1):
        batch = unpacked.load(step).batch
        named = {
            "tokens": batch.tokens,
            "types": batch.types,
            "ids": batch.sequence_ids,
            **batch.columns,
        }
        for table, columns in batch.tables.items():
            named |= {f"{table}_{name}": values[:, 0] for name, values in columns.items()}
        arrays |= {f"{step}/{name}": values[0] for name, values in named.items()}
    np.savez(folder / "batches.npz", **arrays)
    return choose_backend(config, mesh, batches(config).layout)[1]


def _time_peers(config: BenchConfig, platform: str, folder: Path) -> dict[str, Any]:
    compiled = platform == "gpu" if config.compile_peer is None else config.compile_peer
    script = shipped_folder("benchmarks") / "transformers_pretrain.py"
    peers = {}
    for variant in ("eager", "tuned and compiled" if compiled else "tuned"):
        log.info(f"Timing transformers, {variant}.")
        command = [sys.executable, str(script), str(folder), platform, *variant.split(" and ")]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            log.warning(f"transformers, {variant}, failed: {done.stderr.strip()[-400:]}")
            continue
        timing = json.loads(done.stdout.splitlines()[-1])
        peers[f"transformers {variant}"] = _speed(
            np.array(timing["tokens"]), np.array(timing["seconds"])
        )
    return peers


def _speed(tokens: np.ndarray, seconds: np.ndarray, compiling: float = 0.0) -> dict[str, Any]:
    """Real tokens over the seconds of all the steps after the warm-up."""
    rates = (tokens / seconds)[WARM_UP_STEPS:]
    return {
        "tokens": int(tokens[WARM_UP_STEPS:].sum()),
        "tokens_per_second": float(tokens[WARM_UP_STEPS:].sum() / seconds[WARM_UP_STEPS:].sum()),
        "slowest": float(rates.min()),
        "fastest": float(rates.max()),
        "start_seconds": float(compiling + seconds[:WARM_UP_STEPS].sum()),
    }
