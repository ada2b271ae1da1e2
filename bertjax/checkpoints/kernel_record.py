"""A run's kernels.json: the kernels that it uses at each length of row, and on what."""

from pathlib import Path
from typing import Any

from bertjax import files

NAME, KIND, VERSION = "kernels.json", "kernels", 1


def read_kernels(run: Path, length: int, conditions: dict[str, Any]) -> dict[str, str] | None:
    """The kernel for each operation, if the run has chosen them under these conditions."""
    entry = _entries(run).get(str(length))
    return entry["kernels"] if entry and entry["conditions"] == conditions else None


def write_kernels(
    run: Path, length: int, conditions: dict[str, Any], kernels: dict[str, str]
) -> None:
    entries = _entries(run) | {str(length): {"conditions": conditions, "kernels": kernels}}
    files.confirm_claims()
    files.write_record(run / NAME, KIND, VERSION, {"lengths": entries})


def _entries(run: Path) -> dict[str, Any]:
    return files.read_record(run / NAME, KIND, VERSION)["lengths"] if (run / NAME).exists() else {}
