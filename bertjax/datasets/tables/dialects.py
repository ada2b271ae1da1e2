"""How a delimited file splits into cells: its delimiter, and what quotation marks mean in it."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from bertjax.datasets.tables.column_names import is_known
from bertjax.errors import UserError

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
