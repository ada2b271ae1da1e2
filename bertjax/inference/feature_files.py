"""Writes features to a .npy file as they come, without knowing how many there will be."""

import contextlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from bertjax import files
from bertjax.errors import UserError
from bertjax.inference.features import Embedded

_INDEX_START = b'{"start": 0, "end": '


def feature_paths(out: str, overwrite: bool, inputs: Sequence[str | Path] = ()) -> list[Path]:
    """The array's file, and the file that gives each input its rows. Neither is one of `inputs`."""
    path = files.local_path(out)
    if path.suffix != ".npy":
        raise UserError("Give --out FILE.npy, for the features.")
    paths = [path, path.with_suffix(".index.jsonl")]
    files.check_inputs_survive(paths, inputs)
    for each in paths:
        files.check_output_file(each, overwrite, inputs)
    return paths


def write_features(
    paths: list[Path], embedded: Iterable[Embedded], width: int, indexed: bool, overwrite: bool
) -> dict[str, Any]:
    """The old index goes first and the new one comes last, so none ever describes another array."""
    inputs = rows = 0
    with contextlib.ExitStack() as stack:
        # They are put in place in the opposite order.
        *index, array = (
            stack.enter_context(files.output_file(path, overwrite))
            for path in reversed(paths[: 1 + indexed])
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
        array.flush()  # A full disk shows while the old index is still there.
        for file in index:
            file.flush()
        if overwrite and _is_index(paths[1]):
            (files.absolute(paths[1]) if indexed else paths[1]).unlink()
    index_path = str(paths[1]) if index else None
    return {"out": str(paths[0]), "index": index_path, "inputs": inputs, "shape": [rows, width]}


def _is_index(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return file.read(len(_INDEX_START)) == _INDEX_START


def _write_header(file: BinaryIO, rows: int, width: int) -> None:
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(file, header)
