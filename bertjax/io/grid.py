"""Finds the header among the rows of a delimited file or a sheet, and fits the other rows to it."""

import logging
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from bertjax.errors import UserError
from bertjax.io.cells import is_number
from bertjax.io.column_names import IDS, is_known, is_text_name, key, unique_names
from bertjax.io.delimited import RawRow, usual_width

log = logging.getLogger(__name__)

_MOST_TITLES = 20


@dataclass(frozen=True)
class Grid:
    """A table's columns, and what is needed to fit rows of cells to them."""

    columns: tuple[str, ...]
    header: RawRow | None
    delimiter: str
    """Empty for a sheet."""
    widest: int
    """The most cells that a row may have, counting those in unnamed columns at the right."""
    prose: int | None = None
    """The index of the column of prose, if there is just one. Its text may have spilled over."""
    values: Sequence[frozenset[str]] = ()
    """The cells of each column in the first rows."""
    notes: dict[str, str] = field(default_factory=dict)
    """As in `tables.Table`."""


def find_grid(
    path: str,
    sample: Sequence[RawRow],
    delimiter: str,
    has_header: bool | None,
    names: Sequence[str],
) -> Grid:
    """`sample` is the first rows that are not blank, and `names` are columns that are expected."""
    if not sample:
        raise UserError(f"{path} has no rows. Check that it was saved whole.")
    unit = "line" if delimiter else "row"
    at = None if has_header is False else _find_header(path, unit, sample, has_header, names)
    if at:
        log.warning(
            "%s: %s %d names the columns, and the title above it is skipped: %r",
            *(path, unit, sample[at].number, sample[0].lines[0][:60]),
        )
    header, body = (None, sample) if at is None else (sample[at], sample[at + 1 :])
    columns = list(header.cells) if header else [""] * usual_width(body)
    if header and _lacks_a_name(header, body):
        columns = _with_missing_name(path, header, body)
    widest = max(len(columns), usual_width(body))
    while delimiter and len(columns) > 1 and not columns[-1].strip():
        used = sum(bool("".join(r.cells[len(columns) - 1 : len(columns)]).strip()) for r in body)
        # Under a header, a cell that few rows have may be the overflow of an unquoted comma.
        if used > (len(body) / 2 if header else 0):
            break
        columns.pop()
    whole = [row.cells[: len(columns)] for row in body if _width(row) == len(columns)]
    cells = list(zip(*whole, strict=True))
    prose = [index for index, column in enumerate(cells) if _is_prose(column)]
    return Grid(
        unique_names(columns),
        header,
        delimiter,
        widest,
        prose[0] if len(prose) == 1 and header and len(columns) < len(header.cells) else None,
        list(map(frozenset, cells)),
        {} if header else {"header": "no header"},
    )


def body_rows(grid: Grid, rows: Iterable[RawRow]) -> Iterator[RawRow]:
    """Yields the rows below the header, each with a cell for each column or with a problem.

    Once all are read, `grid.notes` counts the rows that were skipped or repaired.
    """
    header, width = grid.header, len(grid.columns)
    names = _spellings(header) if header and width > 1 else []
    order: list[int] = []
    counts: Counter[str] = Counter()
    blanks = 0
    for row in rows:
        if header and row.number <= header.number:
            continue
        # In a single column, a CSV writer spells an empty cell as "".
        if not "".join(row.cells).strip() and not (width == 1 and '"' in row.lines[0]):
            blanks += 1
            continue
        if blanks and width == 1:  # With one column, a blank row is an empty cell too.
            yield from (RawRow(n, [""], [""]) for n in range(row.number - blanks, row.number))
        elif blanks:
            counts["blank rows skipped"] += blanks
        blanks = 0
        if names and _repeats(row, names):
            # Files that were joined end to end may have their columns in different orders.
            again = _spellings(row)
            order = [] if again == names else [again.index(name) for name in names]
            counts["repeated headers skipped"] += 1
            continue
        if len(row.lines) > 1:
            counts["rows that span several lines"] += 1
        if len(row.cells) > width and (cells := _rejoined(grid, row)):
            row = row._replace(cells=cells)
            counts["rows whose text ran into unnamed columns, and was joined again"] += 1
        row = _fitted(grid, row)
        if order and len(row.cells) == len(order):
            row = row._replace(cells=[row.cells[index] for index in order])
        elif order or (names and _is_other_header(row)):
            problem = "is not laid out as the first header says. Give the file one header."
            row = row._replace(problem=row.problem or problem)
        yield row
    grid.notes.update({what: f"{what}: {count:,}" for what, count in counts.items()})


