"""Writes features to a .npy file as they come, without knowing how many there will be."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from bertjax import files
from bertjax.errors import UserError
from bertjax.inference.features import Embedded


def feature_paths(out: str, overwrite: bool) -> list[Path]:
    """The array's file, and the file that gives each input its rows."""
    path = files.local_path(out)
    if path.suffix != ".npy":
        raise UserError("Give --out FILE.npy, for the features.")
    paths = [path, path.with_suffix(".index.jsonl")]
    for each in paths:
        if each.is_dir() or (each.exists() and not overwrite):
            raise UserError(f"{each} exists. Give another --out, or --overwrite.")
    return paths


def write_features(
    paths: list[Path], embedded: Iterable[Embedded], width: int, indexed: bool
) -> dict[str, Any]:
    inputs = rows = 0
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        array, *index = (
            stack.enter_context(files.atomic_file(path)) for path in paths[: 1 + indexed]
        )
        _write_header(array, 0, width)
        for vectors, offsets in embedded:
            array.write(vectors.astype("<f4").tobytes())
            for file in index:
                entry = {"start": rows, "end": rows + len(vectors), "offsets": offsets}
                file.write(json.dumps(entry).encode() + b"\n")
            inputs, rows = inputs + 1, rows + len(vectors)
        # NumPy leaves room in the header for the first axis to grow.
        array.seek(0)
        _write_header(array, rows, width)
    if not indexed:
        paths[1].unlink(missing_ok=True)  # It described the array that has been replaced.
    index_path = str(paths[1]) if index else None
    return {"out": str(paths[0]), "index": index_path, "inputs": inputs, "shape": [rows, width]}


def _write_header(file: BinaryIO, rows: int, width: int) -> None:
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(file, header)
