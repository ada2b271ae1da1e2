"""The data sets that tables name: where each lies, and how it compares with the official one."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.config import EvaluateConfig, Reading
from bertjax.config.fields import from_dict
from bertjax.evaluate.protocol import open_set
from bertjax.evaluate.zero_shot import PROTOCOLS, find_protocol
from bertjax.labelled.benchmark import Split
from bertjax.labelled.items import Dataset
from bertjax.labelled.splitting import fingerprint
from bertjax.labelled.subjects import find_subject, no_such_split, open_split, require_labels


@dataclass(frozen=True, kw_only=True)
class Download:
    address: str
    """The URL of a zip or tar archive, or of a folder if it ends with /."""
    files: tuple[str, ...]
    """The files to keep. They have the same paths in the set's folder."""
    sha256: str | None = None
    """The archive's checksum, if it is known."""
    within: str = ""
    """The archive's folder that holds them."""
    hub: str | None = None
    """OWNER/NAME@COMMIT of a data set on the Hub. The address is then a path in it."""
    save_as: str | None = None
    """Another name for the one file."""
    only: str | None = None
    """A regular expression. Lines that it does not match whole are left out."""
    lines: int | None = None
    """How many the file must then have, for a set whose rows no reader counts."""
    dev_ids: str | None = None
    """The address of a list that parts the file into dev.tsv and train.tsv, by columns 2 and 3."""


@dataclass(frozen=True, kw_only=True)
class DataSet:
    name: str
    task: str
    """For finetune and evaluate. By default, the set's name."""
    paths: tuple[str, ...] = ()
    """Within the data folder, best first, with wildcards. A set with none is built in."""
    origin: str = ""
    """Where to get it, as the rest of a sentence that begins with "Get it"."""
    substitute: str | None = None
    """What it stands in for, if the paper's own data is not to be had."""
    train_tokens: float = 0.0
    test_tokens: float = 0.0
    """Both roughly, for the estimate of the cost."""
    download: tuple[Download, ...] = ()
    """Together they make the folder at the first path."""
    splits: tuple[Split, ...] = ()
    """Those that a download must have, each in its official size."""
    sizes: dict = field(default_factory=dict)
    """Rows, by split or by file, where the reader knows no official size."""


class Held(NamedTuple):
    """What a split holds."""

    split: str
    n: int
    official: int | None
    fingerprint: str
    stands_in: bool = False
    """Whether the paper scored another split."""
    held_out: bool = False
    """Whether a part of it serves as the dev set, for want of one."""


def read_sets(given: dict[str, Any]) -> dict[str, DataSet]:
    return {
        name: from_dict(DataSet, {"name": name, "task": name} | entry, f"sets.{name}.")
        for name, entry in given.items()
    }


def find(data_set: DataSet, root: Path) -> Path | None:
    return next((path for name in data_set.paths for path in sorted(root.glob(name))), None)


def missing(data_set: DataSet, root: Path, may_download: bool, cause: str = "") -> str:
    cause = cause or f"{root} has no {' or '.join(data_set.paths[:2])}."
    fetch = ", or add --download" if data_set.download and may_download else ""
    return f"{cause} Get it {data_set.origin}{fetch}." if data_set.origin else cause


def examine(task: str, path: str, split: Split | None, language: str | None = None) -> list[Held]:
    """Each part of a split, read as the job will read it. It is an error if there is none."""
    with _quiet():
        if name := find_protocol(task):
            opened = open_set(PROTOCOLS[name], EvaluateConfig(task=name, data=path, split=split))
            whole = Dataset(opened.name, "lm", opened.items)
            return [Held(opened.split, len(opened.items), opened.official, fingerprint(whole))]
        subject, split = find_subject(task), split or "dev"
        if not (parts := open_split(subject, path, split, Reading(), language)):
            raise no_such_split(subject, path, split)
    official = subject.benchmark.splits.get(split, ()) if subject.benchmark else ()
    held = []
    for part in parts:
        require_labels(part, "The test server's files have none.")
        sizes = [each.size for each in official if part.name.startswith(each.name)]
        held.append(Held(split, len(part.items), next(iter(sizes), None), fingerprint(part)))
    return held


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The job itself will give the readers' warnings."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