def _width(row: RawRow) -> int:
    """The number of cells, less the blank ones at the right."""
    return max((n for n, cell in enumerate(row.cells, 1) if cell.strip()), default=0)


def _spelling(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _spellings(row: RawRow) -> list[str]:
    return list(map(_spelling, row.cells[: _width(row)]))


def _repeats(row: RawRow, names: list[str]) -> bool:
    """Whether a row has a header's names. Numbers in another order are taken for an example."""
    if _spelling(row.cells[0]) not in names:
        return False
    again = _spellings(row)
    return again == names or (sorted(again) == sorted(names) and not any(map(is_number, names)))


def _is_other_header(row: RawRow) -> bool:
    return all(map(is_known, row.cells)) and len(set(map(key, row.cells))) == len(row.cells)


def _is_prose(cells: Sequence[str]) -> bool:
    return sum(" " in cell.strip() or len(cell) > 12 for cell in cells) > len(cells) / 2


def _fitted(grid: Grid, row: RawRow) -> RawRow:
    """The row without blank cells at the right. A row that is too long keeps all its text."""
    cells, width = row.cells, len(grid.columns)
    if len(cells) == width:
        return row
    if width < len(cells) <= grid.widest and _width(row) <= width:
        return row._replace(cells=cells[:width])
    problem = row.problem or (
        f"has {len(cells)} {'cell' if len(cells) == 1 else 'cells'} in place of {width} "
        f"({', '.join(grid.columns)}): {row.lines[0][:30]!r}. Repair it: a cell that holds "
        f"{grid.delimiter!r} or a line break needs quotation marks."
    )
    if len(cells) > width:
        cells = [*cells[: width - 1], grid.delimiter.join(cells[width - 1 :])]
    return row._replace(cells=cells, problem=problem)


def _rejoined(grid: Grid, row: RawRow) -> list[str] | None:
    """The cells of a row whose prose was split at a delimiter, and so ran into unnamed columns.

    The cells to the right of the prose must show the shift, by then holding usual values.
    """
    start, extra = grid.prose, _width(row) - len(grid.columns)
    if start is None or extra <= 0 or row.problem or len(row.cells) > grid.widest:
        return None
    cells, end = row.cells[: _width(row)], start + extra + 1
    usual = grid.values[start + 1 :]

    def are_usual(following: Sequence[str]) -> bool:
        return all(cell in values for cell, values in zip(following, usual, strict=False))

    if usual and (not are_usual(cells[end:]) or are_usual(cells[start + 1 :])):
        return None
    return [*cells[:start], grid.delimiter.join(cells[start:end]), *cells[end:]]


def _lacks_a_name(header: RawRow, body: Sequence[RawRow]) -> bool:
    """Whether every row has one cell more than the header, and not from a comma in a text."""
    width = len(header.cells) + 1
    if width < 3 or len(body) < 2 or usual_width(body) != width:
        return False
    rows = [row.cells for row in body if len(row.cells) == width]
    spaced = sum(any(cell.startswith(" ") for cell in cells) for cells in rows)
    return len(rows) >= 0.9 * len(body) and spaced < len(rows) / 2 and any(r[-1] for r in rows)


def _with_missing_name(path: str, header: RawRow, body: Sequence[RawRow]) -> list[str]:
    """The header's names, and a blank one for the first column or the last.

    R and pandas write row names under no name. Otherwise the name of the text shows which it is.
    """
    given = header.cells
    rows = [row.cells for row in body if len(row.cells) == len(given) + 1]
    columns = list(zip(*rows, strict=True))
    longest = max(range(len(columns)), key=lambda n: statistics.median(map(len, columns[n])))
    first, last = ["", *given], [*given, ""]
    may_be_row_names = len(set(columns[0])) == len(rows) and not any(" " in c for c in columns[0])
    fitting = [
        each
        for each in ([first, last] if may_be_row_names else [last])
        if _is_prose(columns[longest]) and is_text_name(each[longest])
    ]
    counts_rows = any(columns[0] == tuple(map(str, range(n, n + len(rows)))) for n in (0, 1))
    if len(fitting) != 1 and counts_rows and key(given[0]) not in IDS:
        fitting = [first]
    if len(fitting) != 1:
        raise UserError(
            f"{path}, line {header.number:,}, names {len(given)} columns ({', '.join(given)}), but "
            f"the rows below have {len(columns)}: {body[0].lines[0][:60]!r}. Add the missing name "
            "to that line, or give --header False --bad-rows skip and the columns by number."
        )
    pairs = zip(unique_names(fitting[0]), rows[0], strict=True)
    log.warning(
        "%s has %d names for %d columns, so the %s column is taken to have none. The first row is "
        "read as %s. If that is wrong, add the missing name to the header.",
        *(path, len(given), len(columns), "first" if fitting[0] is first else "last"),
        ", ".join(f"{name}={cell[:20]!r}" for name, cell in pairs),
    )
    return fitting[0]


def _find_header(
    path: str, unit: str, rows: Sequence[RawRow], has_header: bool | None, names: Sequence[str]
) -> int | None:
    """The header's index in `rows`, or None if there is none. The rows above it are a title."""
    if (at := _header_by_names(rows, names)) is not None:
        return at
    usual = Counter(row.filled for row in rows).most_common(1)[0][0]
    at = next(n for n, row in enumerate(rows) if row.filled >= min(2, usual))
    is_header = has_header or _is_unlike(rows[at], rows[at + 1 :])
    if is_header is None:
        raise UserError(
            f"{path}, {unit} {rows[at].number:,}, may name the columns or be an example: "
            f"{rows[at].lines[0][:80]!r}. Give --header True or --header False."
        )
    return at if is_header else None


def _header_by_names(rows: Sequence[RawRow], names: Sequence[str]) -> int | None:
    """The index of the row near the top that has the most known column names."""
    best, most, widest_above = None, 0, 0
    for at, row in enumerate(rows[:_MOST_TITLES]):
        # A class may be called "question", but then it comes again below.
        known = sum(
            is_known(cell, names) and not _recurs(row, column, rows[at + 1 :])
            for column, cell in enumerate(row.cells)
        )
        below_titles = row.filled > widest_above or known > 1
        if known > most and below_titles and (at == 0 or not any(map(is_number, row.cells))):
            best, most = at, known
        if best == 0 and row.filled == 1 == len(rows[0].cells):
            break  # One named column: a comma in a text below must not make a title of the name.
        widest_above = max(widest_above, row.filled)
    return best


def _recurs(row: RawRow, column: int, below: Sequence[RawRow]) -> bool:
    """Whether a row's cell comes again in its column, other than in a repeat of the whole row."""
    cell = row.cells[column].strip()
    again = (r for r in below if column < len(r.cells) and r.cells[column].strip() == cell)
    return bool(cell) and any(sorted(_spellings(r)) != sorted(_spellings(row)) for r in again)


def _is_unlike(first: RawRow, others: Sequence[RawRow]) -> bool | None:
    """Whether a row differs from those below it as a header does. None if nothing shows."""
    cells = first.cells
    below = [row for row in others if len(row.cells) == len(cells)]
    if not below:
        return None
    votes = set()
    stands_out = False
    for column, cell in enumerate(cells):
        values = [row.cells[column] for row in below if row.cells[column].strip()]
        if not cell.strip() or not values:
            continue
        length = statistics.median(map(len, values))
        if all(map(is_number, values)):
            votes.add(not is_number(cell))
        elif _recurs(first, column, below):
            votes.add(False)
        elif len(values) >= 6 and min(Counter(values).values()) > 1:
            stands_out = True
        elif len(cell.split()) > 3 and len(cell) > length / 3 and len(cells) == 1:
            votes.add(False)
        elif len(cells) > 1 and len(cell.split()) <= 2 and len(cell) < length / 3:
            stands_out = True
    # pandas numbers the columns that have no names.
    if [cell for cell in cells if cell] == [str(n) for n in range(first.filled)] != ["0"]:
        return True
    if len(votes) == 1:
        return votes.pop()
    is_short = all(len(cell.split()) <= 3 for cell in cells)
    return True if not votes and stands_out and is_short else None
