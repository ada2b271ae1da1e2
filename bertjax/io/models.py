"""Finds the folder that a MODEL argument names: a run, a local folder or a Hub id."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

from bertjax import upgrades
from bertjax.errors import UserError, first_line
from bertjax.io import buckets, files
from bertjax.io.embedders import module_folders
from bertjax.terminal import console

RUN_KIND = "run"
RUN_RECORD = "config.json"
SWEEP_KIND = "sweep"
SWEEP_RECORD = "sweep.json"
SWEEP_VERSION = upgrades.version_of(SWEEP_KIND)
FOLDS_KIND = "cross-validation"
FOLDS_RECORD = "folds.json"
SERVING_KIND = "serving"
SERVING_RECORD = "serving.json"
HELD_OUT = "held-out.jsonl"
# Nothing here is a pickle or code.
SMALL_FILES = ["*.json", "vocab.txt", "merges.txt", "*.model"]
WEIGHT_FILES = ["model.safetensors", "model-*.safetensors"]
FLAX_FILES = ["flax_model.msgpack", "flax_model-*.msgpack"]
HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
RUN_OUTPUTS = (
    "config.json",
    "metrics.jsonl",
    "optimizer.json",
    "results.json",
    "decisions.json",
    "seen.json",
    HELD_OUT,
    "curves.png",
    "checkpoints",
    "tensorboard",
    "profile",
)
"""What training writes in a run's folder, apart from its tokenizer and its token stores."""


class Location(NamedTuple):
    """Where a model is."""

    path: Path
    is_run: bool
    step: int | None = None
    """The step that RUN@STEP names."""


class ModelSource(TypedDict):
    """What kind of thing a MODEL argument named, which its spelling alone does not tell."""

    kind: Literal["hub", "local", "run"]
    revision: str | None
    """The commit of a Hub model, or the step of a run."""


def source_of(name: str, location: Location, step: int | None = None) -> ModelSource:
    """Describes a model that `locate` found. `step` is the checkpoint that is read, of a run."""
    if location.is_run:
        step = step or location.step
        return {"kind": "run", "revision": None if step is None else str(step)}
    if is_hub_id(name):
        return {"kind": "hub", "revision": location.path.name}  # The cache names it so.
    return {"kind": "local", "revision": None}


def is_hub_id(name: str) -> bool:
    """Whether a name means a model on the Hub, seen from the working folder."""
    return bool(HUB_ID.fullmatch(name)) and not files.any_path(name).exists()


def is_folds(folder: Path) -> bool:
    return files.is_record(folder / FOLDS_RECORD, FOLDS_KIND)


def folds_around(run: Path) -> Path | None:
    """Returns the cross-validation that a run is part of, if any. A fold may be a sweep."""
    return next(filter(is_folds, (run.parent, run.parent.parent)), None)


def locate(name: str, weights: bool = True) -> Location:
    """Returns a model's folder, downloaded if need be. Without `weights`, they are not fetched."""
    path, step = files.any_path(name), None
    if not path.exists() and (match := re.fullmatch(r"(.+)@(\d+)", name)):
        path, step = files.any_path(match[1]), int(match[2])
    if is_folds(path):
        raise UserError(
            f"{path} is a cross-validation, with a model for each fold. Give one, such as "
            f"{path / 'fold-1'}, or train on all the rows: run finetune without --folds, and with "
            "another --out."
        )
    if files.is_record(path / SWEEP_RECORD, SWEEP_KIND):
        record = files.read_record(path / SWEEP_RECORD, SWEEP_KIND, SWEEP_VERSION)
        if "best" not in record:
            raise UserError(f"The sweep in {path} is not finished. Give one of the runs in it.")
        path = path / record["best"]
    if weights and files.is_record(path / SERVING_RECORD, SERVING_KIND):
        raise UserError(
            f"{path} is an export for serving, which bertjax does not run. Give the model that it "
            "was exported from, or run it with ONNX Runtime or JAX, as docs/serving.md shows."
        )
    if path.exists():
        is_run = files.is_record(path / RUN_RECORD, RUN_KIND)
        if step is not None and not is_run:
            raise UserError(f"{path} is not a run folder, so @{step} picks nothing.")
        return Location(buckets.local_copy(path) if weights and not is_run else path, is_run, step)
    if not HUB_ID.fullmatch(name) or Path(path.parts[0]).exists():
        raise UserError(f"There is no model at {name}. Give a folder or a Hugging Face Hub id.")
    folder = _download(name, SMALL_FILES + (WEIGHT_FILES if weights else []))
    if inner := module_folders(folder):
        wanted = SMALL_FILES + (WEIGHT_FILES if weights else [])
        _download(name, [f"{glob.escape(sub)}/{x}" for sub in inner for x in wanted], inner=True)
    if weights and not any(file for pattern in WEIGHT_FILES for file in folder.glob(pattern)):
        folder = _download(name, SMALL_FILES + FLAX_FILES)
    return Location(folder, False)


def _download(name: str, patterns: list[str], inner: bool = False) -> Path:
    """A pattern's * matches / too, so subfolders are passed over without `inner`."""
    import huggingface_hub

    try:
        # The client draws its bars even when it has nothing to fetch.
        cached = isinstance(huggingface_hub.try_to_load_from_cache(name, WEIGHT_FILES[0]), str)
        with _without_bars() if cached or not console.is_terminal else contextlib.nullcontext():
            folder = huggingface_hub.snapshot_download(
                name, allow_patterns=patterns, ignore_patterns=None if inner else ["*/*"]
            )
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        cause = first_line(error)
        raise UserError(
            f"{name} is not a local folder, and the Hugging Face Hub did not give it. Check the "
            f"name and the network, and for a private model run hf auth login. ({cause})"
        ) from None
    return Path(str(folder))


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    from huggingface_hub import utils

    if utils.are_progress_bars_disabled() or "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ:
        yield
        return
    utils.disable_progress_bars()
    try:
        yield
    finally:
        utils.enable_progress_bars()


def check_model_survives(out: str, name: str) -> None:
    """Raises if writing a file would replace a part of the model."""
    path, parts = files.local_path(out), list(model_files(name))
    try:
        files.check_inputs_survive([path], parts)
    except UserError:
        raise UserError(f"{out} belongs to the model {name}. Give another --out.") from None


def model_files(name: str) -> Iterator[Path]:
    """Yields the files and folders of a model, which no command may write over.

    Other files in its folder, such as earlier predictions, are not among them.
    """
    path, is_run, _ = locate(name, weights=False)
    if is_run:
        yield from (path / each for each in (*RUN_OUTPUTS, "tokenizer"))
    elif files.is_remote(path) or not path.is_dir():
        yield path
    else:
        for pattern in (*SMALL_FILES, *WEIGHT_FILES, *FLAX_FILES):
            yield from path.glob(pattern)
        yield from (path / sub for sub in module_folders(path))
