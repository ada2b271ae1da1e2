"""Telling a file's format from its first bytes."""

import functools
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertjax.config import CorpusConfig, CorpusFormat
from bertjax.errors import UserError
from bertjax.io import limits
from bertjax.io.sources import Source, content_hash
from bertjax.io.text import (
    BLOCK,
    DAMAGE,
    Progress,
    damaged,
    decode_head,
    detect_encoding,
    open_bytes,
    read_head,
)
from bertjax.terminal import show_progress
from bertjax.tokenizer.sentences import ends_with_stop, sentence_starts
from bertjax.tokenizer.tokenizer import Tokenizer
from bertjax.upgrades import added_to_hash

# MERGED: Files of token ids: nanoGPT's bare uint16, and llm.c's with a header of 256 int32
# MERGED: values.

_HEADER_BYTES = 1024
# llm.c's magic number and version, for GPT-2 and for Llama 3.
_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_NONE, _ANY, _LETTER, _DIGIT, _SYMBOL = range(5)


def has_header(head: bytes) -> bool:
    return int.from_bytes(head[:4], "little") in {magic for magic, _ in _DTYPES}


def read_ids(
    source: Source, tokenizer: Tokenizer, progress: Progress
) -> Iterator[tuple[np.ndarray, bool]]:
    """Runs of ids between separators, each with whether it continues the one before."""
    continues = False
    for ids in _blocks(source, progress):
        if ids.max() >= tokenizer.vocab_size:
            raise UserError(
                f"{source.name} holds the id {ids.max()}, but the vocabulary has "
                f"{tokenizer.vocab_size} entries. Give the tokenizer that made it, with "
                "--tokenizer.source."
            )
        start = 0
        for end in [*np.flatnonzero(ids == tokenizer.separator), len(ids)]:
            if start < end:
                yield ids[start:end], continues
            continues, start = start < end == len(ids), end + 1


def word_starts(tokenizer: Tokenizer, ids: np.ndarray) -> np.ndarray:
    """Judged by the pieces alone, since there is no text."""
    first, last = _edges(tokenizer)
    left, right = np.append(_ANY, last[ids[:-1]]), first[ids]
    return (right == _NONE) | ((left != right) & (left != _ANY))


@functools.lru_cache(maxsize=1)
def _edges(tokenizer: Tokenizer) -> np.ndarray:
    """A class for each piece's two edges. Pieces are in one word where these match."""

    def edges(index: int) -> tuple[int, int]:
        piece = tokenizer.piece(index)
        if index == tokenizer.specials.unk:
            return _NONE, _NONE
        match tokenizer.kind:
            case "wordpiece":
                return _LETTER if piece.startswith("##") else _NONE, _ANY
            case "word-bpe":
                return _LETTER, _NONE if piece.endswith("</w>") else _ANY
            case "sentencepiece":
                return _NONE if piece.startswith("▁") else _LETTER, _ANY
        text = tokenizer.decode([index]) or " "
        return _character_class(text[0]), _ANY if text == " " else _character_class(text[-1])

    return np.array([edges(index) for index in range(tokenizer.vocab_size)], np.int8).T


def _character_class(character: str) -> int:
    if character.isspace():
        return _NONE
    # Part of a character decodes to U+FFFD, and is most often part of a letter.
    if character.isalpha() or character == "\ufffd":
        return _LETTER
    return _DIGIT if character.isnumeric() else _SYMBOL


