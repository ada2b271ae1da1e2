"""Hashes that show whether a model, or the data for one, has changed since a run began."""

import logging
from pathlib import Path

from bertjax import files, remote
from bertjax.checkpoints import steps
from bertjax.checkpoints.locate import FLAX_FILES, HUB_ID, SMALL_FILES, WEIGHT_FILES, locate
from bertjax.data.sources import find_sources
from bertjax.errors import UserError

log = logging.getLogger(__name__)


def of_corpus(path: str) -> str:
    """By names and sizes alone, since a corpus is too large to read at each start."""
    if Path(path).is_dir():
        every = sorted(file for file in Path(path).rglob("*") if file.is_file())
        return files.digest([(file.name, file.stat().st_size) for file in every])
    return files.digest([source.size for source in find_sources([path])])


def of_files(*paths: Path) -> str:
    return files.digest(
        [remote.stamp(path) if files.is_remote(path) else files.file_hash(path) for path in paths]
    )


def of_model(name: str) -> str:
    """A model on the Hub is known by its name, so that a finished table needs no download."""
    if HUB_ID.fullmatch(name) and not files.any_path(name).exists():
        return name
    path, is_run, wanted = locate(name, weights=False)
    if is_run:
        step = steps.candidates(path, wanted)[0]
        return files.digest([steps.saved_checksums(path, step), steps.saved_threshold(path, step)])
    patterns = (*SMALL_FILES, *WEIGHT_FILES, *FLAX_FILES)
    return of_files(*sorted({file for each in patterns for file in path.glob(each)}, key=str))


def of_models(*names: str | None) -> dict[str, str]:
    return {name: of_model(name) for name in names if name}


def warn_if_changed(models: dict[str, str], out: str) -> None:
    """A run needs its first model no more once it has a checkpoint, so that model may be gone."""
    for name, before in models.items():
        try:
            now = of_model(name)
        except UserError:
            continue
        # A folder that is gone may read as a Hub id, whose fingerprint is its name.
        if now not in (before, name):
            log.warning(
                f"{name} has changed since {out} began, and these results come from its earlier "
                "weights. To train the new ones, give another --out."
            )
