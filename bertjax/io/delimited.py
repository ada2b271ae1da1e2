"""Rows from CSV and TSV, as people and spreadsheets save them."""

import csv
import itertools
import logging
import re
import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from bertjax.config import Reading
from bertjax.errors import UserError
from bertjax.io import text
from bertjax.io.cells import Table, TableRow, is_known, is_number, unique_names
from bertjax.io.text import BAD_BYTE

# MERGED: How a delimited file splits into cells: its delimiter, and what quotation marks mean in
# MERGED: it.

Lines = Iterable[tuple[int, str]]

_LONGEST_CELL = 2**25
_SPELLED = {"\\t": "\t", "tab": "\t", "comma": ",", "semicolon": ";", "space": " "}


class Dialect(NamedTuple):
    delimiter: str
    quoting: bool = True
    spaced: bool = False
    """Whether a space follows each delimiter."""


class Split(NamedTuple):
    number: int
    cells: list[str]
    lines: Sequence[str]
    broken: bool = False
    """Whether a quotation mark is out of place. The cells are then the line's, split as is."""


def split_rows(lines: Lines, dialect: Dialect) -> Iterator[Split]:
    """A quotation mark that is never closed spoils its own line alone."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    source = iter(lines)
    waiting: deque[tuple[int, str]] = deque()

    def following() -> tuple[int, str] | None:
        return waiting.popleft() if waiting else next(source, None)

    def feed(taken: list[str]) -> Iterator[str]:
        yield taken[0] + "\n"
        while more := following():
            taken.append(more[1])
            yield more[1] + "\n"

    delimiter, quoting, spaced = dialect
    for number, line in iter(following, None):
        taken, broken = [line], False
        if quoting and '"' in line:
            rows = csv.reader(
                feed(taken), delimiter=delimiter, skipinitialspace=spaced, strict=True
            )
            try:
                yield Split(number, next(rows), taken)
                continue
            except csv.Error:
                waiting.extendleft(reversed(list(enumerate(taken, number))[1:]))
                broken = True
        cells = line.split(delimiter)
        yield Split(number, [c.lstrip(" ") for c in cells] if spaced else cells, [line], broken)


def filled(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def given_delimiter(spelling: str) -> str:
    delimiter = _SPELLED.get(spelling.lower(), spelling)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UserError(f"--delimiter {spelling} is not a delimiter. Give one character, or tab.")
    return delimiter


def find_delimiter(path: str, head: Lines, usual: str, expected: Sequence[str]) -> str:
    """The one that reveals known column names, or else splits the most rows alike."""
    scores: dict[str, tuple[int, float]] = {}
    for delimiter in dict.fromkeys([usual, *"\t,;|"]):
        for quoting in (True, False):
            dialect = Dialect(delimiter, quoting, spaced=True)
            rows = [row.cells for row in split_rows(head, dialect) if filled(row.cells)] or [[]]
            width, count = Counter(map(len, rows)).most_common(1)[0]
            tops = [row for row in rows[:20] if row is rows[0] or len(row) == width > 1]
            names = max(sum(is_known(cell, expected) for cell in row) for row in tops)
            score = (names, count / len(rows) if width > 1 else 0)
            scores[delimiter] = max(score, scores.get(delimiter, score))
    best = max(scores, key=lambda delimiter: scores[delimiter])
    tied = [delimiter for delimiter in scores if scores[delimiter] == scores[best]]
    names, share = scores[best]
    if not names and share < 0.8:
        return usual
    if len(tied) > 1 and not names and "\t" not in tied:
        raise UserError(
            f"{path}, line 1, and the lines below split as well at {tied[0]!r} as at {tied[1]!r}. "
            "Give --delimiter, or add a header."
        )
    return "\t" if "\t" in tied and share else best


def is_spaced(head: Lines, delimiter: str) -> bool:
    lines = [line for _, line in itertools.islice(head, 2)]
    unspaced = re.compile(re.escape(delimiter) + "[^ ]")
    bare = [re.sub('"[^"]*"', "x", line) for line in lines]
    return delimiter != " " and all(delimiter in n and not unspaced.search(n) for n in bare)


def is_quoted(path: str, lines: Callable[[], Lines], dialect: Dialect) -> bool:
    """Whether a TSV's quotation marks enclose cells, as spreadsheets write, or are its text's."""
    delimiter = dialect.delimiter
    opens = re.compile(f'(?:^|{re.escape(delimiter)}{" ?" * dialect.spaced})"')
    widths: Counter[int] = Counter()
    opening = 0
    for _, line in lines():
        if line.strip():
            widths[line.count(delimiter) + 1] += 1
            opening += '"' in line and bool(opens.search(line))
    if not opening:
        return False
    quoted: Counter[int] = Counter()
    signs = plain = enclosed = 0
    for row in split_rows(lines(), dialect):
        if not filled(row.cells):
            continue
        width, raw = len(row.cells), "\n".join(row.lines)
        if len(row.lines) > 1 and width == 1 and set(widths) == {1}:
            raise UserError(
                f"{path}, line {row.number:,}, opens a quotation that a later line closes. Give "
                "--quoting True if that is one cell, or --quoting False if each line is a row."
            )
        # Lines that are whole rows by themselves were swallowed by a stray mark.
        swallows = sum(line.count(delimiter) + 1 == width for line in row.lines) > 1
        quoted[0 if row.broken or swallows else width] += len(row.lines) if swallows else 1
        if '"' in raw and not row.broken:
            marked = [cell for cell in row.cells if '"' + cell.replace('"', '""') + '"' in raw]
            plain += any('"' in cell for cell in row.cells if cell not in marked)
            signs += any(re.search('[",\n\t]', cell) for cell in marked)
            enclosed += bool(marked)
    width = max(quoted, key=lambda width: (width > 0, quoted[width]))
    faults, literal_faults = quoted.total() - quoted[width], widths.total() - widths[width]
    if faults != literal_faults and width:
        return faults < literal_faults
    # Both fit. A writer that quotes does so for a reason or always, and leaves no mark bare.
    return bool(width) and not plain and (signs > 0 or enclosed >= quoted.total() - 1)


# MERGED: Which of a delimited file's first rows names the columns, if any does.

_MOST_TITLES = 20


def find_header(
    path: str, rows: Sequence[Split], given: bool | None, expected: Sequence[str]
) -> int | None:
    """The header's index in `rows`, which are not blank. The rows above it are a title."""
    if given is False:
        return None
    cells = [row.cells for row in rows]
    if (at := _by_names(cells, expected)) is not None:
        return at
    usual = Counter(map(filled, cells)).most_common(1)[0][0]
    at = next(n for n, row in enumerate(cells) if filled(row) >= min(2, usual))
    verdict = given or _by_contrast(cells[at], cells[at + 1 :])
    if verdict is None:
        raise UserError(
            f"{path}, line {rows[at].number:,}, may name the columns or be an example: "
            f"{rows[at].lines[0][:80]!r}. Give --header True or --header False."
        )
    return at if verdict else None


