"""Describes a zero-shot protocol, and opens its data. zero_shot.py lists them all."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.config import EvaluateConfig, Reading
from bertjax.errors import UserError
from bertjax.evaluate.detokenizers import DETOKENIZERS
from bertjax.inference.model import Model, load
from bertjax.io import archives, files, text
from bertjax.io.tables import open_table
from bertjax.labelled import benchmark
from bertjax.labelled.benchmark import Part, Split
from bertjax.labelled.items import Item
from bertjax.tokenizer.counts import TextCounts

log = logging.getLogger(__name__)


Report = dict[str, Any]

_TYPE_NAMES: dict[type, str] = {str: "text", list: "a list"}


@dataclass(frozen=True)
class Protocol:
    """How one zero-shot task reads its data and scores a model."""

    read: Callable[[Path, Split, str | None], list[Item]]
    """Takes a file, the split and an encoding."""
    score: Callable[["Trial", Sequence[Item]], Report]
    splits: Mapping[Split, Part]
    """The files of each split. The split that the paper scores comes first."""
    unit: str
    """What the items are called in messages, such as "questions"."""
    takes: tuple[str, ...] = ()
    """The settings that apply, besides those that apply to every protocol."""
    variants: tuple[str, ...] = ()
    """The values of --variant. The first is the default."""
    detokenizer: str = "none"
    running_text: bool = False
    """Whether the items form one text, so that --limit takes the first rather than a sample."""
    scores_each: bool = True
    """Whether each item has a score, so that there are intervals and models can be paired."""
    own_items: tuple[Item, ...] = ()
    """The items that are used if --data is not given."""


@dataclass(frozen=True)
class Trial:
    """One evaluation: a protocol, the user's settings, and the model, loaded on first use."""

    protocol: Protocol
    config: EvaluateConfig
    counts: TextCounts = field(default_factory=TextCounts)
    """Of all that `encode` was given."""

    @property
    def used_model(self) -> bool:
        return "model" in vars(self)

    @cached_property
    def model(self) -> Model:
        config = self.config
        model = load(config.model, **config.placement)
        if model.config.direction != "left":
            raise UserError(
                f"{config.task} needs a left-to-right model, but {config.model} is "
                f"{'bidirectional' if model.config.direction == 'both' else 'right-to-left'}."
            )
        return model

    @cached_property
    def length(self) -> int:
        """The number of tokens that the model reads at once."""
        most = self.model.config.max_positions
        if (self.config.length or most) > most:
            raise UserError(
                f"--length is {self.config.length}, but the model reads {most} at most."
            )
        return self.config.length or most

    @property
    def variant(self) -> str:
        return self.config.variant or next(iter(self.protocol.variants), "")

    def detokenizer(self, usual: bool = True) -> tuple[str, Callable[[str], str]]:
        """Returns the detokenizer's name and function. `usual` is the default of --detokenize."""
        wanted = usual if self.config.detokenize is None else self.config.detokenize
        name = self.protocol.detokenizer if wanted else "none"
        return name, DETOKENIZERS[name]

    def encode(self, text: str) -> list[int]:
        ids = self.model.tokenizer.encode(text).ids
        self.counts.add(self.model.tokenizer, text, ids)
        return ids

    @property
    def opening(self) -> list[int]:
        """The tokens to put before a text: end-of-text, if the tokenizer has one."""
        end = self.model.tokenizer.separator
        return [] if end is None else [end]


class OpenedSet(NamedTuple):
    name: str
    split: Split
    items: list[Item]
    official: int
    """How many items the official set has."""


def open_set(protocol: Protocol, config: EvaluateConfig) -> OpenedSet:
    """Finds and reads the split that `config` asks for. A size that is not official warns."""
    split = config.split or next(iter(protocol.splits))
    if split not in protocol.splits:
        raise UserError(
            f"{config.task} has no {split} set to score. "
            f"Give --split {' or '.join(protocol.splits)}."
        )
    if not config.data:
        if not protocol.own_items:
            raise UserError("There is nothing to score. Give --data PATH.")
        return OpenedSet("built-in", split, list(protocol.own_items), len(protocol.own_items))
    if not (path := files.local_path(config.data)).exists():
        raise UserError(f"There is no file or folder {config.data}. Check the path.")
    if path.is_dir():
        path = _file_in(path, protocol, split)
    elif (named := _splits_named(path, protocol)) and split not in named:
        if config.split:
            raise UserError(f"{path} is the {named[0]} set, by its name. Leave out --split.")
        split = named[0]
    if not (items := protocol.read(path, split, config.encoding)):
        raise UserError(f"{path} holds no {protocol.unit}. Give the original file.")
    official = protocol.splits[split].size or len(items)
    if len(items) != official:
        log.warning(
            f"{path} has {len(items):,} {protocol.unit}, but the official {config.task} {split} "
            f"set has {official:,}. Scores will not compare with published ones."
        )
    return OpenedSet(path.name, split, items, official)


def _file_in(folder: Path, protocol: Protocol, split: Split) -> Path:
    part = protocol.splits[split]
    if found := benchmark.find_part(folder, part):
        return benchmark.choose_file(found[""], part, split)
    others = [name for name, other in protocol.splits.items() if benchmark.find_part(folder, other)]
    raise UserError(
        f"{folder} has no {split} set: no {' or '.join(part.files)}. "
        + (f"Give --split {others[0]} for the one that is there." if others else "Give its file.")
    )


def _splits_named(file: Path, protocol: Protocol) -> list[Split]:
    """The splits that a file of this name could be."""
    return [
        split
        for split, part in protocol.splits.items()
        for name in part.files
        if file in benchmark.find_part(file.parent, Part((name.rpartition("/")[2],))).get("", ())
    ]


def placed_lines(path: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    """Yields each line as (place, line), where the place is for messages."""
    for number, line in text.numbered_lines(str(path), encoding):
        yield f"{path}, line {number:,}", line


def placed_rows(
    path: Path, encoding: str | None, **types: type
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row of a table as (place, row). A row must have fields of the given types."""
    table = open_table(str(path), Reading(encoding=encoding), Reading(text_column=tuple(types)))
    for row in table.rows():
        if row.problem:
            raise UserError(f"{table.place(row)}, {row.problem}")
        yield table.place(row), with_fields(row.values, table.place(row), **types)


def with_fields(row: Any, place: str, **types: type) -> dict[str, Any]:
    """Returns the row, once it is seen to have fields of the given types."""
    for name, wanted in types.items():
        value = row.get(name) if isinstance(row, Mapping) else None
        if not isinstance(value, wanted):
            raise UserError(
                f"{place} has no field {name!r} that holds {_TYPE_NAMES[wanted]}. Give the "
                "original file."
            )
    return row


def read_bytes(path: Path) -> bytes:
    """Returns a file's decompressed content, or that of the one file in a zip archive."""
    source = text.source_of(str(path))
    if source.suffix == ".zip":
        members = list(archives.read_members(path, lambda member: True))
        if len(members) != 1:
            raise UserError(f"{path} holds {len(members)} files. Unpack it, and give one.")
        return members[0][1]
    try:
        with text.open_bytes(source) as (stream, stored):
            return text.read_whole(stream, stored, source.name)
    except text.DAMAGE as error:
        raise text.damaged(source, error) from None
