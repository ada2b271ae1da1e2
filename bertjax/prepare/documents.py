"""Reads any file of a corpus as a stream of documents, in stretches of bounded length."""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import regex

from bertjax.config import CorpusFormat
from bertjax.config.reading import InputReading
from bertjax.errors import UserError
from bertjax.io import catalogue_rows, inputs, limits, parquet, text
from bertjax.io.catalogues import DataFile
from bertjax.io.column_names import key
from bertjax.io.sources import Source
from bertjax.io.tables import open_table
from bertjax.io.text import Progress
from bertjax.prepare.formats import ENCODING_FLAG, SourceFormat
from bertjax.prepare.spans import Spans, read_spans, spans_between

log = logging.getLogger(__name__)

STRETCH = 2**15
"""The most characters that are tokenized at once."""
CONTEXT = 256
"""The characters before a stretch that are tokenized with it, and then dropped."""

_FIELD_FLAG = "--corpus.text-field"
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
    """Text, or ids from a file of tokens."""
    format: CorpusFormat
    continues: bool = False
    """Whether this stretch continues the document of the stretch before."""
    before: str = ""
    """The end of the stretch before, which decides how this one's start is split."""
    spans: Spans = field(default_factory=dict)
    """The annotated spans, in characters of the content."""


def read_stretches(
    source: Source, form: SourceFormat, progress: Progress = lambda position: None
) -> Iterator[Stretch]:
    """Yields a source's documents in order, in stretches. An empty document has empty content."""
    warned = False
    for fragments, spans in _documents(source, form, progress):
        start = 0
        for stretch in _stretches(fragments, form.format):
            if stretch.continues and not stretch.before and not warned:
                warned = True
                log.warning(
                    "%s has a very long run with no space or punctuation, which is tokenized in "
                    "parts of %d characters.",
                    source.name,
                    STRETCH,
                )
            end = start + len(stretch.content)
            yield (replace(stretch, spans=spans_between(spans, start, end)) if spans else stretch)
            start = end


_Document = tuple[Iterable[str], Spans]
"""The fragments of a document's text, and the spans in it."""


def _documents(source: Source, form: SourceFormat, progress: Progress) -> Iterator[_Document]:
    """Yields each document. Its fragments must be used up before the next is asked for."""
    if source.data_file and source.data_file.catalogue == "tfds":
        return _tfds_documents(source.data_file, form, progress)
    if form.format == "parquet":
        return _parquet_documents(source, form, progress)
    if form.format == "table":
        return _table_documents(source, form)
    blocks = text.text_blocks(source, form.encoding or "utf-8", progress, ENCODING_FLAG)
    match form.format:
        case "jsonl":
            return _jsonl_documents(source, blocks, form)
        case "wiki":
            return (([article], {}) for article in _wiki_articles(source, blocks))
        case "prose":
            return iter([(blocks, {})])
    numbered = _split(blocks, _LINE_END if form.format == "lines" else _BLANK_LINES)
    groups = itertools.groupby(numbered, key=lambda pair: pair[0])
    return (((fragment for _, fragment in group), {}) for _, group in groups)


def _split(blocks: Iterable[str], separator: re.Pattern[str]) -> Iterator[tuple[int, str]]:
    """Yields the fragments between separators, each with its document's number."""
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
    """Cuts one document into stretches, at the places where tokens are least likely to change."""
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


def _jsonl_documents(
    source: Source, blocks: Iterable[str], form: SourceFormat
) -> Iterator[_Document]:
    """Reads the file once and as a stream, so its first row decides where the text is."""
    column = form.text_field
    lines = enumerate(text.split_lines(blocks, source.name), 1)
    for number, row in text.json_lines(lines, source.name):
        place = f"{source.name}, line {number:,},"
        if isinstance(row, str):
            yield _document(place, {"text": row}, "text", form)
            continue
        if not isinstance(row, dict):
            raise UserError(f"{place} is not a JSON object. JSONL has one object on each line.")
        if column is None or column not in row:
            # A null may be an empty text, for which no other field must stand in.
            is_text = {name: isinstance(value, str | None) for name, value in row.items()}
            column = inputs.find_text_column(place, is_text, [row], column, _FIELD_FLAG)
        yield _document(place, row, column, form)


def _table_documents(source: Source, form: SourceFormat) -> Iterator[_Document]:
    named = (form.text_field,) if form.text_field else ()
    reading = InputReading(text_column=named, encoding=form.encoding, **dict(form.table or ()))
    try:
        table = open_table(source.name, reading)
        column = inputs.table_text_column(table, form.text_field, _FIELD_FLAG)
        for place, row in inputs.checked_rows(table):
            yield _document(place, row, column, form)
    except UserError as error:  # A corpus's flags have a prefix.
        flags = r"(?<= --)(?=(encoding|delimiter|header|quoting|sheet)\b)"
        message = re.sub(flags, "corpus.", str(error)).replace("--text-column", _FIELD_FLAG)
        raise type(error)(message) from None


def _parquet_documents(
    source: Source, form: SourceFormat, progress: Progress
) -> Iterator[_Document]:
    with parquet.opened(source) as file:
        # A column of nothing but nulls has a type of its own.
        is_text = {
            column.name: "string" in str(column.type)
            or (str(column.type) == "null" and key(column.name) in inputs.DOCUMENT_NAMES)
            for column in file.schema
        }
        first = itertools.islice(file.batches([n for n in is_text if is_text[n]]), 1)
        sample = [row for batch in first for row in batch.to_pylist()]
        column = inputs.find_text_column(source.name, is_text, sample, form.text_field, _FIELD_FLAG)
        number = 0
        for batch in file.batches(_wanted(column, form, is_text)):
            for row in batch.to_pylist():
                number += 1
                yield _document(f"{source.name}, row {number:,},", row, column, form)
            progress(source.size * number // max(1, file.rows))


def _tfds_documents(file: DataFile, form: SourceFormat, progress: Progress) -> Iterator[_Document]:
    is_text = catalogue_rows.columns_of(file)
    column = inputs.find_text_column(file.home, is_text, [], form.text_field, _FIELD_FLAG)
    start, stop = file.span
    rows = catalogue_rows.read_rows(file, _wanted(column, form, is_text))
    for number, row in enumerate(rows, start + 1):
        yield _document(f"{file.path}, row {number:,},", row, column, form)
        progress(file.size * (number - start) // (stop - start))


def _wanted(column: str, form: SourceFormat, columns: Mapping[str, bool]) -> list[str]:
    """Returns the columns to read: the text's, and those that list spans."""
    return [column, *{name for _, name in form.span_fields if name in columns and name != column}]


def _document(place: str, row: Mapping[str, Any], column: str, form: SourceFormat) -> _Document:
    content = inputs.cell_text(place, row, column, _FIELD_FLAG)
    spans = read_spans(place, content, row, form.span_fields)
    return [text.unix_lines(content).removeprefix("\ufeff")], spans


def _wiki_articles(source: Source, blocks: Iterable[str]) -> Iterator[str]:
    """Yields each article of WikiExtractor's output with its title, and without its tags."""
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
