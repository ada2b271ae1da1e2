"""Describes a named benchmark, and finds its files in a folder. benchmarks.py lists them all."""

import itertools
import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bertjax.errors import UserError
from bertjax.io.delimited import Dialect
from bertjax.io.sources import COMPRESSED
from bertjax.labelled.items import Item

Split = Literal["train", "dev", "test"]

log = logging.getLogger(__name__)

_COMPRESSED = f"(?:{'|'.join(map(re.escape, COMPRESSED))})?"
_COLLECTIONS = {"glue", "gluedata"}


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters with which BERT is fine-tuned on a benchmark."""

    epochs: float
    batch_size: int
    learning_rate: float
    length: int
    stride: int | None = None
    """The step between windows."""


@dataclass(frozen=True)
class Columns:
    """A benchmark's table. In a name, "a|b" is whichever the file has, and "a+b" joins both."""

    texts: tuple[str, ...] = ()
    label: str = "label"
    choices: tuple[str, ...] = ()
    first_choice: int = 0
    """The label of the first choice."""
    headless: tuple[str, ...] = ()
    """The columns of a file that has no header."""
    dialect: Dialect = Dialect("\t", quoting=False)
    """How the official files separate cells. In most, a quotation mark is part of the text."""
    undecided: str | None = None
    """The label of a row that the annotators could not agree on, which is left out."""
    broken_rows: bool = False
    """Whether the official files have rows with the wrong number of columns, to be left out."""


@dataclass(frozen=True)
class Part:
    """A part of a split that is scored alone, such as MNLI's dev_matched. Most splits have one."""

    files: tuple[str, ...]
    """Names within the folder, best first. They may hold * and {language}."""
    size: int | None = None
    """The official count of examples, in each language."""
    name: str = ""
    """The part's name, if that is not the split's."""


@dataclass(frozen=True)
class Benchmark:
    """A data set that --task can name: its files, its labels, its metric and its recipe."""

    name: str
    kind: str
    reader: Callable[["Benchmark", str, Split, str | None], list[Item]]
    """Takes the benchmark, a path, the split and an encoding. Labels stay as the file has them."""
    splits: Mapping[Split, tuple[Part, ...]]
    recipe: Recipe
    columns: Columns = Columns()
    labels: tuple[str, ...] = ()
    """The classes or tags in order, or empty if they come from the files."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The label that each other spelling in the files stands for."""
    open_labels: bool = False
    """Whether dev and test sets may have labels that the training set lacks."""
    metric: str = "accuracy"
    """The score that picks the best model."""
    positive: str | None = None
    """The class whose F1 is reported."""
    symmetric: bool = False
    """Whether a pair means the same in either order."""
    ranked: bool = False
    """Whether the pairs with one first text are candidate answers, and so have an MRR."""
    answer_rule: str = "squad"
    """The script whose rules normalize answers before they are compared."""
    document_context: bool = False
    """Whether a sentence is read with its document's other words around it."""
    multilingual: bool = False
    """Whether it has several languages. In a file of several, an item's `part` is its language."""
    folders: tuple[str, ...] = ()
    """Other names for the benchmark's folder."""
    submissions: Mapping[str, str] = field(default_factory=dict)
    """The GLUE server's file, by the first key that is found in the data set's name."""


def plain_name(name: str) -> str:
    """A name without case or punctuation, so that SST-2, sst_2 and sst2 are equal."""
    return "".join(filter(str.isalnum, name.lower()))


def numbered(*labels: str) -> dict[str, Any]:
    """The fields of a benchmark whose files call its labels 0, 1 and so on."""
    return {"labels": labels, "spellings": {str(n): label for n, label in enumerate(labels)}}


def splits(
    sizes: tuple[int | None, int | None, int | None], *names: str, **more: tuple[str, ...]
) -> dict[Split, tuple[Part, ...]]:
    """Train, dev and test splits of one part each, with their official `sizes`.

    `names` are file names in which {split} is filled in. `more` adds names for single splits.
    """
    order: tuple[Split, ...] = ("train", "dev", "test")
    files = {s: more.get(s, ()) + tuple(n.replace("{split}", s) for n in names) for s in order}
    return {s: (Part(files[s], size),) for s, size in zip(order, sizes, strict=True) if files[s]}


