"""Says what a file is: plain text, JSON, a table, Parquet or a workbook. All commands ask here."""

import csv
import re
import statistics
from typing import Literal

from bertjax.config.reading import InputReading
from bertjax.errors import UserError
from bertjax.io import text
from bertjax.io.sources import Source

Format = Literal["parquet", "workbook", "squad", "json", "delimited", "conll", "text"]

_SUFFIXES: dict[Format, str] = {
    "json": ".json .jsonl .ndjson",
    "delimited": ".csv .tsv .tab .psv",
    "conll": ".conll .conllu .iob .iob2 .bio",
}
_BINARY = re.compile(
    rb"%PDF-|PK\x03\x04|\xd0\xcf\x11\xe0|\x89PNG|\xff\xd8\xff|\x93NUMPY|\{\\rtf|ARROW1\0"
    rb"|SQLite format 3\0|.{257}ustar[\0 ]"
)
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^"\n]*"\s*,')
_MARKUP = re.compile(r"\s*<(\?xml|!doctype|html|mediawiki)", re.IGNORECASE)
# Prose in Latin letters has a space after a comma, and a header has none.
_NAME = r'"?[A-Za-zÀ-ž0-9_][A-Za-zÀ-ž0-9_ ]{0,29}"?'
_HEADER = re.compile(rf"(?:{_NAME})?(?:([,;|]){_NAME})+")


def format_of(path: str, reading: InputReading) -> Format:
    """Returns a file's format, by its content where that is sure, and else by its suffix.

    A flag that only a table could need makes a table of plain text, and `--delimiter none` the
    reverse. Raises for a file that holds no text, such as a PDF.
    """
    source = text.source_of(path)
    if binary := binary_format(source, text.read_head(source)):
        return binary
    head = text.head_text(path, reading.encoding)
    if reading.delimiter == "none":
        return "text"
    form = text_format(source, head)
    if form == "text" and (reading.delimiter or reading.text_column or reading.header):
        return "delimited"
    return form


def binary_format(source: Source, head: bytes) -> Literal["parquet", "workbook"] | None:
    """Returns the format of a binary table, or None for text. Raises for other binary formats."""
    if head.startswith(b"PAR1\x15") or source.suffix in (".parquet", ".pq"):
        return "parquet"
    if not _BINARY.match(head):
        return None
    is_zip = head.startswith(b"PK")
    if source.suffix in (".xlsx", ".xlsm") or (
        is_zip and re.search(rb"xl/work(book|sheets)", head)
    ):
        return "workbook"
    raise UserError(
        f"{source.name} looks like {source.foreign_kind or 'a binary file'}, not text. Convert it "
        "to plain text, JSONL, CSV, .xlsx or Parquet."
    )


def text_format(source: Source, head: str) -> Format:
    """Returns the format of a file whose text starts with `head`."""
    named = next((form for form, ends in _SUFFIXES.items() if source.suffix in ends.split()), None)
    if named == "json" or is_json(head):
        return "squad" if re.search(r'"paragraphs"\s*:\s*\[\s*\{', head) else "json"
    return named or ("delimited" if _is_table(head) else "text")


def is_json(head: str) -> bool:
    """Whether a text starts as a JSON object does, or an array of objects or strings."""
    return bool(_JSON.match(head))


def is_markup(head: str) -> bool:
    """Whether a text starts as HTML or XML does."""
    return bool(_MARKUP.match(head))


def _is_table(head: str) -> bool:
    """Whether nine rows in ten have equally many cells, split at tabs or as a bare header is."""
    lines = [line.strip() for line in head.split("\n") if line.strip()]
    if len(head) > text.HEAD / 5:
        del lines[-1:]  # The head may end inside a line.
    if len(lines) < 2:
        return False
    if header := _HEADER.fullmatch(lines[0]):
        rows = csv.reader((line[: 2**16] for line in lines), delimiter=header[1])
        widths = [len(row) for row in rows]
        usual = widths[0]
    else:
        widths = [line.count("\t") + 1 for line in lines]
        usual = statistics.mode(widths)
    return usual > 1 and widths.count(usual) > 0.9 * len(widths)
