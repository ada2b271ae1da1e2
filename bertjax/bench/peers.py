"""Runs transformers' side of a workload, in a Python that may have an environment of its own.

On a GPU it must have one, since PyTorch's CUDA libraries would replace JAX's.
"""

import importlib.util
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import bertjax
from bertjax.bench.measuring import speed
from bertjax.config import BenchConfig
from bertjax.errors import UserError
from bertjax.kernels.hardware import has_nvidia_gpu
from bertjax.presets import shipped_folder

log = logging.getLogger(__name__)

NEEDED = ("torch", "transformers")
_HAS_NEEDED = f"import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, {NEEDED})))"


def find_peer(config: BenchConfig) -> str | None:
    """Returns the Python that runs transformers, or None to time bertjax alone."""
    if config.peer_python is not None:
        if not config.peers:
            raise UserError("--peer-python has no use with --peers False. Leave one of them out.")
        if not (python := shutil.which(os.path.expanduser(config.peer_python))):
            raise UserError(
                f"--peer-python is {config.peer_python}, which is not a program. Give the Python "
                "of an environment with PyTorch and transformers, such as peer/bin/python."
            )
        if not _has_needed(python):
            raise UserError(
                f"{python} lacks PyTorch or transformers. Run {python} -m pip install "
                "torch transformers, or give another --peer-python."
            )
        return python
    if not config.peers:
        return None
    if (launchers := Path(sys.prefix, "peer", "bin", "python")).exists() and _has_needed(launchers):
        return str(launchers)
    if all(map(importlib.util.find_spec, NEEDED)):
        return sys.executable
    log.warning(
        "To time transformers too, use launch/local.sh bench, or give --peer-python. Do not "
        "install PyTorch beside JAX, whose CUDA libraries it would replace."
        if has_nvidia_gpu()
        else "To time transformers too, install the bench extra: pip install '.[bench]'"
    )
    return None


def time_peers(
    config: BenchConfig, python: str, script: str, platform: str, folder: Path
) -> dict[str, Any]:
    """Returns the speed of each variant of transformers on the work that is left in `folder`."""
    compiled = platform == "gpu" if config.compile_peer is None else config.compile_peer
    path, peers = shipped_folder("benchmarks") / f"transformers_{script}.py", {}
    environment = None if python == sys.executable else _with_bertjax_alone(folder)
    for variant in ("eager", "tuned and compiled" if compiled else "tuned"):
        log.info(f"Timing transformers, {variant}.")
        command = [python, str(path), str(folder), platform, *variant.split(" and ")]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            log.warning(f"transformers, {variant}, failed: {done.stderr.strip()[-400:]}")
        else:
            peers[f"transformers {variant}"] = speed(**json.loads(done.stdout.splitlines()[-1]))
    return peers


def _has_needed(python: str | Path) -> bool:
    return subprocess.run([python, "-E", "-c", _HAS_NEEDED], capture_output=True).returncode == 0


def _with_bertjax_alone(folder: Path) -> dict[str, str]:
    """Returns environment variables that lend another Python bertjax, for its measure of memory,
    without the packages that are installed beside it."""
    (path := folder / "path").mkdir()
    (path / "bertjax").symlink_to(Path(bertjax.__file__).resolve().parent)
    return os.environ | {"PYTHONPATH": str(path)}