def looked_for(benchmark: Benchmark, split: Split) -> str:
    """The file names that would have been read, for a message."""
    names = [name for part in benchmark.splits.get(split, ()) for name in part.files]
    if not names:
        return f"nothing, since {benchmark.name} has no official {split} set"
    return " or ".join(name.replace("{language}", "LANGUAGE") for name in names)


def find_folder(benchmark: Benchmark, folder: Path) -> Path:
    """The subfolder that is named for the benchmark and has its files, or else `folder` itself."""
    names = {plain_name(name) for name in (benchmark.name, *benchmark.folders)}
    parts = [part for parts in benchmark.splits.values() for part in parts]
    near = [entry for entry in _entries(folder) if plain_name(entry.name) in names | _COLLECTIONS]
    for entry in near + [inner for outer in near for inner in _entries(outer)]:
        if plain_name(entry.name) in names and any(_candidates(entry, part) for part in parts):
            return entry
    return folder


def find_part(folder: Path, part: Part) -> dict[str, list[Path]]:
    """The files that might be this part, by the language in their name, or else by ""."""
    found: dict[str, list[Path]] = {}
    for matches in _candidates(folder, part):
        found = matches | found
    return found


def choose_file(paths: list[Path], part: Part, split: Split) -> Path:
    """The one candidate among `paths`, with a warning if its name is not official."""
    # A file and its compressed copy are one candidate.
    twins = {re.sub(_COMPRESSED + "$", "", str(path), count=1): path for path in reversed(paths)}
    if len(twins) > 1:
        raise UserError(
            f"{paths[0].parent} holds several files that could be the {split} set: "
            f"{', '.join(path.name for path in paths)}. "
            "Give the one to read, as with --train FILE or --dev FILE."
        )
    path = paths[0]
    if not any(_pattern(name.rpartition("/")[2]).fullmatch(path.name) for name in part.files):
        log.warning("No %s file has its official name, so %s stands in.", split, path)
    return path


def language_of(benchmark: Benchmark, file: Path) -> str | None:
    """The language in a file's name or its folder's, if it is named like any official one."""
    for part in itertools.chain(*benchmark.splits.values()):
        for name in _names(part):
            tail = "/".join(file.absolute().parts[-1 - name.count("/") :])
            if "{language}" in name and (match := _pattern(name).fullmatch(tail)):
                return match["language"].lower()
    return None


def _names(part: Part) -> list[str]:
    """The official names, and then names like train.sample.tsv."""
    # Only a name that says its split: RACE.test.tar is no sample of RACE.tar.
    named = [name for name in part.files if re.search("train|dev|val|test", name)]
    return [*part.files, *(re.sub(r"(\.[a-z]+)?$", r".*\1", name, count=1) for name in named)]


def _candidates(folder: Path, part: Part) -> list[dict[str, list[Path]]]:
    return [found for name in _names(part) if (found := _matches(folder, name))]


def _matches(folder: Path, name: str) -> dict[str, list[Path]]:
    reached = [(folder, "")]
    for step in name.split("/"):
        if step == "..":
            above = [(path.resolve().parent, language) for path, language in reached]
            reached = [pair for pair in above if os.access(pair[0], os.R_OK)]
            continue
        reached = [
            (entry, match.groupdict().get("language", language).lower())
            for path, language in reached
            for entry in _entries(path)
            if (match := _pattern(step).fullmatch(entry.name))
        ]
    found: dict[str, list[Path]] = {}
    for path, language in reached:
        found.setdefault(language, []).append(path)
    return found


def _pattern(name: str) -> re.Pattern[str]:
    pattern = re.escape(name).replace(r"\*", ".*")
    pattern = pattern.replace(r"\{language\}", "(?P<language>[a-z]{2})")
    return re.compile(pattern + _COMPRESSED, re.IGNORECASE)


def _entries(folder: Path) -> list[Path]:
    try:
        entries = sorted(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}.") from None
    return [entry for entry in entries if not entry.name.startswith(".")]
