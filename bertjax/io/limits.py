"""Bounds on what is read, so that a strange file is refused before it fills the memory.

docs/limits.md states them.
"""

import json
from pathlib import Path
from typing import Any

from bertjax.errors import UserError

LONGEST_LINE = 2**28
"""The most characters in a line or an article that must be held whole."""
LARGEST_SETTINGS = 2**28
"""The most bytes in a config, a vocabulary or a tokenizer."""
DEEPEST = 100
"""The most levels of nesting in JSON or TOML."""
MOST_EXPANSION = 200
"""The largest ratio of unpacked to stored bytes. Prose compresses three- to fivefold."""
FREE_EXPANSION = 2**26
"""The bytes that any file may unpack to, whatever the ratio."""


def check_length(characters: int, place: str) -> None:
    if characters > LONGEST_LINE:
        raise UserError(
            f"{place} is longer than the limit of {LONGEST_LINE:,} characters. Check the file's "
            "format and line ends, or divide it into shorter records, one on each line."
        )


def check_expansion(unpacked: int, stored: int, name: object) -> None:
    if unpacked > max(FREE_EXPANSION, MOST_EXPANSION * stored):
        raise UserError(
            f"{name} unpacks to over {MOST_EXPANSION} times its size, which is the limit. If you "
            "trust it, give it uncompressed."
        )


def check_settings_file(path: Path) -> None:
    """Raises for a file over the limit, or for a device or pipe, which might never end."""
    if path.stat().st_size > LARGEST_SETTINGS or path.is_char_device() or path.is_fifo():
        raise UserError(
            f"{path} is not a plain file within the limit of {LARGEST_SETTINGS:,} bytes for a "
            "config or a vocabulary. Check that it is the right one."
        )


def parse_json(text: str | bytes) -> Any:
    """Parses JSON, or raises ValueError. Raw tabs in strings pass, as hand-made files have them."""
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise too_deep() from None
    if isinstance(text, bytes) or text.count("[") + text.count("{") > DEEPEST:
        check_depth(value)
    return value


def check_depth(value: Any) -> None:
    level: list[Any] = [[value]]
    for _ in range(DEEPEST + 1):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for group in groups for v in group if isinstance(v, dict | list)]):
            return
    raise too_deep()


def too_deep() -> ValueError:
    return ValueError(f"it is nested deeper than the limit of {DEEPEST} levels")
