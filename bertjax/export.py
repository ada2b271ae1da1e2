"""Export: from any model to a folder that transformers loads, and from there to the Hub."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import jax
import safetensors
import safetensors.numpy

from bertjax import files
from bertjax.checkpoints import hf_export, model_card
from bertjax.checkpoints.card_usage import by_hand
from bertjax.checkpoints.export_folder import CARD, export_folder, exported_files
from bertjax.checkpoints.hf_classes import Architecture, architecture_for
from bertjax.checkpoints.hf_files import SAFETENSORS
from bertjax.checkpoints.hf_weights import HfWeights
from bertjax.checkpoints.locate import Location, find_tokenizer, locate
from bertjax.checkpoints.model_files import model_files
from bertjax.checkpoints.pretrained import Pretrained, open_pretrained
from bertjax.checkpoints.upload import check_upload, upload
from bertjax.config import ExportConfig, ModelConfig, TaskSpec, TokenizerConfig
from bertjax.config.fields import checked
from bertjax.errors import UserError, disk_fault
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.framing import frame_for
from bertjax.tasks.task import Params
from bertjax.terminal import show_log
from bertjax.text.exporting import export_tokenizer
from bertjax.text.tokenizer import Tokenizer
from bertjax.training.history import read_entries

__all__ = ["run"]

log = logging.getLogger("bertjax.export")


class _Source(NamedTuple):
    model: ModelConfig
    spec: TaskSpec | None
    architecture: Architecture
    params: Params
    """With the architecture's heads only."""
    left_out: list[str]
    origin: str
    """The model card's account of where the weights came from."""


def run(config: ExportConfig) -> dict[str, Any]:
    """Writes config.out, and uploads it if config.push names a repository."""
    show_log()
    config = checked(config)
    folder = files.output_path(config.out)
    _check(config)
    location = locate(config.model)
    if files.absolute(folder) == files.absolute(location.path):
        raise UserError(f"{folder} is the model itself. Give another --out.")
    files.check_inputs_survive([folder], model_files(config.model))
    tokenizer = find_tokenizer(str(location.path), TokenizerConfig())
    if location.is_run:
        source = _from_run(location, tokenizer)
    else:
        source = _from_folder(location.path, config.model, tokenizer)
    model, spec, architecture = source.model, source.spec, source.architecture
    _warn_of_gaps(source)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(source.params))
    card = model_card.model_card(
        architecture, model, spec, tokenizer, parameters, source.origin, config.push
    )

    with export_folder(folder, config.overwrite) as draft:
        frame = frame_for(model, tokenizer, spec.markers if spec else ())
        export_tokenizer(tokenizer, model, draft, spec, frame.before + frame.between + frame.after)
        settings = hf_export.hf_config(architecture, model, tokenizer, spec)
        _write_json(draft / "config.json", settings)
        if architecture.pipeline == "text-generation":
            ids = hf_export.token_ids(architecture, tokenizer, spec)
            _write_json(draft / "generation_config.json", ids)
        (draft / CARD).write_bytes(card.encode())
        _write_weights(draft, source)

    url = upload(exported_files(folder), config.push, config.public) if config.push else None
    return {
        "out": str(folder),
        "architecture": architecture.name,
        "parameters": parameters,
        "left_out": source.left_out,
        "url": url,
    }


def _check(config: ExportConfig) -> None:
    if not config.model:
        raise UserError("There is nothing to export. Give --model MODEL.")
    if config.push is not None:
        check_upload(config.push)
    elif config.public:
        raise UserError("--public is about an upload. Give --push REPO too, or leave it out.")


def _from_run(location: Location, tokenizer: Tokenizer) -> _Source:
    from bertjax.checkpoints import steps  # Orbax takes seconds to import.

    # One step throughout, so that a run still in training gives the scores of these very weights.
    def from_step(step: int) -> _Source:
        pretrained = open_pretrained(location._replace(step=step))
        spec, architecture, params = _load(pretrained, tokenizer)
        left_out = [f"heads/{h}" for h in steps.saved_heads(path, step) if h not in params["heads"]]
        origin = model_card.run_origin(path, step, read_entries(path, step))
        return _Source(pretrained.model, spec, architecture, params, left_out, origin)

    path = location.path
    return steps.first_whole(steps.candidates(path, location.step), from_step)[1]


def _from_folder(path: Path, name: str, tokenizer: Tokenizer) -> _Source:
    weights = HfWeights(path)
    pretrained = Pretrained(weights.model, weights.heads, weights.load, weights.spec)
    spec, architecture, params = _load(pretrained, tokenizer)
    origin = model_card.import_origin(name)
    return _Source(weights.model, spec, architecture, params, weights.unused(params), origin)


def _load(
    pretrained: Pretrained, tokenizer: Tokenizer
) -> tuple[TaskSpec | None, Architecture, Params]:
    mesh, spec = make_mesh("data=1", jax.local_devices()), pretrained.spec
    params = pretrained.load_all(mesh, pretrained.objective(tokenizer))
    architecture = architecture_for(pretrained.model, params["heads"], spec)
    params = params | {"heads": {h: params["heads"][h] for h in architecture.heads}}
    if spec:
        params, spec = hf_export.in_label_units(params, spec)
    return spec, architecture, params


def _warn_of_gaps(source: _Source) -> None:
    name = source.architecture.name
    if source.left_out:
        log.warning(f"The export is a {name}, and leaves out {', '.join(source.left_out)}.")
    if name == "BertModel" and not source.architecture.heads:
        log.warning("The model has no pooler. In transformers, give add_pooling_layer=False.")
    for note in by_hand(source.spec) if source.spec else ():
        log.warning(note)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _write_weights(folder: Path, source: _Source) -> None:
    tensors = hf_export.hf_tensors(source.architecture, source.params)
    try:
        safetensors.numpy.save_file(tensors, folder / SAFETENSORS, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise UserError(f"Cannot write the weights: {disk_fault(error) or error}") from None
    # safetensors makes a file that only its owner can read.
    (folder / SAFETENSORS).chmod((folder / "config.json").stat().st_mode)


if __name__ == "__main__":
    import sys

    from bertjax.cli.main import main

    sys.exit(main(["export", *sys.argv[1:]]))
