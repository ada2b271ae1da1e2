"""Any source as a stream of documents, in stretches of bounded length."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import regex

from bertjax.config import CorpusFormat
from bertjax.errors import UserError, suggestion
from bertjax.io import catalogue_rows, limits, parquet, text
from bertjax.io.catalogues import Shard
from bertjax.io.sources import Source
from bertjax.io.text import Progress, json_lines, text_blocks
from bertjax.prepare.formats import Layout
from bertjax.prepare.spans import Spans, between, read_spans

# MERGED: The texts of files that hold a record for each document: JSONL, Parquet, TFDS's and
# MERGED: wikis.

logger = logging.getLogger(__name__)

_TEXT_NAMES = ("content", "contents", "body", "document", "article", "raw_content")


class Record(NamedTuple):
    text: str
    spans: Spans


def jsonl_records(source: Source, blocks: Iterable[str], layout: Layout) -> Iterator[Record]:
    field = layout.text_field
    lines = enumerate(text.split_lines(blocks, source.name), 1)
    for number, record in json_lines(lines, source.name):
        where = f"{source.name}, line {number:,},"
        if isinstance(record, dict):
            if field not in record:
                # A null may be an empty text, for which no other field must stand in.
                is_text = {name: isinstance(value, str | None) for name, value in record.items()}
                field = _choose_field(where, is_text, field)
        elif isinstance(record, str):
            record = {field: record}
        else:
            raise UserError(f"{where} is not a JSON object. JSONL has one object on each line.")
        found = _record(where, field, record, layout)
        if text.has_surrogate(found.text):
            raise UserError(f"{where} escapes half of a surrogate pair. Repair or remove the line.")
        yield found


def parquet_records(source: Source, layout: Layout, progress: text.Progress) -> Iterator[Record]:
    with parquet.opened(source) as file:
        # A column of nothing but nulls has a type of its own.
        is_text = {
            column.name: "string" in str(column.type)
            or (str(column.type) == "null" and column.name.strip().lower() in _TEXT_NAMES)
            for column in file.schema
        }
        field, row = _choose_field(source.name, is_text, layout.text_field), 0
        for batch in file.batches(_wanted(field, layout, is_text)):
            for values in batch.to_pylist():
                row += 1
                yield _record(f"{source.name}, row {row:,},", field, values, layout)
            progress(source.size * row // max(1, file.rows))


def tfds_records(shard: Shard, layout: Layout, progress: text.Progress) -> Iterator[Record]:
    field = _choose_field(
        shard.home, is_text := catalogue_rows.columns_of(shard), layout.text_field
    )
    start, stop = shard.span
    for row, values in enumerate(
        catalogue_rows.read_rows(shard, _wanted(field, layout, is_text)), start + 1
    ):
        yield _record(f"{shard.path}, row {row:,},", field, values, layout)
        progress(shard.size * (row - start) // (stop - start))


def wiki_texts(source: Source, blocks: Iterable[str]) -> Iterator[str]:
    """Each article with its title, and without the tags around it."""
    article: list[str] = []
    opened, size = None, 0
    for number, line in enumerate(text.split_lines(blocks, source.name), 1):
        tag = line.strip()
        if opened is None:
            if tag.startswith(("<doc ", "<doc>")) and tag.endswith(">") and "</doc>" not in tag:
                article, opened, size = [], number, 0
            elif tag:
                raise UserError(
                    f"{source.name}, line {number:,}, is outside any <doc> and </doc> lines. "
                    "Repair the file, or give another --corpus.format."
                )
        elif tag == "</doc>":
            yield "\n".join(article).strip("\n")
            opened = None
        elif tag.startswith("<doc id="):
            break
        else:
            article.append(line)
            size += len(line) + 1
            limits.check_length(size, f"The <doc> at {source.name}, line {opened:,},")
    if opened is not None:
        raise UserError(
            f"{source.name}, line {opened:,}, opens a <doc> that is never closed. The file may be "
            "cut short: extract it again, or add a </doc> line."
        )


def _choose_field(where: str, is_text: Mapping[str, bool], given: str | None) -> str:
    if given is not None:
        if given in is_text:
            return given
        hint = suggestion(given, is_text) if is_text else "It has no fields at all."
        raise UserError(f"{where} has no field {given!r} (see --corpus.text-field). {hint}")
    texts = [name for name in is_text if is_text[name]]
    for candidates in (
        [name for name in is_text if name.strip().lower() == "text"],
        [name for name in texts if name.strip().lower() in _TEXT_NAMES],
        [name for name in texts if name.strip().lower() not in ("id", "url", "title", "label")],
    ):
        if len(candidates) == 1:
            if candidates != ["text"]:
                logger.info("%s has its text in %r (see --corpus.text-field).", where, *candidates)
            return candidates[0]
    raise UserError(
        f"{where} has no field that is plainly the text (it has: {', '.join(is_text) or 'none'}). "
        "Name one with --corpus.text-field."
    )


def _wanted(field: str, layout: Layout, columns: Mapping[str, bool]) -> list[str]:
    return [field, *{name for _, name in layout.span_fields if name in columns and name != field}]


def _record(where: str, field: str | None, values: Mapping[Any, Any], layout: Layout) -> Record:
    """A null is an empty document, which is counted and skipped."""
    if (value := values[field]) is not None and not isinstance(value, str):
        raise UserError(
            f"{where} has {type(value).__name__} in place of text in the field {field!r}. "
            "Repair it, or name another field with --corpus.text-field."
        )
    spans = read_spans(where, value or "", values, layout.span_fields)
    return Record(text.unix_lines(value or "").removeprefix("\ufeff"), spans)


STRETCH = 2**15
"""The most characters that are tokenized at once."""
CONTEXT = 256

_LINE_END = re.compile(r"\n(?:[^\S\n]*\n)*")
_BLANK_LINES = re.compile(r"\n(?:[^\S\n]*\n)+")
# Places that tokens seldom cross, best first. (?r) finds the last one.
_CUTS = (
    regex.compile(r"(?r)(?<=\S) (?=\S)"),
    regex.compile(r"(?r)(?<=\S)[ \t\n]|(?<=[\p{L}\p{N}])\p{P}"),
)


@dataclass(frozen=True)
class Stretch:
    """A document, or a part of a long one."""

    content: str | np.ndarray
    """Text, or the ids of a token shard."""
    format: CorpusFormat
    continues: bool = False
    """Whether this goes on from the stretch before, in the same document."""
    before: str = ""
    """The end of the stretch before, which decides how this one's start is split."""
    spans: Spans = field(default_factory=dict)
    """In characters of the content."""


