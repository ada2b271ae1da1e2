"""Exports a model for serving, as ONNX or StableHLO: loads it, writes it, and checks the result."""

import dataclasses
import functools
import importlib
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from bertjax import __version__
from bertjax.checkpoints.cross_encoder import CrossEncoder, cross_encoder_of, read_cross_encoder
from bertjax.checkpoints.embedder import Embedder, read_embedder, update_json
from bertjax.checkpoints.pretrained import Pretrained, check_vocabulary, open_pretrained
from bertjax.checkpoints.trained_embedder import as_embedder, embedder_of
from bertjax.config import ExportConfig, Predicting
from bertjax.errors import UserError, first_line
from bertjax.export import agreement, card, decisions, stablehlo
from bertjax.export.agreement import Agreement
from bertjax.export.folder import CARD, export_folder
from bertjax.export.program import Program, outputs, symbolic_inputs
from bertjax.inference.network import Network
from bertjax.inference.predicting import with_settings
from bertjax.io import files
from bertjax.io.embedders import transformer_folder
from bertjax.io.models import SERVING_KIND, SERVING_RECORD, Location, source_of
from bertjax.kernels.backend import Backend
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.kinds import kind_named
from bertjax.tasks.vectors import prompt_encoder
from bertjax.tokenizer.exporting import export_tokenizer, pad_id
from bertjax.tokenizer.tokenizer import Tokenizer
from bertjax.training.log import read_entries

log = logging.getLogger(__name__)

KIND, VERSION, RECORD = SERVING_KIND, 1, SERVING_RECORD
_PACKAGES = {"onnx": ("onnx", "onnxruntime"), "stablehlo": ("flatbuffers",)}
"""What each format needs. The extra of that name has them."""
_FLOAT_LIMIT = 1e-4
"""The largest difference that rounding in float32 explains, as a share of the largest output."""
_INT8_LIMIT = 0.25
"""The relative error beyond which a quantized model counts as broken."""
_FOR_THE_CALLER = ("both_orders", "document_context", "lowercase", "default_prompt", "prompt")


class Served(NamedTuple):
    """What was written."""

    task: str
    parameters: int
    left_out: list[str]
    agreement: Agreement


def import_packages(name: str) -> None:
    """Loads what a format needs, before any work is done."""
    # onnxruntime would otherwise report each model that it loads to its makers.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for package in _PACKAGES[name]:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise UserError(
                f"--format {name} needs {package}, which did not load: {first_line(error)}. "
                f"Install it: pip install 'bertjax[{name}]'."
            ) from None


def write(config: ExportConfig, location: Location, tokenizer: Tokenizer) -> Served:
    """Writes config.out, unless the export disagrees with the model."""
    program, left_out, origin = _open(config, location, tokenizer)
    if left_out:
        log.warning(f"The export leaves out {', '.join(left_out)}.")
    record = _description(program, location)
    notes = decisions.notes(program.spec, RECORD) if program.spec else []
    with export_folder(files.output_path(config.out), config.overwrite) as draft:
        file, found = _write_checked(config, program, draft)
        record = {"file": file, "dtype": config.dtype, **record}
        files.write_record(draft / RECORD, KIND, VERSION, record)
        _write_tokenizer(program, record, draft)
        (draft / CARD).write_bytes(_card(record, found, "\n\n".join([*notes, origin])).encode())
    for note in notes:
        log.warning(note)
    own = [key for key in _FOR_THE_CALLER if record.get(key) or record.get("ranking", {}).get(key)]
    if own := own + ["threshold"] * (record.get("threshold") is not None):
        log.warning(f"To get bertjax's predictions, apply {', '.join(own)} from {RECORD} yourself.")
    parameters = sum(leaf.size for leaf in jax.tree.leaves(program.network.params))
    return Served(program.task, parameters, left_out, found)


