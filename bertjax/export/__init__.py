"""Export: from any model to a folder that transformers loads, and from there to the Hub.

`add_words` writes such a folder too, with a larger vocabulary. serving.py has the other formats.
"""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import jax
import numpy as np

from bertjax.checkpoints.cross_encoder import export_cross_encoder
from bertjax.checkpoints.embedder import Embedder, read_embedder, write_embedder
from bertjax.checkpoints.hf_classes import class_for, exported_params
from bertjax.checkpoints.hf_config import kept_keys, model_keys, task_keys, token_keys
from bertjax.checkpoints.hf_generation import exported_generation
from bertjax.checkpoints.hf_weights import HfWeights, write_weights
from bertjax.checkpoints.pretrained import Pretrained, open_pretrained
from bertjax.checkpoints.trained_embedder import embedder_of
from bertjax.config import ExportConfig, ModelConfig, TaskSpec, TokenizerConfig
from bertjax.config.fields import checked
from bertjax.config.words import AddWordsConfig
from bertjax.errors import UserError
from bertjax.export import card, serving, words
from bertjax.export.decisions import folded
from bertjax.export.embedder_card import embedder_card, loss_section
from bertjax.export.folder import CARD, check_upload, export_folder, exported_files, upload
from bertjax.families import family_of
from bertjax.families.family import HfClass
from bertjax.io import files
from bertjax.io.embedders import transformer_folder
from bertjax.io.models import RUN_KIND, RUN_RECORD, Location, locate, model_files, source_of
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.task import Params
from bertjax.terminal import show_log
from bertjax.tokenizer.exporting import export_tokenizer, pad_id
from bertjax.tokenizer.loading import find_tokenizer
from bertjax.tokenizer.tokenizer import Tokenizer
from bertjax.training.log import read_entries

__all__ = ["AddWordsResult", "ExportResult", "NewTokenResult", "add_words", "run"]

log = logging.getLogger(__name__)


class ExportResult(TypedDict):
    """What `export.run` returns, and `bertjax export --json` prints."""

    out: str
    """The folder that was written."""
    architecture: str
    """The class of transformers that loads the folder. For onnx and stablehlo, the task."""
    parameters: int
    """How many weights were written."""
    left_out: list[str]
    """The learned tensors or heads that the class has no place for."""
    url: str | None
    """The repository's address, after an upload."""
    difference: NotRequired[float]
    """For onnx and stablehlo: the largest difference from the model's outputs, on a few texts."""
    relative_error: NotRequired[float]
    """The root mean square of those differences, as a share of that of the outputs."""


class NewTokenResult(TypedDict):
    """A token that `add_words` added."""

    id: int
    text: str
    """The word or marker, as the tokenizer normalizes it, with any space before it."""
    pieces: list[str]
    """Its old pieces, whose mean its embedding is."""


class AddWordsResult(TypedDict):
    """What `export.add_words` returns, and `bertjax add-words --json` prints."""

    out: str
    """The folder that was written."""
    vocab_size: int
    """The number of tokens, the new ones included."""
    added: list[NewTokenResult]
    """The new tokens. A byte-level word has two: with the space before it, and without."""
    known: list[str]
    """The words and markers that the vocabulary had already."""
    repeated: list[str]
    """The words and markers that were given more than once."""
    unknown: list[str]
    """The added words that had the unknown token among their pieces."""


class _Source(NamedTuple):
    """A model that is ready to be written."""

    model: ModelConfig
    spec: TaskSpec | None
    hf_class: HfClass
    params: Params
    """With only the heads that are written."""
    left_out: list[str]
    origin: str
    """The model card's account of where the weights came from."""
    embedder: Embedder | None = None
    """The modules for sentence-transformers."""


def run(config: ExportConfig) -> ExportResult:
    """Writes config.out, and uploads it if config.push names a repository."""
    show_log()
    config = checked(config)
    folder = files.output_path(config.out)
    _check(config)
    location, tokenizer = _open(config.model, folder)
    if config.format == "transformers":
        return _write(config, location, _read(location, config.model, tokenizer), tokenizer)
    served = serving.write(config, location, tokenizer)
    return ExportResult(
        out=str(folder),
        architecture=served.task,
        parameters=served.parameters,
        left_out=served.left_out,
        url=upload(exported_files(folder), config.push, config.public) if config.push else None,
        difference=served.agreement.difference,
        relative_error=served.agreement.error,
    )


