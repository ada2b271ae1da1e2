"""Reads a table of configs/papers/, or a user's own. docs/reproducing.md describes the files."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from bertjax.config.fields import from_dict
from bertjax.errors import UserError, suggestion
from bertjax.labelled.benchmark import plain_name
from bertjax.presets import merge, read_toml, shipped_folder

Settings = dict[str, Any]

# A cell's settings that would be overridden, each with what to give in its place.
_SET_ELSEWHERE = {
    "finetune.seed": "seeds, or --seeds",
    "finetune.task": "train",
    "finetune.data": "train",
    "evaluate.data": "test",
    "prepare.data": "corpus",
    "pretrain.data": "corpus",
}


@dataclass(frozen=True, kw_only=True)
class CellRecipe:
    """The stages that a cell runs, such as fine-tuning. The last stage gives the cell's value."""

    model: str | None = None
    no_model: bool = False
    """Whether the cell is a baseline that `evaluate` scores with no model, whatever is named."""
    size: float = 0.0
    """The model's parameters outside the embeddings, for the estimate of the cost."""
    lm_size: float = 0.0
    """For a GPT that is fine-tuned: the parameters of its output table, for the same estimate."""
    corpus: tuple[str, ...] = ()
    """The sets to pretrain on, in place of a model."""
    prepare: dict = field(default_factory=dict)
    lexicons: dict = field(default_factory=dict)
    """The data sets that list phrases and entities, for masking."""
    pretrain: dict = field(default_factory=dict)
    partner: dict = field(default_factory=dict)
    """Changes to `pretrain` for a second model, whose hidden states the head reads too."""
    train: str | None = None
    """The set to fine-tune on."""
    finetune: dict = field(default_factory=dict)
    rates: tuple[float, ...] = ()
    """Learning rates to try. The best on the dev set is kept."""
    seeds: int = 1
    test: str | None = None
    """The set to evaluate on."""
    evaluate: dict = field(default_factory=dict)
    stand_in: Literal["dev", "test"] | None = None
    """The split to score where the data lacks the paper's."""
    hidden_test: bool = False
    """Whether the paper's value is for a test set with hidden labels, and ours for the dev set."""
    probes: dict = field(default_factory=dict)
    """The set for each probing task."""
    probe: dict = field(default_factory=dict)
    probed: str | None = None
    """The probing task that this cell reports."""
    limit: int | None = None
    metric: str = "accuracy"
    """A key of the result. Dots select nested keys."""
    unit: Literal["percent", "plain", "exp"] = "percent"
    mean_of: tuple[str, ...] = ()
    """Earlier columns to average for this cell."""
    absent: str | None = None
    """Why there is no value."""


@dataclass(frozen=True)
class Cell:
    row: str
    column: str
    paper: float | None
    recipe: CellRecipe


@dataclass(frozen=True)
class PaperTable:
    name: str
    title: str
    source: str
    notes: list[str]
    order: list[str]
    """For probing: the rows as the paper ranks their expected layers."""
    rows: list[str]
    columns: list[str]
    cells: list[Cell]
    sets: dict[str, Settings]
    contrasts: list[list[str]]
    """For an ablation: the pairs of rows whose order is compared with the paper's."""


def table_names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.toml"))


def load_table(name: str, small: bool = False) -> PaperTable:
    if name in table_names():
        path = _folder() / f"{name}.toml"
    elif not (path := Path(name).expanduser()).is_file():
        advice = suggestion(name, table_names())
        raise UserError(f"{name} is neither a table nor a file. {advice}")
    given = read_toml(path)
    known = ("title", "source", "notes", "order", "contrasts", "all", "rows", "columns", "sets")
    try:
        if unknown := given.keys() - known:
            raise UserError(f"There is no key {min(unknown)}. {suggestion(min(unknown), known)}")
        rows, columns = _names(given, "rows"), _names(given, "columns")
        pairs = _pairs(given.get("contrasts", []), rows)
        sets = _shared("sets") | given.get("sets", {})
        cells = list(_cells(given, small))
        for cell in cells:
            _check(cell, columns, sets)
    except UserError as error:
        raise UserError(f"In {path}: {error}") from None
    title, source = given.get("title", path.stem), given.get("source", "")
    notes, order = given.get("notes", []), given.get("order", [])
    return PaperTable(path.stem, title, source, notes, order, rows, columns, cells, sets, pairs)


