"""Export: from any model to a folder that transformers loads, and from there to the Hub."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import jax
import safetensors
import safetensors.numpy
from huggingface_hub.utils import validate_repo_id

from bertjax.checkpoints import hf_export
from bertjax.checkpoints.hf_heads import Architecture, architecture_for
from bertjax.checkpoints.hf_import import SAFETENSORS, HfWeights
from bertjax.checkpoints.pretrained import Pretrained, open_pretrained
from bertjax.config import ExportConfig, ModelConfig, TaskSpec, TokenizerConfig
from bertjax.config.fields import checked
from bertjax.errors import UserError, disk_fault
from bertjax.export.card import by_hand, import_origin, model_card, run_origin
from bertjax.io import files
from bertjax.io.models import Location, locate, model_files
from bertjax.sharding.mesh import make_mesh
from bertjax.tasks.task import Params
from bertjax.terminal import show_log
from bertjax.tokenizer.exporting import export_tokenizer
from bertjax.tokenizer.frame import task_frame
from bertjax.tokenizer.loading import find_tokenizer
from bertjax.tokenizer.tokenizer import Tokenizer
from bertjax.training.log import read_entries

log = logging.getLogger("bertjax.export")

# MERGED: An export's folder appears whole, and replaces only an earlier export that nobody has
# MERGED: edited.

KIND = "export"
VERSION = 1
# The ownership marker is also the record, so that the Hub is sent neither.
RECORD = f".bertjax-{KIND}"
CARD = "README.md"


@contextlib.contextmanager
def export_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a draft to fill. Without `overwrite`, it replaces only an export of the same model."""
    folder = files.absolute(folder)
    files.check_replaceable(folder)
    with files.claim_folder(folder, KIND, RECORD):
        _unedited_hashes(folder)
        with files.atomic_folder(folder) as draft:
            yield draft
            hashes = {path.name: files.file_hash(path) for path in exported_files(draft)}
            earlier = _unedited_hashes(folder)  # A file may have been added meanwhile.
            # The card differs for the same model, as when it names the repository of --push.
            if not overwrite and any(hashes.get(n) != earlier[n] for n in earlier.keys() - {CARD}):
                raise UserError(
                    f"{folder} holds an export of another model, or of another step. Give another "
                    "--out, or --overwrite."
                )
            files.write_record(draft / RECORD, KIND, VERSION, {"files": hashes})


def exported_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(RECORD))


def _unedited_hashes(folder: Path) -> dict[str, str]:
    """The hash of each file of an earlier export. Raises if the user has added or edited one."""
    record = folder / RECORD
    written = files.read_record(record, KIND, VERSION)["files"] if record.stat().st_size else {}
    foreign = [
        path.name
        for path in exported_files(folder)
        if not (path.is_file() and files.file_hash(path) == written.get(path.name))
    ]
    if foreign:
        raise UserError(
            f"{folder} holds files that were added or edited since the last export: "
            f"{', '.join(foreign)}. Move them away, or give another --out."
        )
    return {path.name: written[path.name] for path in exported_files(folder)}


# MERGED: Uploads files to a model repository on the Hugging Face Hub, in one commit.


def check_upload(repo: str) -> None:
    """What can be refused without asking the Hub."""
    try:
        validate_repo_id(repo)
    except ValueError:
        raise UserError(f"--push {repo!r} is not a repository. Give it as OWNER/NAME.") from None
    if not huggingface_hub.get_token():
        raise UserError("--push needs a Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")


def upload(paths: list[Path], repo: str, public: bool) -> str:
    """Returns the repository's address."""
    try:
        return _upload(paths, repo, public)
    except UserError:
        raise
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        cause = " ".join(str(error).split())
        if token := huggingface_hub.get_token():
            cause = cause.replace(token, "<token>")
        raise UserError(
            f"The folder is written, but the upload to {repo} failed: {cause[:500]}\nCheck the "
            "connection and that your token may write there, and run the command again."
        ) from None


def _upload(paths: list[Path], repo: str, public: bool) -> str:
    api = huggingface_hub.HfApi()
    url = api.create_repo(repo, private=not public, exist_ok=True)
    # A repository that was there already keeps its own visibility.
    private = api.model_info(url.repo_id).private
    if not private and not public:
        raise UserError(
            f"{url.repo_id} exists and is public, so nothing was uploaded. Give --public to "
            "publish the model there, or --push another name."
        )
    if private and public:
        log.warning(f"{url.repo_id} exists and stays private. Its settings page can publish it.")
    additions = [huggingface_hub.CommitOperationAdd(path.name, path) for path in paths]
    api.create_commit(url.repo_id, additions, commit_message="Upload a bertjax export")
    return str(url)


__all__ = ["run"]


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
    card = model_card(architecture, model, spec, tokenizer, parameters, source.origin, config.push)

    with export_folder(folder, config.overwrite) as draft:
        frame = task_frame(model, tokenizer, spec.markers if spec else ())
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
        origin = run_origin(path, step, read_entries(path, step))
        return _Source(pretrained.model, spec, architecture, params, left_out, origin)

    path = location.path
    return steps.first_whole(steps.candidates(path, location.step), from_step)[1]


def _from_folder(path: Path, name: str, tokenizer: Tokenizer) -> _Source:
    weights = HfWeights(path)
    pretrained = Pretrained(weights.model, weights.heads, weights.load, weights.spec)
    spec, architecture, params = _load(pretrained, tokenizer)
    origin = import_origin(name)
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