def _blocks(source: Source, progress: Progress) -> Iterator[np.ndarray]:
    dtype, promised = _header(source)
    size = 0
    with open_bytes(source) as (stream, stored):
        try:
            stream.read(0 if promised is None else _HEADER_BYTES)
            while content := stream.read(BLOCK):
                if len(content) % dtype.itemsize:
                    raise EOFError("it ends inside a token id")
                size += len(content)
                limits.check_expansion(size, stored.tell(), source.name)
                progress(stored.tell())
                yield np.frombuffer(content, dtype)
            if promised not in (None, count := size // dtype.itemsize):
                raise EOFError(f"its header promises {promised:,} tokens, and it holds {count:,}")
        except DAMAGE as error:
            raise damaged(source, error) from None


def _header(source: Source) -> tuple[np.dtype, int | None]:
    head = read_head(source, _HEADER_BYTES)
    if not has_header(head):
        return np.dtype("<u2"), None
    if len(head) < _HEADER_BYTES:
        raise damaged(source, EOFError("it ends inside its header"))
    magic, version, count = np.frombuffer(head, "<i4", 3).tolist()
    if (magic, version) not in _DTYPES:
        raise UserError(
            f"{source.name} is an llm.c shard of unknown version {version}. Write it again with "
            "llm.c's data scripts, or give the text."
        )
    return np.dtype(_DTYPES[magic, version]), count


SAMPLE_BYTES = 2**17
WRAP_WIDTH = 130
"""No hard-wrapped line is longer."""

_BINARY = re.compile(rb"%PDF-|PK\x03\x04|\x89PNG|\xff\xd8\xff|\x93NUMPY|\{\\rtf|.{257}ustar[\0 ]")
_CONTROL = re.compile("[\x00-\x08\x0e-\x19]")
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"')
_MARKUP = re.compile(r"\s*<(\?xml|!doctype|html|mediawiki)", re.IGNORECASE)
_COLUMN_NAMES = re.compile(r'"?\w{1,30}"?([,;|]"?\w{1,30}"?)+', re.ASCII)
_QUOTED = re.compile(r"\s*[\"'‘“«»„「—]")


@dataclass(frozen=True)
class Layout:
    """How one file is read."""

    format: CorpusFormat
    encoding: str | None = None
    text_field: str | None = None
    span_fields: tuple[tuple[str, str], ...] = ()
    """Kinds of span, each with the field that lists them."""

    def as_record(self) -> dict[str, Any]:
        """The layout as stores record and hash it. These keys and their values never change."""
        return {
            "format": self.format,
            "encoding": self.encoding,
            "text_field": self.text_field,
            "span_fields": self.span_fields,
        } | added_to_hash(self)


def find_layout(source: Source, config: CorpusConfig) -> Layout:
    named = {"phrase": config.phrase_field, "entity": config.entity_field}
    fields = config.text_field, tuple((kind, name) for kind, name in named.items() if name)
    if source.shard:  # Rows, whatever holds them. To look would be to download it.
        return Layout("parquet", None, *fields)
    head = read_head(source, SAMPLE_BYTES)
    kind = config.format
    if kind == "parquet" or head.startswith(b"PAR1\x15") or source.suffix == ".parquet":
        return Layout("parquet", None, *fields)
    if _BINARY.match(head):
        raise _not_text(source)
    if kind == "tokens" or has_header(head):
        return Layout("tokens")
    if kind == "auto" and source.suffix == ".bin" and re.search(rb"[\0-\x08\x80-\xff]", head):
        return Layout("tokens")
    encoding = detect_encoding(head, config.encoding, source.name, "--corpus.encoding")
    sample = decode_head(head, encoding)
    if len(_CONTROL.findall(sample)) > len(sample) / 50 + 1:
        # Bare token ids have nothing else to be known by.
        hint = " If it holds token ids, give --corpus.format tokens."
        raise _not_text(source, "" if source.foreign_kind else hint)
    if kind == "auto" and source.foreign_kind:
        raise _unsupported(source, source.foreign_kind)
    if kind == "auto":
        kind = _text_format(source, sample)
    elif kind == "wiki" and _JSON.match(sample):
        kind = "jsonl"
    return Layout(kind, encoding, *fields) if kind == "jsonl" else Layout(kind, encoding)


def with_layouts(sources: Sequence[Source], config: CorpusConfig) -> list[tuple[Source, Layout]]:
    corpus, done = [], 0
    with show_progress("Checking the files", sum(source.size for source in sources)) as progress:
        for source in sources:
            corpus.append((source, _layout(source, config, content_hash(source))))
            progress(done := done + source.size)
    return corpus


@functools.cache
def _layout(source: Source, config: CorpusConfig, sha256: str) -> Layout:
    return find_layout(source, config)


def contents_of(corpus: Sequence[tuple[Source, Layout]]) -> list[Any]:
    """What decides the documents. Names do not, so files may move."""
    return [[content_hash(source), layout.as_record()] for source, layout in corpus]


def hashed_reading(config: CorpusConfig) -> dict[str, Any]:
    """The settings that the parts of a store must share. These keys never change."""
    return {
        "format": config.format,
        "text_field": config.text_field,
        "encoding": config.encoding,
        "workers": None,  # Machines may have other numbers of cores.
        "phrase_lexicon": config.phrase_lexicon,
        "entity_lexicon": config.entity_lexicon,
        "phrase_field": config.phrase_field,
        "entity_field": config.entity_field,
    } | added_to_hash(config)


def is_wrapped(text: str) -> bool:
    """Whether most of the text lies in lines that are short enough to be hard-wrapped."""
    return sum(len(line) for line in text.split("\n") if len(line) > WRAP_WIDTH) < len(text) / 2


def _not_text(source: Source, hint: str = "") -> UserError:
    return UserError(
        f"{source.name} looks like {source.foreign_kind or 'a binary file'}, not a corpus. Leave "
        f"it out, or convert it to plain text, JSONL or Parquet.{hint}"
    )


def _unsupported(source: Source, kind: str) -> UserError:
    """For text, which another format would read."""
    return UserError(
        f"{source.name} looks like {kind}, not a corpus. Leave it out, convert it to plain text, "
        "JSONL or Parquet, or give --corpus.format to read it as it is."
    )


def _text_format(source: Source, sample: str) -> CorpusFormat:
    if source.suffix in (".jsonl", ".ndjson", ".json") or _JSON.match(sample):
        return "jsonl"
    if re.match(r"\s*<doc[ >]", sample):
        return "wiki"
    if _MARKUP.match(sample):
        raise _unsupported(source, "markup")
    lines = [line.strip() for line in sample.strip().split("\n")]
    if _is_table([line for line in lines[:-1] if line]):
        raise _unsupported(source, "a table")
    return _plain_format(lines)


def _is_table(lines: list[str]) -> bool:
    if len(lines) < 2:
        return False
    if header := _COLUMN_NAMES.fullmatch(lines[0]):
        return header[1][0] in lines[1]
    tabs = [line.count("\t") for line in lines]
    usual = statistics.mode(tabs)
    return usual > 0 and tabs.count(usual) > 0.9 * len(tabs)


def _plain_format(all_lines: list[str]) -> CorpusFormat:
    lines = [line for line in all_lines if line]
    if not lines:
        return "prose"
    typical = statistics.median(map(len, lines))
    if typical > 3000:
        return "lines"
    if len(lines) == 1:
        return "prose"
    # Splitting every line would make a folder of many files slow to start.
    some = lines[:: 1 + sum(map(len, lines)) // 16_000]
    counts = [len(sentence_starts(line)) for line in some]
    stops = sum(counts) - len(some) + sum(map(ends_with_stop, some))
    if stops >= len(some) / 10 and _breaks_mid_sentence(all_lines):
        return "prose"
    alone = sum(len(line) for line, count in zip(some, counts, strict=True) if count == 1)
    if alone > 0.7 * sum(map(len, some)) and typical < 600:
        return "sentences"
    if len(lines) < 0.98 * len(all_lines):
        return "prose"
    # Each line is a paragraph or a document. Only a book has a title, headings or dialogue.
    headings = [len(line) < 60 and not ends_with_stop(line) for line in lines]
    bookish = sum(headings) + sum(_QUOTED.match(line) is not None for line in lines)
    titled = len(lines[0]) < min(60, typical / 2)
    return "prose" if typical < 1500 and (titled or bookish > len(lines) / 20) else "lines"


def _breaks_mid_sentence(lines: list[str]) -> bool:
    """Whether these are the lines of hard-wrapped prose, or of verse."""
    inner = [line for line, after in itertools.pairwise(lines) if line and after]
    if not inner or sum(map(ends_with_stop, inner)) > len(inner) / 2:
        return False
    widths = sorted(map(len, inner))
    width = widths[len(widths) * 9 // 10]
    return width <= WRAP_WIDTH and ("" in lines or statistics.median(widths) > 0.75 * width)
