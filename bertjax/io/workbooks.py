"""Reads one sheet of an Excel or OpenDocument workbook into rows of cells."""

import datetime
import itertools
import logging
from pathlib import Path
from typing import Any

from bertjax.errors import UserError, first_line, some_of
from bertjax.io import archives
from bertjax.io.column_names import is_known
from bertjax.io.delimited import RawRow

logger = logging.getLogger(__name__)

_HEADER_ROWS = 20


class Number(str):
    """The text of a cell that holds a number, as opposed to digits that were typed as text."""


def read_sheet(path: Path, wanted: str | None) -> tuple[str, list[RawRow]]:
    """Returns a sheet's name and its rows, without its empty columns.

    `wanted` is a name or a number from 1. It is needed if several visible sheets hold a table.
    """
    from python_calamine import CalamineError, CalamineWorkbook

    archives.check_size(path)
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            name = _named(path, book.sheet_names, wanted) if wanted else _table_sheet(path, book)
            sheet = book.get_sheet_by_name(name)
            cells = [list(map(_as_shown, row)) for row in sheet.to_python()]
    except (CalamineError, OSError, OverflowError, ValueError) as error:
        raise UserError(
            f"Cannot read the workbook {path}: {first_line(error)}. Save it again without a "
            "password, or as CSV."
        ) from None
    columns = [column for column in zip(*cells, strict=True) if any(map(str.strip, column))]
    rows = enumerate(zip(*columns, strict=True), 1 + (sheet.start or (0, 0))[0])
    return name, [RawRow(number, list(row), [", ".join(row)]) for number, row in rows]


def _named(path: Path, names: list[str], wanted: str) -> str:
    numbered = {str(number): name for number, name in enumerate(names, 1)}
    if name := (numbered | {name.casefold(): name for name in names}).get(wanted.casefold()):
        return name
    raise UserError(f"{path} has no sheet {wanted}. Give --sheet with one of: {some_of(names)}.")


def _table_sheet(path: Path, book: Any) -> str:
    """The only visible sheet with content, or the longest if no other has a usual column name."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    visible = (
        book.get_sheet_by_name(sheet.name)
        for sheet in book.sheets_metadata
        if (sheet.typ, sheet.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    )
    sheets = {sheet.name: sheet for sheet in visible if sheet.height}
    if not sheets:
        raise UserError(f"{path} has no rows on any visible sheet. Check that it was saved whole.")
    longest = max(sheets, key=lambda name: sheets[name].height)
    if others := [name for name in sheets if name != longest]:
        tops = {name: sheet.to_python(nrows=_HEADER_ROWS) for name, sheet in sheets.items()}
        named = [n for n in sheets if any(is_known(str(c)) for c in itertools.chain(*tops[n]))]
        if named != [longest]:
            raise UserError(
                f"{path} has several sheets: {some_of(list(sheets))}. Give the one to read with "
                "--sheet."
            )
        logger.warning(
            "%s: the sheet %r is read, and not %s (see --sheet).", path, longest, some_of(others)
        )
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
