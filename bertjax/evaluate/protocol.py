"""What there is to say about a zero-shot protocol. The table of them is in table.py."""

import logging
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.config import EvaluateConfig, Reading
from bertjax.errors import UserError
from bertjax.inference.model import Model, load
from bertjax.io import files, limits, text
from bertjax.io.tables import open_table
from bertjax.labelled import benchmark
from bertjax.labelled.benchmark import Part, Split
from bertjax.labelled.items import Item
from bertjax.tokenizer.sentences import BRACKETS

log = logging.getLogger(__name__)

# MERGED: Rules that undo a data set's spacing, so that a model reads text like that it was
# MERGED: trained on.  The paper does not give its own rules, and these are not strictly
# MERGED: invertible.

# The order and the oddities are those of Megatron-LM and lm-evaluation-harness, since published
# figures depend on them. Brackets and quotes are tightened between the two tables.
_WIKITEXT_FIRST = {
    "s '": "s'",
    **{f" @{mark}@ ": mark for mark in "-,."},
    **{f" {mark} ": f"{mark} " for mark in ":;.!?,"},
}
_WIKITEXT_LAST = {
    **{" ".join("=" * level): "=" * level for level in (4, 3, 2)},
    " ° ": "°",
    " \n": "\n",
    "\n ": "\n",
    " N ": " 1 ",
    " 's": "'s",
}
_TREEBANK = {
    r"(?m)^ +| +$": "",
    r'" ([^"\n]*) "': r'"\1"',
    r"`` ?| ?''": '"',
    r"` ?": "'",
    r"(?i) (n't|'(?:s|d|m|ll|re|ve)?)(?!\w)": r"\1",
    r" ([.,;:!?%)\]}])(?!\w)": r"\1",
    r"([(\[{$£#]) ": r"\1",
}


def wikitext(text: str) -> str:
    text = _replaced(text, _WIKITEXT_FIRST)
    for left, right in (map(re.escape, pair) for pair in ("()", "[]", "{}", '""', "''")):
        text = re.sub(f"({left})([^{right}]*)({right})", lambda m: m[1] + m[2].strip() + m[3], text)
    return _replaced(text, _WIKITEXT_LAST)


def treebank(text: str) -> str:
    text = _replaced(text, BRACKETS)
    for pattern, replacement in _TREEBANK.items():
        text = re.sub(pattern, replacement, text)
    return text


def ptb(text: str) -> str:
    """Mikolov's text has N for every number."""
    return treebank(re.sub(r"(?<!\S)N(?!\S)", "1", text))


def _replaced(text: str, table: dict[str, str]) -> str:
    for old, new in table.items():
        text = text.replace(old, new)
    return text


DETOKENIZERS: dict[str, Callable[[str], str]] = {
    "none": str,
    "wikitext": wikitext,
    "treebank": treebank,
    "ptb": ptb,
}


Report = dict[str, Any]


@dataclass(frozen=True)
class Protocol:
    read: Callable[[Path, Split, str | None], list[Item]]
    """Takes a file, the split and an encoding."""
    score: Callable[["Trial", Sequence[Item]], Report]
    splits: Mapping[Split, Part]
    """The paper's comes first."""
    unit: str
    """What an item is."""
    takes: tuple[str, ...] = ()
    """The settings that it has besides those of every protocol."""
    variants: tuple[str, ...] = ()
    """The usual one comes first."""
    detokenizer: str = "none"
    running_text: bool = False
    """Whether the items are one text, so that a part of them is its start."""
    own_items: tuple[Item, ...] = ()
    """What stands in if no data is given."""


@dataclass(frozen=True)
class Trial:
    """A protocol with a user's settings. The model is loaded only if it is needed."""

    protocol: Protocol
    config: EvaluateConfig

    @cached_property
    def model(self) -> Model:
        config = self.config
        model = load(config.model, **config.placement)
        if model.config.direction != "left":
            raise UserError(
                f"{config.task} needs a left-to-right model, and {config.model} is none."
            )
        return model

    @cached_property
    def length(self) -> int:
        """Tokens that the model reads at once."""
        most = self.model.config.max_positions
        if (self.config.length or most) > most:
            raise UserError(
                f"--length is {self.config.length}, and the model reads {most} at most."
            )
        return self.config.length or most

    @property
    def variant(self) -> str:
        return self.config.variant or next(iter(self.protocol.variants), "")

    def detokenizer(self, usual: bool = True) -> tuple[str, Callable[[str], str]]:
        """Its name and itself. `usual` holds unless the user says otherwise."""
        wanted = usual if self.config.detokenize is None else self.config.detokenize
        name = self.protocol.detokenizer if wanted else "none"
        return name, DETOKENIZERS[name]

    def encode(self, text: str) -> list[int]:
        return self.model.tokenizer.encode(text).ids

    @property
    def opening(self) -> list[int]:
        """End-of-text, if the model has one, to stand before a text's first token."""
        end = self.model.tokenizer.separator
        return [] if end is None else [end]


# MERGED: From --data to a protocol's items, and what its readers share.

_KINDS: dict[type, str] = {str: "text", list: "a list"}


class Opened(NamedTuple):
    name: str
    split: Split
    items: list[Item]
    official: int
    """How many items the official set has."""


def open_set(protocol: Protocol, config: EvaluateConfig) -> Opened:
    split = config.split or next(iter(protocol.splits))
    if split not in protocol.splits:
        raise UserError(
            f"{config.task} has no {split} set to score. "
            f"Give --split {' or '.join(protocol.splits)}."
        )
    if not config.data:
        if not protocol.own_items:
            raise UserError("There is nothing to score. Give --data PATH.")
        return Opened("built-in", split, list(protocol.own_items), len(protocol.own_items))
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
    return Opened(path.name, split, items, official)


def _file_in(folder: Path, protocol: Protocol, split: Split) -> Path:
    part = protocol.splits[split]
    if found := benchmark.find_part(folder, part):
        return benchmark.choose(found[""], part, split)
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


def numbered_lines(path: Path, encoding: str | None) -> Iterator[tuple[str, str]]:
    """Each line after its place."""
    for number, line in text.numbered_lines(str(path), encoding):
        yield f"{path}, line {number:,}", line


def rows(path: Path, encoding: str | None, **kinds: type) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row of a table after its place. It must have the named fields."""
    table = open_table(str(path), Reading(encoding=encoding), Reading(text_column=tuple(kinds)))
    for record in table.rows():
        if record.problem:
            raise UserError(f"{table.place(record)} {record.problem}")
        yield table.place(record), having(record.values, table.place(record), **kinds)


def having(row: Any, place: str, **kinds: type) -> dict[str, Any]:
    for name, kind in kinds.items():
        value = row.get(name) if isinstance(row, Mapping) else None
        if not isinstance(value, kind):
            raise UserError(
                f"{place} has no field {name!r} that holds {_KINDS[kind]}. Give the original file."
            )
    return row


def read_bytes(path: Path) -> bytes:
    """Decompressed. A zip archive must hold one file."""
    source = text.source_of(str(path))
    try:
        with text.open_bytes(source) as (stream, stored):
            if source.suffix != ".zip":
                return text.read_whole(stream, stored, source.name)
            with zipfile.ZipFile(stored) as archive:
                if len(names := archive.namelist()) != 1:
                    raise UserError(f"{path} holds {len(names)} files. Unpack it, and give one.")
                limits.check_expansion(archive.getinfo(names[0]).file_size, source.size, path)
                return archive.read(names[0])
    except (*text.DAMAGE, zipfile.BadZipFile) as error:
        raise text.damaged(source, error) from None
