"""Reads a Hugging Face folder's safetensors, one tensor at a time, straight onto the mesh."""

import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from bertjax import files
from bertjax.checkpoints import hf_layout
from bertjax.errors import UserError
from bertjax.sharding.rules import path_name

INDEX = "model.safetensors.index.json"


class HfWeights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        config = files.read_json(folder / "config.json")
        self.family = hf_layout.family_of(config)
        self.model = hf_layout.model_config(config)
        self._stored: dict[str, tuple[Any, str]] = {}
        for path in _weight_files(folder):
            try:
                file = safetensors.safe_open(path, framework="numpy")
            except (OSError, safetensors.SafetensorError) as error:
                raise UserError(f"Cannot read {path}: {error}.") from None
            names = file.keys()
            self._stored |= {hf_layout.plain_name(name): (file, name) for name in names}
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

        def load_leaf(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.Array:
            values = self._read(tensors[path_name(path)]).reshape(leaf.shape)
            if leaf.sharding is None:
                return jax.device_put(values)
            return jax.make_array_from_callback(leaf.shape, leaf.sharding, values.__getitem__)

        return jax.tree.map_with_path(load_leaf, like)

    def _tensors(self, like: Any) -> dict[str, Any]:
        leaves = {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(like)}
        return {k: hf_layout.tensor_for(self.family, k, leaf.shape) for k, leaf in leaves.items()}

    def _read(self, tensor: hf_layout.Tensor) -> np.ndarray:
        file, name = self._stored[tensor.name]
        values = file.get_tensor(name)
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


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if (folder / INDEX).exists():
        names = set(files.read_json(folder / INDEX).get("weight_map", {}).values())
        return [folder / Path(name).name for name in sorted(names)]
    raise UserError(
        f"{folder} has no model.safetensors. Pickled weights are never read: load the model in "
        "transformers and call save_pretrained to convert them."
    )