def read_text(
    source: Source, layout: Layout, progress: Progress = lambda position: None
) -> Iterator[Stretch]:
    """A source's documents, in order. An empty one has empty content."""
    warned = False
    for fragments, spans in _documents(source, layout, progress):
        start = 0
        for stretch in _stretches(fragments, layout.format):
            if stretch.continues and not stretch.before and not warned:
                warned = True
                logger.warning(
                    "%s has a very long run with no space or punctuation, which is tokenized in "
                    "parts of %d characters.",
                    source.name,
                    STRETCH,
                )
            end = start + len(stretch.content)
            yield (replace(stretch, spans=between(spans, start, end)) if spans else stretch)
            start = end


def _documents(
    source: Source, layout: Layout, progress: Progress
) -> Iterator[tuple[Iterable[str], Spans]]:
    """Each document as fragments of text, which must be used up before the next is asked for."""

    def whole(found: Iterable[Record]) -> Iterator[tuple[list[str], Spans]]:
        return (([text], spans) for text, spans in found)

    if source.shard and source.shard.catalogue == "tfds":
        return whole(tfds_records(source.shard, layout, progress))
    if layout.format == "parquet":
        return whole(parquet_records(source, layout, progress))
    blocks = text_blocks(source, layout.encoding or "utf-8", progress, "--corpus.encoding")
    match layout.format:
        case "jsonl":
            return whole(jsonl_records(source, blocks, layout))
        case "wiki":
            return (([text], {}) for text in wiki_texts(source, blocks))
        case "prose":
            return iter([(blocks, {})])
    numbered = _split(blocks, _LINE_END if layout.format == "lines" else _BLANK_LINES)
    groups = itertools.groupby(numbered, key=lambda pair: pair[0])
    return (((fragment for _, fragment in group), {}) for _, group in groups)


def _split(blocks: Iterable[str], separator: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    """The fragments between separators, each with its document's number."""
    document, held = 0, "\n\n"
    for block in blocks:
        text = held + block
        # White space at the end of a block may be the start of a separator.
        end = len(text.rstrip()) or max(0, len(text) - STRETCH)
        parts, held = separator.split(text[:end]), text[end:]
        yield from ((document + i, part) for i, part in enumerate(parts) if part)
        document += len(parts) - 1
    if last := held.partition("\n")[0]:
        yield document, last


def _stretches(fragments: Iterable[str], kind: CorpusFormat) -> Iterator[Stretch]:
    rest, before, continues = "", "", False
    for fragment in fragments:
        text, start = rest + fragment, 0
        while len(text) - start > STRETCH:
            window = text[start : start + STRETCH]
            cut = next((m.start() for c in _CUTS if (m := c.search(window, CONTEXT))), None)
            yield Stretch(window[:cut], kind, continues, before)
            before, continues = window[cut - CONTEXT : cut] if cut else "", True
            start += cut or STRETCH
        rest = text[start:]
    yield Stretch(rest if continues or rest.strip() else "", kind, continues, before)
