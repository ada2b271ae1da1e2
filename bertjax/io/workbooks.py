"""Reads one sheet of an Excel workbook into rows of cells."""

import datetime
import itertools
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertjax.errors import UserError, first_line, some_of
from bertjax.io import archives
from bertjax.io.column_names import is_known
from bertjax.io.delimited import RawRow

log = logging.getLogger(__name__)

_HEADER_ROWS = 20


class Number(str):
    """The text of a cell that holds a number, as opposed to digits that were typed as text."""


def read_sheet(path: Path, wanted: str | None) -> tuple[str, list[RawRow]]:
    """Returns a sheet's name and its rows, without its empty columns.

    `wanted` is a name or a number from 1. It is needed if several visible sheets hold a table.
    """
    import openpyxl  # Unlike calamine, it tells an error such as #N/A from an empty cell.

    archives.check_size(path)
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            name = _named(path, book.sheetnames, wanted) if wanted else _table_sheet(path, book)
            rows = dict(_filled_rows(book[name]))
    except UserError:
        raise
    except Exception as error:  # It passes on whatever zipfile and the XML parser raise.
        raise UserError(
            f"Cannot read the workbook {path}: {first_line(error)}. Save it as .xlsx with no "
            "password, or as CSV."
        ) from None
    columns = sorted({at for row in rows.values() for at in row})
    numbers = range(min(rows, default=1), max(rows, default=0) + 1)
    cells = ([rows.get(number, {}).get(at, "") for at in columns] for number in numbers)
    return name, [RawRow(n, row, [", ".join(row)]) for n, row in zip(numbers, cells, strict=True)]


def _filled_rows(sheet: Any) -> Iterator[tuple[int, dict[int, str]]]:
    """Yields the number of each row that has content, with its cells by column."""
    sheet.reset_dimensions()  # Some programs state a wrong size.
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        shown = ((at, _as_shown(value)) for at, value in enumerate(row) if value is not None)
        if cells := {at: cell for at, cell in shown if cell.strip()}:
            yield number, cells


def _named(path: Path, names: list[str], wanted: str) -> str:
    numbered = {str(number): name for number, name in enumerate(names, 1)}
    if name := (numbered | {name.casefold(): name for name in names}).get(wanted.casefold()):
        return name
    raise UserError(f"{path} has no sheet {wanted}. Give --sheet with one of: {some_of(names)}.")


def _table_sheet(path: Path, book: Any) -> str:
    """The only visible sheet with content, or the longest if no other has a usual column name."""
    visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    sheets = {sheet.title: sheet for sheet in visible if any(_filled_rows(sheet))}
    if len(sheets) == 1:
        return next(iter(sheets))
    if not sheets:
        raise UserError(f"{path} has no rows on any visible sheet. Check that it was saved whole.")
    longest = max(sheets, key=lambda name: sum(1 for _ in _filled_rows(sheets[name])))
    tops = {name: itertools.islice(_filled_rows(sheets[name]), _HEADER_ROWS) for name in sheets}
    named = [n for n in sheets if any(is_known(c) for _, row in tops[n] for c in row.values())]
    if named != [longest]:
        raise UserError(
            f"{path} has several sheets: {some_of(list(sheets))}. Give the one to read with "
            "--sheet."
        )
    others = some_of([name for name in sheets if name != longest])
    log.warning("%s: the sheet %r is read, and not %s (see --sheet).", path, longest, others)
    return longest


def _as_shown(value: Any) -> str:
    """A cell's text in a spreadsheet's General format, with dates and times as in ISO 8601."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return Number(f"{value:.15g}")  # Spreadsheets keep 15 digits: 0.1 + 0.2 shows as 0.3.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
