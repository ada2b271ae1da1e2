"""Builds HTML and SVG so that any text is escaped, unless it was built here."""

import html
from collections.abc import Iterable
from typing import Any

from bertjax.terminal import printable


class Markup(str):
    """Finished HTML, which is not escaped again."""


def tag(name: str, *children: Any, **attributes: Any) -> Markup:
    """Returns an element. A child may be a list of children. In an attribute's name, a final
    underscore is dropped and any other is a hyphen."""
    given = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{given}>{_joined(children)}</{name}>")


def _joined(children: Iterable[Any]) -> str:
    return "".join(
        x if isinstance(x, Markup) else _joined(x) if isinstance(x, list) else _escaped(x)
        for x in children
    )


def _escaped(value: Any) -> str:
    return html.escape(printable(f"{value:.5g}" if isinstance(value, float) else str(value)))
