"""Reads a Hugging Face folder's weights, one tensor at a time, straight onto the mesh."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
from flax import serialization, traverse_util

from bertjax.checkpoints import hf_layout
from bertjax.checkpoints.hf_heads import task_spec
from bertjax.errors import UserError
from bertjax.io import files
from bertjax.sharding.rules import path_name

# MERGED: Opens safetensors and Flax msgpack files, and shows both in PyTorch's names and layouts.

SAFETENSORS = "model.safetensors"
MSGPACK = "flax_model.msgpack"


class Stored(NamedTuple):
    name: str
    read: Callable[[], np.ndarray]


def stored_tensors(folder: Path) -> list[Stored]:
    for name, tensors_in in ((SAFETENSORS, _safetensors), (MSGPACK, _msgpack)):
        if paths := _shards(folder, name):
            return [tensor for path in paths for tensor in tensors_in(path)]
    raise UserError(
        f"{folder} has no {SAFETENSORS} or {MSGPACK}. Pickled weights are never read: load the "
        "model in transformers and call save_pretrained to convert them."
    )


def _shards(folder: Path, name: str) -> list[Path]:
    if (folder / name).exists():
        return [folder / name]
    if not (index := folder / f"{name}.index.json").exists():
        return []
    if not isinstance(listed := files.read_json(index).get("weight_map"), dict):
        raise UserError(f"{index} has no weight_map. Fetch it again.")
    return sorted({folder / Path(str(shard)).name for shard in listed.values()})


def _safetensors(path: Path) -> list[Stored]:
    try:
        file = safetensors.safe_open(path, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Fetch it again.") from None
    names = file.keys()
    return [Stored(name, functools.partial(file.get_tensor, name)) for name in names]


def _msgpack(path: Path) -> list[Stored]:
    try:
        tree = serialization.msgpack_restore(path.read_bytes())
        leaves = traverse_util.flatten_dict(tree.get("params", tree), sep="/")
    except Exception as error:  # msgpack, NumPy and Flax each report damage in their own way.
        raise UserError(f"Cannot read {path} as Flax weights: {error}. Fetch it again.") from None
    return [_from_flax(name.replace("/", "."), np.asarray(leaf)) for name, leaf in leaves.items()]


def _from_flax(name: str, values: np.ndarray) -> Stored:
    # Dense is [in, out] and FlaxConv1D is [out, in]: each the transpose of its PyTorch twin.
    values = values.T if name.endswith(".kernel") else values
    return Stored(re.sub(r"\.(kernel|embedding|scale)$", ".weight", name), lambda: values)


class HfWeights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        config = files.read_json(folder / "config.json")
        self.family = hf_layout.family_of(config)
        self.model = hf_layout.model_config(config)
        self.spec = task_spec(config, self.model)
        self._stored = {hf_layout.plain_name(one.name): one for one in stored_tensors(folder)}
        for copy, name in hf_layout.TIED[self.family].items():
            # A writer that stores a shared tensor once may keep either name.
            if copy in self._stored and name not in self._stored:
                self._stored[name] = self._stored.pop(copy)
        layers = (re.match(r"(?:encoder\.layer|h)\.(\d+)\.", name) for name in self._stored)
        if (count := max((int(m[1]) + 1 for m in layers if m), default=0)) > self.model.layers:
            raise UserError(
                f"{folder} has weights for {count} layers, but its config.json says "
                f"{self.model.layers}."
            )

    def heads(self, like: Any) -> list[str]:
        """The heads in `like` that the folder has any tensor for."""
        tensors = self._tensors({"heads": like["heads"]})
        found = [path for path, tensor in tensors.items() if tensor and tensor.name in self._stored]
        return sorted({path.split("/")[1] for path in found})

    def load(self, like: Any) -> Any:
        """Fills a tree of ShapeDtypeStructs. Each leaf must be there, with its shape."""
        tensors = self._tensors(like)
        wanted = dict.fromkeys(tensor.name if tensor else path for path, tensor in tensors.items())
        if missing := [name for name in wanted if name not in self._stored]:
            more = f" and {len(missing) - 8} more" if len(missing) > 8 else ""
            raise UserError(f"{self._folder} lacks the tensors {', '.join(missing[:8])}{more}.")
        for copy, name in hf_layout.TIED[self.family].items():
            if copy in self._stored and name in wanted:
                self._check_tied(copy, name)

        def load_leaf(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.Array:
            values = self._read(tensors[path_name(path)]).reshape(leaf.shape)
            if leaf.sharding is None:
                return jax.device_put(values)
            return jax.make_array_from_callback(leaf.shape, leaf.sharding, values.__getitem__)

        return jax.tree.map_with_path(load_leaf, like)

    def unused(self, params: Any) -> list[str]:
        """The learned tensors in the folder that `params` has no place for."""
        used = {tensor.name for tensor in self._tensors(params).values() if tensor}
        used |= set(hf_layout.TIED[self.family])
        return sorted(
            stored.name
            for name, stored in self._stored.items()
            if name not in used and not hf_layout.HARMLESS.search(name)
        )

    def _check_tied(self, *names: str) -> None:
        copy, original = (self._stored[name] for name in names)
        if not np.array_equal(copy.read(), original.read(), equal_nan=True):
            raise UserError(
                f"{copy.name} in {self._folder} differs from {original.name}, and bertjax uses one "
                "tensor for both. Give a model whose output layer is tied to its embedding."
            )

    def _tensors(self, like: Any) -> dict[str, Any]:
        leaves = {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(like)}
        return {k: hf_layout.tensor_for(self.family, k, leaf.shape) for k, leaf in leaves.items()}

    def _read(self, tensor: hf_layout.Tensor) -> np.ndarray:
        name, read = self._stored[tensor.name]
        values = read()
        if values.shape != tensor.shape:
            raise UserError(
                f"{name} in {self._folder} has the shape {values.shape}, but config.json implies "
                f"{tensor.shape}."
            )
        if values.dtype.kind in "iub":
            raise UserError(f"{name} in {self._folder} is quantised. Give floating-point weights.")
        if tensor.third is not None:
            values = np.split(values, 3, axis=-1)[tensor.third]
        return np.ascontiguousarray(values.T if tensor.transposed else values, np.float32)
