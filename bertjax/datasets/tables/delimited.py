"""Rows from CSV and TSV, as people and spreadsheets save them."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from bertjax.config import Reading
from bertjax.data.decoding import BAD_BYTE
from bertjax.datasets import text_files
from bertjax.datasets.tables import dialects
from bertjax.datasets.tables.dialects import Dialect, Split, filled
from bertjax.datasets.tables.headers import find_header
from bertjax.datasets.tables.table_rows import Record, Table, unique_names
from bertjax.errors import UserError

logger = logging.getLogger(__name__)

_SAMPLE = 300
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)
_BROKEN = (
    "has a quotation mark that does not enclose a whole cell. Repair it or, if such marks are "
    "part of the text, give --quoting False."
)


def open_delimited(path: str, reading: Reading, expected: Sequence[str]) -> Table:
    encoding = text_files.find_encoding(path, reading.encoding)
    declared = _SEP_LINE.fullmatch(next(text_files.decoded_lines(path, encoding))[1])

    def lines() -> Iterator[tuple[int, str]]:
        return itertools.islice(text_files.decoded_lines(path, encoding), bool(declared), None)

    head = list(itertools.islice((line for line in lines() if line[1].strip()), _SAMPLE))
    usual = "," if text_files.source_of(path).suffix == ".csv" else "\t"
    if spelled := reading.delimiter or (declared and declared[1]):
        delimiter = dialects.given_delimiter(spelled)
    else:
        delimiter = dialects.find_delimiter(path, head, usual, expected)
    dialect = Dialect(delimiter, spaced=dialects.is_spaced(head, delimiter))
    if reading.quoting is not None:
        dialect = dialect._replace(quoting=reading.quoting)
    elif delimiter == "\t":
        dialect = dialect._replace(quoting=dialects.is_quoted(path, lines, dialect))

    rows = (row for row in dialects.split_rows(lines(), dialect) if filled(row.cells))
    if not (sample := list(itertools.islice(rows, _SAMPLE))):
        raise UserError(f"{path} has no rows. Check that it was saved whole.")
    at = find_header(path, sample, reading.header, expected)
    header = None if at is None else sample[at]
    if at:
        logger.warning(
            "%s: line %d names the columns, and the title above it is skipped: %r",
            *(path, sample[at].number, sample[0].lines[0][:60]),
        )
    columns, widest = _columns(header, sample[0 if at is None else at + 1 :], encoding)
    notes = {} if delimiter == usual else {"delimiter": f"cells are split at {delimiter!r}"}
    if header is None:
        notes["header"] = "no header"
    if delimiter == "\t" and any('"' in line for _, line in head):
        meaning = "enclose cells" if dialect.quoting else "are part of the text"
        notes["quoting"] = f"quotation marks {meaning} (see --quoting)"

    def records() -> Iterator[Record]:
        rows = dialects.split_rows(lines(), dialect)
        for row in _examples(rows, header, len(columns), notes):
            yield _record(row, columns, widest, delimiter, encoding)

    return Table(path, columns, records, named=header is not None, notes=notes)


def _columns(
    header: Split | None, body: Sequence[Split], encoding: str
) -> tuple[tuple[str, ...], int]:
    """The names, and how many cells a row may have if the extra ones are empty."""
    usual = Counter(len(row.cells) for row in body).most_common(1)[0][0] if body else 0
    names = [text_files.mended(cell, encoding)[0] for cell in header.cells] if header else []
    names = names or [""] * usual
    widest = max(len(names), usual)
    while len(names) > 1 and not names[-1].strip():
        used = sum(filled(row.cells[len(names) - 1 : len(names)]) for row in body)
        # Under a header, a cell that few rows have may be the overflow of an unquoted comma.
        if used > (len(body) / 2 if header else 0):
            break
        names.pop()
    return unique_names(names), widest


def _examples(
    rows: Iterator[Split], header: Split | None, width: int, notes: dict[str, str]
) -> Iterator[Split]:
    counts: Counter[str] = Counter()
    blanks = 0
    for row in rows:
        if header and row.number <= header.number:
            continue
        if not "".join(row.cells).strip():
            blanks += 1
            continue
        if blanks and width == 1:  # With one column, a blank row is an empty cell.
            yield from (Split(n, [""], [""]) for n in range(row.number - blanks, row.number))
        elif blanks:
            counts["blank rows skipped"] += blanks
        blanks = 0
        if header and width > 1 and row.cells == header.cells:
            counts["repeated headers skipped"] += 1
            continue
        if len(row.lines) > 1:
            counts["rows that span several lines"] += 1
        yield row
    notes.update({what: f"{what}: {count:,}" for what, count in counts.items()})


def _record(
    row: Split, columns: tuple[str, ...], widest: int, delimiter: str, encoding: str
) -> Record:
    cells, width = row.cells, len(columns)
    problem = _BROKEN if row.broken else None
    if any(BAD_BYTE in line for line in row.lines):
        problem = text_files.mended(BAD_BYTE, encoding)[1]
        cells = [text_files.mended(cell, encoding)[0] for cell in cells]
    if len(cells) != width and (not width < len(cells) <= widest or filled(cells[width:])):
        problem = problem or (
            f"has {len(cells)} {'cell' if len(cells) == 1 else 'cells'} in place of {width} "
            f"({', '.join(columns)}): {row.lines[0][:30]!r}. Repair it: a cell that holds "
            f"{delimiter!r} or a line break needs quotation marks. If all rows are split wrongly, "
            "give --delimiter."
        )
        if len(cells) > width:
            cells = [*cells[: width - 1], delimiter.join(cells[width - 1 :])]
    return Record(row.number, dict(zip(columns, cells, strict=False)), problem)