def _open(
    config: ExportConfig, location: Location, tokenizer: Tokenizer
) -> tuple[Program, list[str], str]:
    """Returns the program, the heads that it leaves out, and the card's account of its origin."""
    if not location.is_run:
        pretrained = open_pretrained(location._replace(path=transformer_folder(location.path)))
        model = pretrained.model
        if embedder := read_embedder(location.path, model.hidden, model.max_positions):
            pretrained = as_embedder(pretrained, embedder)
        origin = card.import_origin(config.model, source_of(config.model, location))
        return *_load(config, pretrained, tokenizer, embedder), origin

    from bertjax.checkpoints import steps  # Orbax takes seconds to import.

    def from_step(step: int) -> tuple[Program, list[str]]:
        return _load(config, open_pretrained(location._replace(step=step)), tokenizer, None)

    step, loaded = steps.first_whole(steps.candidates(location.path, location.step), from_step)
    return *loaded, card.run_origin(location.path, step, read_entries(location.path, step))


def _load(
    config: ExportConfig, pretrained: Pretrained, tokenizer: Tokenizer, embedder: Embedder | None
) -> tuple[Program, list[str]]:
    _check_expressible(config, pretrained)
    model, spec = pretrained.model, pretrained.spec
    check_vocabulary(model.vocab_size or 0, tokenizer)
    mesh, objective = make_mesh("data=1", jax.local_devices()), pretrained.objective(tokenizer)
    params = pretrained.load_all(mesh, objective)
    if spec and spec.embedder:
        embedder = embedder or embedder_of(spec, model, params)
    if spec and objective and kind_named(spec.kind).has_head:
        params, spec = decisions.folded(params, with_settings(spec, Predicting(), model))
        used = [*objective.heads(model, Backend())]
    else:
        spec, used = None, ["mlm"]
    heads = {name: head for name, head in params["heads"].items() if name in used}
    network = Network(
        config.model, model, params | {"heads": heads}, tokenizer, mesh, np.dtype(np.float32)
    )
    left_out = [f"heads/{name}" for name in params["heads"] if name not in used]
    return Program(network, spec, embedder), left_out


def _check_expressible(config: ExportConfig, pretrained: Pretrained) -> None:
    name, spec, direction = config.model, pretrained.spec, pretrained.model.direction
    if pretrained.unread_head:
        raise UserError(f"{pretrained.unread_head} Train a new head with bertjax finetune.")
    if spec and spec.own_task:
        raise UserError(
            f"{name} was fine-tuned on a task of your own, {spec.own_task}, whose code an export "
            "cannot hold. Use the model with bertjax."
        )
    if config.format == "onnx" and direction != "both":
        raise UserError(
            f"--format onnx is for encoders, but model.direction is {direction} in {name}. Give "
            "--format stablehlo, or leave --format out for a Hugging Face folder."
        )
    if config.format == "onnx" and spec and spec.head.kind != "linear":
        raise UserError(
            f"--format onnx needs head.kind linear, but it is {spec.head.kind} in {name}. Give "
            "--format stablehlo."
        )


def _write_checked(config: ExportConfig, program: Program, folder: Path) -> tuple[str, Agreement]:
    """Writes the model, reads it back and runs it. Returns its file's name, and its agreement."""
    cases = agreement.cases(program)
    if config.format == "stablehlo":
        stablehlo.write(program, folder)
        return stablehlo.FILE, _exact(agreement.compare(program, stablehlo.runner(folder), cases))

    from bertjax.export import onnx_file  # Its packages are optional.

    products = onnx_file.write(program, folder)
    # A fault in the graph could hide within int8's own error, so float32 is always checked.
    found = _exact(agreement.compare(program, onnx_file.runner(folder), cases))
    if config.dtype == "int8":
        onnx_file.quantize(folder, products)
        found = agreement.compare(program, onnx_file.runner(folder), cases)
        if not found.error <= _INT8_LIMIT:
            raise UserError(
                f"In int8, the outputs of {config.model} have a relative error of "
                f"{found.error:.0%}, and over {_INT8_LIMIT:.0%} counts as broken. Nothing was "
                "written. Leave out --dtype int8."
            )
    return onnx_file.FILE, found


