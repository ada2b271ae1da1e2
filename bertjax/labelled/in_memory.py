"""A DataFrame, an Arrow table or a list of dicts as a Table, without importing their libraries."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from bertjax.errors import UserError
from bertjax.io.tables import Table, TableRow


class HasColumns(Protocol):
    """A pandas or Polars DataFrame, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


class HasColumnNames(Protocol):
    """A Hugging Face Dataset, or an Arrow record batch."""

    @property
    def column_names(self) -> Any: ...


Rows = HasColumns | HasColumnNames | Sequence[Mapping[str, Any]]

# The method that gives a list of dicts in Arrow, Polars and Hugging Face's datasets.
_TO_DICTS = {"to_pylist": "column_names", "to_dicts": "columns", "to_list": "column_names"}


def is_table(given: Any) -> bool:
    """Whether `given` is a DataFrame, an Arrow table, a Dataset or a list of one or more dicts."""
    if isinstance(given, list):
        return bool(given) and all(isinstance(row, Mapping) for row in given)
    return hasattr(type(given), "columns") or hasattr(type(given), "column_names")


def as_table(given: Rows, name: str) -> Table:
    """The rows in order, numbered from 1. Messages call the table `name`."""
    dicts = _as_dicts(given, name)
    columns = tuple(dict.fromkeys(str(column) for row in dicts for column in row))

    def rows() -> Iterator[TableRow]:
        for number, row in enumerate(dicts, 1):
            yield TableRow(number, {str(column): _plain(cell) for column, cell in row.items()})

    # A Dataset stores class numbers, and their names in its features.
    features = given.features if isinstance(getattr(given, "features", None), dict) else {}  # type: ignore[union-attr]
    inner = {column: getattr(feature, "feature", feature) for column, feature in features.items()}
    names = {column: each.names for column, each in inner.items() if hasattr(each, "names")}
    return Table(name, columns, rows, "row", class_names=names)


def _as_dicts(given: Any, name: str) -> Sequence[Mapping[Any, Any]]:
    if isinstance(given, list) and all(isinstance(row, Mapping) for row in given):
        return given
    if is_table(given):
        for method, listing in {**_TO_DICTS, "iloc": "columns"}.items():
            if not hasattr(type(given), method):
                continue
            columns = list(map(str, getattr(given, listing)))
            if len(set(columns)) < len(columns):
                raise UserError(f"Two columns of {name} have one name. Rename one of them.")
            if method != "iloc":
                return getattr(given, method)()
            # pandas has several missing values (NaN, NA, NaT), which all become None.
            return given.astype(object).where(given.notna(), None).to_dict("records")
    raise UserError(
        f"Cannot read {name}, which is a {type(given).__name__}. Give a DataFrame, an Arrow table "
        "or a list of dicts. The path of a file goes in the config."
    )


def _plain(cell: Any) -> Any:
    """The cell in the types that JSON would give: arrays, tensors, tuples and sets become lists."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, list | tuple | set | frozenset):
        return [_plain(part) for part in cell]
    return {key: _plain(part) for key, part in cell.items()} if isinstance(cell, dict) else cell