def chosen(wanted: Sequence[str], names: list[str], what: str) -> list[str]:
    """Returns the wanted names, ignoring case and punctuation, or all if none is wanted."""
    by_plain = {plain_name(name): name for name in names}
    for name in wanted:
        if plain_name(name) not in by_plain:
            raise UserError(f"The table has no {what} {name}. It has: {', '.join(names)}.")
    return [by_plain[plain_name(name)] for name in wanted] or names


def sets_of(recipe: CellRecipe) -> list[str]:
    """Returns the names of the data sets that a recipe uses."""
    named = (recipe.train, recipe.test, *recipe.lexicons.values(), *recipe.probes.values())
    return list(dict.fromkeys([*recipe.corpus, *filter(None, named)]))


def _folder() -> Path:
    return shipped_folder("configs") / "papers"


@functools.cache
def _shared(name: str) -> Settings:
    return read_toml(_folder() / "shared" / f"{name}.toml")


def _names(given: Settings, axis: str) -> list[str]:
    entries = given.get(axis)
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise UserError(f"Give each of the {axis} as a [[{axis}]] with a name.")
    names = [str(entry.get("name", "")) for entry in entries]
    if not names or not all(names) or len(set(map(plain_name, names))) < len(names):
        raise UserError(f"Each of the {axis} needs a name of its own.")
    return names


def _pairs(given: Any, rows: list[str]) -> list[list[str]]:
    if not isinstance(given, list) or not all(
        isinstance(pair, list) and len(pair) == 2 and pair[0] != pair[1] for pair in given
    ):
        raise UserError('Give contrasts as pairs of two rows, such as [["Base", "No NSP"]].')
    for name in (name for pair in given for name in pair if name not in rows):
        raise UserError(f"contrasts names {name}, which is no row. {suggestion(str(name), rows)}")
    return given


def _cells(given: Settings, small: bool) -> Iterator[Cell]:
    columns = given["columns"]
    for row in given["rows"]:
        values = row.get("paper", [math.nan] * len(columns))
        if not isinstance(values, list) or len(values) != len(columns):
            raise UserError(
                f"The row {row['name']} needs one paper value, or nan, for each column."
            )
        if not all(isinstance(value, int | float) for value in values):
            raise UserError(f"A paper value of the row {row['name']} is not a number.")
        for column, value in zip(columns, values, strict=True):
            layers = [
                x for level in (given.get("all", {}), column, row) for x in _with_likes(level)
            ]
            if small:
                layers += [x for layer in layers for x in _with_likes(layer.get("small", {}))]
            merged: Settings = functools.reduce(merge, layers, {})
            for key in ("name", "paper", "like", "small"):
                merged.pop(key, None)
            paper = None if math.isnan(value) else float(value)
            yield Cell(str(row["name"]), str(column["name"]), paper, from_dict(CellRecipe, merged))


def _with_likes(level: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the shared settings that a level's `like` names, and then the level itself."""
    like, parts = level.get("like", []), _shared("parts")
    names = [like] if isinstance(like, str) else like
    for name in names:
        if name not in parts:
            raise UserError(f"There is no shared part {name}. {suggestion(name, parts)}")
    return [layer for name in names for layer in _with_likes(parts[name])] + [level]


def _check(cell: Cell, columns: list[str], sets: Mapping[str, Any]) -> None:
    recipe, where = cell.recipe, f"{cell.row}, {cell.column}"
    for name in sets_of(recipe):
        if name not in sets:
            raise UserError(f"{where} names a set {name} that is not known. Add [sets.{name}].")
    for setting, instead in _SET_ELSEWHERE.items():
        command, key = setting.split(".")
        if key in getattr(recipe, command):
            raise UserError(f"{where} cannot set {setting}. Give {instead}.")
    if unknown := set(recipe.mean_of) - set(columns[: columns.index(cell.column)]):
        raise UserError(f"{where} is a mean of {min(unknown)}, which is no column before it.")
    measured = recipe.train or recipe.test or recipe.probed in recipe.probes or recipe.corpus
    starts = recipe.model or recipe.corpus or recipe.no_model
    if not (recipe.absent or recipe.mean_of or (measured and starts)):
        raise UserError(f"{where} needs a model or a corpus, and a set to train or to test on.")
    if recipe.no_model and (recipe.corpus or recipe.train or recipe.probes):
        raise UserError(f"{where} has no_model, so it cannot train or probe. Give only a test.")