def add_words(config: AddWordsConfig) -> AddWordsResult:
    """Writes config.out: the model, with a token and an embedding for each new word."""
    show_log()
    config = checked(config)
    folder = files.output_path(config.out)
    words.check_request(config)
    location, old = _open(config.model, folder)
    source, found = _read(location, config.model, old), words.extension(config, old)
    size = found.tokenizer.vocab_size
    rows = max(size, source.model.vocab_size or 0)  # Spare rows are used first.
    source = source._replace(
        model=dataclasses.replace(source.model, vocab_size=rows),
        params=words.with_rows(source.params, found.tokens, rows),
        origin=source.origin + f"\n\n{card.added_words(old.vocab_size, size)}" * bool(found.tokens),
    )
    export = ExportConfig(model=config.model, out=config.out, overwrite=config.overwrite)
    return AddWordsResult(
        out=_write(export, location, source, found.tokenizer)["out"],
        vocab_size=size,
        added=[
            NewTokenResult(id=index, text=text, pieces=[*map(old.piece, pieces)])
            for index, text, pieces in found.tokens
        ],
        known=found.known,
        repeated=found.repeated,
        unknown=words.unknown_words(found),
    )


def _open(name: str, folder: Path) -> tuple[Location, Tokenizer]:
    """Finds a model and its tokenizer, and checks that writing `folder` would not harm them."""
    location = locate(name)
    if files.absolute(folder) == files.absolute(location.path):
        raise UserError(f"{folder} is the model itself. Give another --out.")
    for parent in files.absolute(folder).parents:
        if parent.name == "checkpoints" and files.is_record(parent.parent / RUN_RECORD, RUN_KIND):
            raise UserError(f"{folder} lies among a run's checkpoints. Give another --out.")
    files.check_inputs_survive([folder], model_files(name))
    return location, find_tokenizer(str(_weights_folder(location)), TokenizerConfig())


def _weights_folder(location: Location) -> Path:
    return location.path if location.is_run else transformer_folder(location.path)


def _read(location: Location, name: str, tokenizer: Tokenizer) -> _Source:
    if location.is_run:
        return _from_run(location, tokenizer)
    return _from_folder(location, name, tokenizer)


def _write(
    config: ExportConfig, location: Location, source: _Source, tokenizer: Tokenizer
) -> ExportResult:
    folder = files.output_path(config.out)
    model, spec, hf_class, params, left_out, origin, embedder = source
    if left_out:
        log.warning(f"The export is a {hf_class.name}, and leaves out {', '.join(left_out)}.")
    for note in [] if embedder else card.usage_notes(model, hf_class, spec):
        log.warning(note)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(params))
    if embedder:
        parameters += sum(x.size for layer in embedder.layers for x in layer.weights.values())
        text = embedder_card(embedder, hf_class, parameters, origin, config.push)
    else:
        text = card.model_card(hf_class, model, spec, tokenizer, parameters, origin, config.push)

    with export_folder(folder, config.overwrite) as draft:
        _write_settings(draft, source, tokenizer, location.path)
        export_cross_encoder(None if location.is_run else location.path, spec, draft)
        if embedder:
            write_embedder(embedder, draft)
        (draft / CARD).write_bytes(text.encode())
        write_weights(draft, family_of(model), hf_class, params)

    url = upload(exported_files(folder), config.push, config.public) if config.push else None
    return ExportResult(
        out=str(folder),
        architecture=hf_class.name,
        parameters=parameters,
        left_out=left_out,
        url=url,
    )


def _check(config: ExportConfig) -> None:
    if not config.model:
        raise UserError("There is nothing to export. Give --model MODEL.")
    if config.push is not None:
        check_upload(config.push)
    elif config.public:
        raise UserError("--public is about an upload. Give --push REPO too, or leave it out.")
    if config.dtype == "int8" and config.format != "onnx":
        raise UserError("--dtype int8 is only for ONNX. Give --format onnx, or leave it out.")
    if config.format != "transformers":
        serving.import_packages(config.format)


