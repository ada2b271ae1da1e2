"""The values in a file with JSON on each line."""

from collections.abc import Iterable, Iterator
from typing import Any

from bertjax import limits
from bertjax.errors import UserError


def json_lines(lines: Iterable[tuple[int, str]], name: str) -> Iterator[tuple[int, Any]]:
    """Each with its line's number. Blank lines are skipped, and a broken one is an error."""
    for number, line in lines:
        if not line.strip():
            continue
        try:
            value = limits.parse_json(line)
        except ValueError as error:
            cause = "it opens an array" if line.strip() == "[" else getattr(error, "msg", error)
            raise UserError(
                f"{name}, line {number:,}, is not JSON ({cause}). JSONL has one whole object on "
                "each line: repair the line, or convert the file."
            ) from None
        yield number, value
