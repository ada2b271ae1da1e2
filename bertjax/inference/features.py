"""Pools hidden states into vectors for tokens, words or texts, and writes them to a .npy file."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from bertjax.batching.examples import Marked, windows
from bertjax.config import Features
from bertjax.errors import UserError
from bertjax.inference import inputs
from bertjax.inference.forward import Reader
from bertjax.inference.inputs import Input, Tokenized
from bertjax.inference.network import Network
from bertjax.io import files
from bertjax.tasks.task import Params

_INDEX_START = b'{"start": 0, "end": '


class Embedded(NamedTuple):
    """The vectors of one input."""

    vectors: np.ndarray
    """One row for the text, or one for each word or token."""
    offsets: list[tuple[int, int]]
    """The characters that each row stands for."""


def feature_reader(network: Network, layers: tuple[int, ...], combine: str) -> Reader:
    """Returns a Reader whose output is the chosen layers' states, combined into one vector."""
    count = network.config.layers
    if not layers or not all(-count - 1 <= layer <= count for layer in layers):
        raise UserError(
            f"layers is {list(layers)}, but {network.name} has 0 (the embeddings) to {count}, or "
            f"-1 (the last) to {-count - 1}."
        )

    def states(params: Params, *rows: Array) -> Array:
        every = network.transform(params, *rows, keep_states=True).states
        chosen = [every[layer].astype(jnp.float32) for layer in layers]
        if combine == "concat":
            return jnp.concatenate(chosen, axis=-1)
        return jnp.stack(chosen).sum(0) / (len(chosen) if combine == "mean" else 1)

    return Reader(network, states)


def embed(
    network: Network, reader: Reader, texts: Iterable[Input], features: Features
) -> Iterator[Embedded]:
    """Yields each input's vectors. `reader` is from `feature_reader`."""
    jobs = (_job(network, item, features) for item in inputs.tokenized(network, texts))
    for item, parts in reader.read(jobs):
        if features.level == "text":
            yield Embedded(_pool_text(parts, features.pooling)[None], [(0, len(item.text))])
            continue
        states = np.concatenate([np.zeros((0, features.width(network.config)), np.float32), *parts])
        offsets = item.encoding.offsets
        if features.level == "token" or not len(states):
            yield Embedded(states, offsets)
            continue
        starts = np.flatnonzero([True, *item.encoding.word_starts[1:]])
        ends = np.append(starts[1:], len(states))
        if features.pooling == "mean":
            words = np.add.reduceat(states, starts) / (ends - starts).astype(np.float32)[:, None]
        else:
            words = states[starts if features.pooling == "first" else ends - 1]
        spans = zip(starts, ends, strict=True)
        yield Embedded(words, [(offsets[start][0], offsets[end - 1][1]) for start, end in spans])


def _job(
    network: Network, item: Tokenized, features: Features
) -> tuple[Tokenized, int, list[Marked]]:
    if item.from_ids and features.level == "word":
        raise UserError(
            f"Input {item.number} is token ids, which have no word boundaries. Give text, or "
            'level="token".'
        )
    ids, whole, size = item.encoding.ids, features.level == "text", inputs.room(network)
    if not features.window:
        inputs.check_fits(network, item, "Give --window to read it in overlapping windows.")
    if not ids and not whole:
        return item, 0, []
    if not ids and not network.frame.before:
        if network.tokenizer.separator is None:
            raise UserError(f"Input {item.number} is empty, and {network.name} has no end-of-text.")
        ids = [network.tokenizer.separator]
    sequences = []
    for span in windows(len(ids), size, max(1, size // 2), network.config.direction):
        tokens, offset = inputs.framed(network, ids[span.start : span.end])
        # A text's vector includes its [CLS] and [SEP], as sentence encoders are trained to.
        first = 0 if whole and span.first == 0 else span.first - span.start + offset
        last = len(tokens) if whole and span.last == len(ids) else span.last - span.start + offset
        sequences.append(Marked(tokens, np.arange(first, last)))
    return item, len(sequences), sequences


def _pool_text(parts: Iterator[np.ndarray], pooling: str) -> np.ndarray:
    """Pools the states of a text's windows, and holds only three vectors for each window."""
    kept = [(p[0].copy(), p[-1].copy(), p.sum(0), len(p)) for p in parts if len(p)]
    firsts, lasts, sums, counts = zip(*kept, strict=True)
    if pooling == "mean":
        return np.sum(sums, axis=0) / np.float32(sum(counts))
    return firsts[0] if pooling == "first" else lasts[-1]


def feature_paths(out: str, overwrite: bool, inputs: Sequence[str | Path] = ()) -> list[Path]:
    """Returns the paths of the array and of its index, once both are known to be safe to write."""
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
    """Writes vectors as they come, and with `indexed` a line for each input that gives its rows.

    The old index is removed before the array is replaced, and the new index is put in place last,
    so an index never describes another array.
    """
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