def _from_run(location: Location, tokenizer: Tokenizer) -> _Source:
    from bertjax.checkpoints import steps  # Orbax takes seconds to import.

    # One step throughout, so that a run still in training gives the scores of these very weights.
    def from_step(step: int) -> _Source:
        source = _load(pretrained := open_pretrained(location._replace(step=step)), tokenizer)
        unused = [x for x in steps.saved_heads(path, step) if x not in source.params["heads"]]
        origin = card.run_origin(path, step, read_entries(path, step))
        if pretrained.spec and pretrained.spec.embedder:
            return source._replace(origin=f"{loss_section(pretrained.spec.embedder)}\n\n{origin}")
        return source._replace(left_out=[f"heads/{head}" for head in unused], origin=origin)

    path = location.path
    return steps.first_whole(steps.candidates(path, location.step), from_step)[1]


def _from_folder(location: Location, name: str, tokenizer: Tokenizer) -> _Source:
    weights = HfWeights(_weights_folder(location))
    origin = card.import_origin(name, source_of(name, location))
    embedder = read_embedder(location.path, weights.model.hidden, weights.model.max_positions)
    source = _load(Pretrained(weights.model, weights.heads, weights.load, weights.spec), tokenizer)
    return source._replace(left_out=weights.unused(source.params), origin=origin, embedder=embedder)


def _load(pretrained: Pretrained, tokenizer: Tokenizer) -> _Source:
    mesh, spec = make_mesh("data=1", jax.local_devices()), pretrained.spec
    params = pretrained.load_all(mesh, pretrained.objective(tokenizer))
    embedder = embedder_of(spec, pretrained.model, params) if spec and spec.embedder else None
    spec = None if embedder else spec  # To transformers, an embedder is a bare model.
    hf_class = class_for(pretrained.model, params["heads"], spec)
    params = exported_params(params, hf_class)
    if spec and (spec.shift, spec.scale) != (0, 1):
        params = _in_label_units(params, spec, hf_class.heads[-1])
        spec = dataclasses.replace(spec, shift=0.0, scale=1.0)
    if spec:
        params, spec = folded(params, spec)
    return _Source(
        pretrained.model, spec, hf_class, params, left_out=[], origin="", embedder=embedder
    )


def _in_label_units(params: Params, spec: TaskSpec, head: str) -> Params:
    """Moves a regression's shift and scale into its head, since transformers applies neither."""
    params = jax.tree.map(np.array, params)
    encoder, dense = params["encoder"], params["heads"][head]["dense"]
    for values in dense.values():
        values *= spec.scale
    if "bias" in dense:
        dense["bias"] += spec.shift
    elif spec.shift:
        # A GPT's head has no bias, so the last norm's is moved along the head's direction.
        layers = sum(name.startswith("layer_") for name in encoder)
        norm = encoder.get("final_norm") or encoder[f"layer_{layers - 1}"]["feed_forward_norm"]
        direction = dense["kernel"][:, 0]
        norm["bias"] += direction / (direction @ direction) * spec.shift / (1 + spec.both_orders)
    return params


def _write_settings(folder: Path, source: _Source, tokenizer: Tokenizer, original: Path) -> None:
    """Writes the tokenizer's files, config.json and a language model's generation_config.json."""
    model, spec, hf_class = source.model, source.spec, source.hf_class
    generates = hf_class.task == "CausalLM"
    task = None if generates else spec
    export_tokenizer(tokenizer, model, folder, task, hf_class.task == "TokenClassification")
    # Every id is given, since transformers' defaults are those of the released vocabularies. The
    # separator ends one document and begins the next.
    end = tokenizer.separator if generates else None
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": pad_id(tokenizer, task)}
    settings = ids | model_keys(model, hf_class) | token_keys(model, tokenizer)
    if (original / "config.json").exists():
        settings |= kept_keys(files.read_json(original / "config.json"), model)
    _write_json(folder / "config.json", settings | (task_keys(spec, hf_class) if spec else {}))
    if generates:
        _write_json(folder / "generation_config.json", exported_generation(original, ids))


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
