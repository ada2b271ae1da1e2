"""Makes a prompt from a row's cells, by a template such as "{instruction}\\n{input}\\n"."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bertjax.errors import UserError
from bertjax.io import cells

NO_TEMPLATE = "none"
"""The value of --template that sets a model's own aside."""

_MARKS = re.compile(r"(\{\{|\}\}|\\[nt\\]|\{[^{}]+\}|[{}])")
# A shell passes on a backslash and an n, where the user means a newline.
_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t", "\\\\": "\\"}


@dataclass(frozen=True)
class Template:
    """Fixed texts, with a column's name between each two. A name is never code, as in a format
    string, and a cell is never parsed."""

    given: str
    """The template as the user wrote it."""
    texts: tuple[str, ...]
    places: tuple[str, ...]

    def __str__(self) -> str:
        """The template on one line, as the flag takes it."""
        return '"{}"'.format(self.given.replace("\n", r"\n"))

    @property
    def names(self) -> tuple[str, ...]:
        """The distinct columns, in order."""
        return tuple(dict.fromkeys(self.places))

    def fill(self, values: Sequence[str]) -> str:
        """The prompt with a value for each of `names`. Any further names are left empty."""
        named = dict(zip(self.names, values, strict=False))
        parts = (named.get(name, "") for name in self.places)
        return self.texts[0] + "".join(map("".join, zip(parts, self.texts[1:], strict=True)))


def parse_template(given: str | None) -> Template | None:
    if given is None or given == NO_TEMPLATE:
        return None
    texts, places = [""], []
    for at, part in enumerate(_MARKS.split(given)):
        if at % 2 == 0 or part in _ESCAPES:
            texts[-1] += _ESCAPES.get(part, part)
        elif len(part) == 1:
            raise UserError(
                f"--template has a {part} that encloses no column's name. For the brace itself, "
                f"write {part * 2}."
            )
        else:
            places.append(part[1:-1])
            texts.append("")
    if not places:
        raise UserError(
            "--template names no column, so every prompt would be the same. Put a column's name "
            "in braces, as in 'Q: {question}\\nA:'."
        )
    return Template(given, tuple(texts), tuple(places))


def prompt_of(row: Mapping[str, Any], columns: Sequence[str], template: Template | None) -> str:
    """A row's prompt: its cells in the template, or else joined by newlines. Some may be empty."""
    values = [_spelled(row.get(name), name) for name in columns]
    if not (filled := [value for value in values if not cells.is_empty(value)]):
        names = " or ".join(map(repr, columns))
        raise cells.BadCell(f"has no text in {names}. Fill it in, or remove the row.")
    return template.fill(values) if template else "\n".join(filled)


def completion_of(row: Mapping[str, Any], column: str) -> str:
    return cells.as_text(_spelled(row.get(column), column), column)


def _spelled(value: Any, column: str) -> str:
    """A cell as a CSV file would have it, since JSON and workbooks give 1984 as a number."""
    if cells.is_empty(value):
        return value if isinstance(value, str) else ""
    return cells.as_text(value if isinstance(value, list | dict | bytes) else str(value), column)
