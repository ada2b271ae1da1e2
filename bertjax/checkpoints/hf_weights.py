"""Reads a Hugging Face folder's weights, one tensor at a time, straight onto the mesh."""

import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bertjax import files
from bertjax.checkpoints import hf_layout
from bertjax.checkpoints.hf_files import stored_tensors
from bertjax.checkpoints.hf_heads import task_spec
from bertjax.errors import UserError
from bertjax.sharding.rules import path_name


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