def _by_names(rows: Sequence[list[str]], expected: Sequence[str]) -> int | None:
    best, most, widest_above = None, 0, 0
    for at, row in enumerate(rows[:_MOST_TITLES]):
        # A class may be called "question", but then it comes again below.
        names = sum(
            is_known(cell, expected) and not _recurs(row, column, rows[at + 1 :])
            for column, cell in enumerate(row)
        )
        below_titles = filled(row) > widest_above or names > 1
        if names > most and below_titles and (at == 0 or not any(map(is_number, row))):
            best, most = at, names
        if best == 0 and filled(row) == 1 == len(rows[0]):
            break  # One named column: a comma in a text below must not make a title of the name.
        widest_above = max(widest_above, filled(row))
    return best


def _recurs(row: list[str], column: int, below: Sequence[list[str]]) -> bool:
    cell = row[column].strip()
    others = (other for other in below if other != row and column < len(other))
    return bool(cell) and any(other[column].strip() == cell for other in others)


def _by_contrast(first: list[str], below: Sequence[list[str]]) -> bool | None:
    """Whether the first row is unlike the others. None if nothing shows."""
    below = [row for row in below if len(row) == len(first)]
    if not below:
        return None
    votes = set()
    stands_out = False
    for column, cell in enumerate(first):
        if not cell.strip() or not (values := [r[column] for r in below if r[column].strip()]):
            continue
        length = statistics.median(map(len, values))
        if all(map(is_number, values)):
            votes.add(not is_number(cell))
        elif _recurs(first, column, below):
            votes.add(False)
        elif len(values) >= 6 and min(Counter(values).values()) > 1:
            stands_out = True
        elif len(cell.split()) > 3 and len(cell) > length / 3 and len(first) == 1:
            votes.add(False)
        elif len(first) > 1 and len(cell.split()) <= 2 and len(cell) < length / 3:
            stands_out = True
    # pandas numbers the columns that have no names.
    if [cell for cell in first if cell] == [str(n) for n in range(filled(first))] != ["0"]:
        return True
    if len(votes) == 1:
        return votes.pop()
    is_short = all(len(cell.split()) <= 3 for cell in first)
    return True if not votes and stands_out and is_short else None


