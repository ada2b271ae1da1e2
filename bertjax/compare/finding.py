"""Finds the runs that a command line names, and gives each a name of its own."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bertjax.errors import UserError, some_of
from bertjax.io import files
from bertjax.io.models import FOLDS_KIND, RUN_KIND, RUN_RECORD, SWEEP_KIND, SWEEP_RECORD, is_folds


class Found(NamedTuple):
    folder: Path
    last_step: int | None
    """The step of RUN@STEP."""


def find_runs(arguments: Sequence[str]) -> list[Found]:
    """Returns each run once, in the order given. A sweep or another folder stands for its runs."""
    found: dict[tuple[str, int | None], Found] = {}
    for argument in arguments:
        for run in _named_by(argument):
            found.setdefault((str(files.absolute(run.folder)), run.last_step), run)
    return list(found.values())


def _named_by(argument: str) -> list[Found]:
    folder, step = files.any_path(argument), None
    if not folder.exists() and (match := re.fullmatch(r"(.+?)/?@([0-9]+)", argument)):
        folder, step = files.any_path(match[1]), int(match[2])
    if not argument or not folder.exists():
        raise UserError(f"There is no run at {argument!r}. Give the --out of pretrain or finetune.")
    if _is_run(folder):
        return [Found(folder, step)]
    if runs := [Found(run, step) for run in _runs_within(folder)]:
        return runs
    raise UserError(
        f"{folder} is not a run, holds none, or is still preparing its data. Give the --out of "
        "pretrain or finetune, or a folder of those."
    )


def _is_run(folder: Path) -> bool:
    if not (folder / RUN_RECORD).exists():
        return False
    # A marked folder is a run even if its record is damaged, which reading it then reports.
    return files.marker_of(folder, RUN_KIND).exists() or files.is_record(
        folder / RUN_RECORD, RUN_KIND
    )


def _is_sweep(folder: Path) -> bool:
    return files.is_record(folder / SWEEP_RECORD, SWEEP_KIND)


def _runs_within(folder: Path) -> Iterator[Path]:
    def by_number(name: str) -> list[str | int]:
        return [int(x) if at % 2 else x for at, x in enumerate(re.split("([0-9]+)", name))]

    for name in sorted(files.names_in(folder), key=by_number):
        if _is_run(inner := folder / name):
            yield inner
        elif _is_sweep(inner) or is_folds(inner):
            yield from _runs_within(inner)


def name_runs(runs: Sequence[Found], given: Sequence[str]) -> list[str]:
    """Returns the given names, or else as much of the end of each path as tells it apart."""
    paths = [str(x) if files.is_remote(x) else os.path.abspath(x) for x, _ in runs]

    def ending(path: str, parts: int) -> str:
        return "/".join(path.split("/")[-parts:])

    def name(path: str, step: int | None) -> str:
        parts = 1
        while any(ending(x, parts) == ending(path, parts) for x in paths if x != path):
            parts += 1
        return ending(path, parts) + ("" if step is None else f"@{step}")

    names = [name(path, run.last_step) for path, run in zip(paths, runs, strict=True)]
    if given and not len(set(given)) == len(given) == len(names):
        raise UserError(
            f"--names needs a different name for each of the {len(names)} runs: {some_of(names)}."
        )
    return list(given) or names


def enclosing_run(path: Path) -> Path | None:
    """Returns the run, sweep or cross-validation that a local path lies in, if any."""
    parents = files.absolute(path).parents
    kinds = (RUN_KIND, SWEEP_KIND, FOLDS_KIND)
    marked = (x for x in parents if any(os.path.exists(files.marker_of(x, k)) for k in kinds))
    return next(marked, None)