def _exact(found: Agreement) -> Agreement:
    if not found.worst <= _FLOAT_LIMIT:
        raise UserError(
            f"The export's outputs differ from the model's by up to {found.difference:.2g}, which "
            "is more than rounding explains. Nothing was written. Try another --format, and "
            "report this as a fault of bertjax."
        )
    return found


def _description(program: Program, location: Location) -> dict[str, Any]:
    """Returns what a caller needs, beside the tokenizer, to get bertjax's predictions."""
    network, spec = program.network, program.spec
    run = functools.partial(outputs, program)
    shapes = jax.eval_shape(run, network.params, symbolic_inputs(program))
    record: dict[str, Any] = {
        "task": program.task,
        "inputs": program.inputs,
        "outputs": {
            name: [size if isinstance(size, int) else str(size) for size in x.shape]
            for name, x in shapes.items()
        },
        "length": spec.length if spec else network.config.max_positions,
        "pad_id": pad_id(network.tokenizer, None if program.embedder else spec) or 0,
        "special_tokens": network.tokenizer.reads_special_tokens,
    }
    if program.embedder:
        return record | _of_embedder(program, program.embedder)
    if spec:
        settings = [name for name in kind_named(spec.kind).settings if hasattr(spec, name)]
        if "calibrate" in kind_named(spec.kind).settings:
            settings.remove("threshold")
            settings += [name for name in ("thresholds", "shifts") if getattr(spec, name)]
        record |= {name: getattr(spec, name) for name in ("labels", *settings)}
        if spec.kind == "regress" and spec.texts != 1 and not location.is_run:
            own = read_cross_encoder(location.path, network.config.max_positions)
            record["ranking"] = _of_reranker(own)
        elif spec.logistic:
            record["ranking"] = _of_reranker(cross_encoder_of(spec))
    return record


def _of_embedder(program: Program, embedder: Embedder) -> dict[str, Any]:
    names = "lowercase keeps_end prompts default_prompt similarity query_length document_length"
    record = {name: getattr(embedder, name) for name in names.split()}

    def length(prompt: str) -> int:
        encode = prompt_encoder(program.network.tokenizer, prompt, embedder.lowercase)
        return len(program.frame.before) + len(encode([""])[0].ids) if prompt else 0

    if not embedder.include_prompt:
        record["prompt_lengths"] = {name: length(text) for name, text in embedder.prompts.items()}
    return record


def _of_reranker(own: CrossEncoder) -> dict[str, Any]:
    activation = (own.activation or "Sigmoid").rpartition(".")[2]
    return dataclasses.asdict(own) | {"activation": activation}


def _write_tokenizer(program: Program, record: dict[str, Any], folder: Path) -> None:
    network, task = program.network, None if program.embedder else program.spec
    export_tokenizer(network.tokenizer, network.config, folder, task, program.task == "tag")
    side = {"truncation_side": "left"} if record.get("keeps_end") else {}
    update_json(folder / "tokenizer_config.json", {"model_max_length": record["length"], **side})


def _card(record: dict[str, Any], found: Agreement, origin: str) -> str:
    def listed(arrays: dict[str, Any]) -> str:
        return ", ".join(f"`{name}` [{', '.join(map(str, axes))}]" for name, axes in arrays.items())

    return f"""\
---
tags:
- bertjax
---

# {record["file"]}

Exported by bertjax {__version__}, in {record["dtype"]}. `tokenizer.json` makes the inputs, and \
`{RECORD}` has any labels and settings.

- Task: {record["task"]}
- Inputs: {listed(record["inputs"])}
- Outputs: {listed(record["outputs"])}
- Largest difference from bertjax, on a few texts: {found.difference:.2g}

{origin}
"""