logger = logging.getLogger(__name__)

_SAMPLE = 300
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)
_BROKEN = (
    "has a quotation mark that does not enclose a whole cell. Repair it or, if such marks are "
    "part of the text, give --quoting False."
)


def open_delimited(path: str, reading: Reading, expected: Sequence[str]) -> Table:
    encoding = text.find_encoding(path, reading.encoding)
    declared = _SEP_LINE.fullmatch(next(text.decoded_lines(path, encoding))[1])

    def lines() -> Iterator[tuple[int, str]]:
        return itertools.islice(text.decoded_lines(path, encoding), bool(declared), None)

    head = list(itertools.islice((line for line in lines() if line[1].strip()), _SAMPLE))
    usual = "," if text.source_of(path).suffix == ".csv" else "\t"
    if spelled := reading.delimiter or (declared and declared[1]):
        delimiter = given_delimiter(spelled)
    else:
        delimiter = find_delimiter(path, head, usual, expected)
    dialect = Dialect(delimiter, spaced=is_spaced(head, delimiter))
    if reading.quoting is not None:
        dialect = dialect._replace(quoting=reading.quoting)
    elif delimiter == "\t":
        dialect = dialect._replace(quoting=is_quoted(path, lines, dialect))

    rows = (row for row in split_rows(lines(), dialect) if filled(row.cells))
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

    def records() -> Iterator[TableRow]:
        rows = split_rows(lines(), dialect)
        for row in _examples(rows, header, len(columns), notes):
            yield _record(row, columns, widest, delimiter, encoding)

    return Table(path, columns, records, named=header is not None, notes=notes)


def _columns(
    header: Split | None, body: Sequence[Split], encoding: str
) -> tuple[tuple[str, ...], int]:
    """The names, and how many cells a row may have if the extra ones are empty."""
    usual = Counter(len(row.cells) for row in body).most_common(1)[0][0] if body else 0
    names = [text.mended(cell, encoding)[0] for cell in header.cells] if header else []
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
) -> TableRow:
    cells, width = row.cells, len(columns)
    problem = _BROKEN if row.broken else None
    if any(BAD_BYTE in line for line in row.lines):
        problem = text.mended(BAD_BYTE, encoding)[1]
        cells = [text.mended(cell, encoding)[0] for cell in cells]
    if len(cells) != width and (not width < len(cells) <= widest or filled(cells[width:])):
        problem = problem or (
            f"has {len(cells)} {'cell' if len(cells) == 1 else 'cells'} in place of {width} "
            f"({', '.join(columns)}): {row.lines[0][:30]!r}. Repair it: a cell that holds "
            f"{delimiter!r} or a line break needs quotation marks. If all rows are split wrongly, "
            "give --delimiter."
        )
        if len(cells) > width:
            cells = [*cells[: width - 1], delimiter.join(cells[width - 1 :])]
    return TableRow(row.number, dict(zip(columns, cells, strict=False)), problem)
