"""Reads the lines of metrics.jsonl, and the tokens and time that they add up to. Needs no JAX."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bertjax.errors import DamagedError

Entry = dict[str, Any]
"""One line of metrics.jsonl."""

_OF_PART = re.compile(r"(eval_\w*loss|epochs|held_out_examples)/(.+)")


def split_name(name: str) -> tuple[str, str | None]:
    """Returns a logged name's figure, and any source or entry of --eval-data that it is of:
    eval_loss/books gives eval_loss and books."""
    found = _OF_PART.fullmatch(name)
    return (found[1], found[2]) if found else (name, None)


def by_part(entry: Entry) -> dict[str, Entry]:
    """Returns the figures of each source and each entry of --eval-data, under its name."""
    parts: dict[str, Entry] = {}
    for name, value in entry.items():
        figure, part = split_name(name)
        if part is not None:
            parts.setdefault(part, {})[figure] = value
    return parts


def parse_lines(lines: Iterable[bytes], path: Path) -> Iterator[tuple[Entry, bytes]]:
    """Yields each entry with its line, and passes over any line that is not JSON."""
    for line in lines:
        try:
            entry = json.loads(line)
        except ValueError:
            continue
        if not isinstance(entry, dict) or not isinstance(entry.get("step"), int):
            raise DamagedError(f"{path} is not a run's log. Restore it, or move it away.")
        if b"null" in line:
            entry = {key: math.nan if value is None else value for key, value in entry.items()}
        yield entry, line


def totals(entries: Iterable[Entry], skipped: Sequence[range]) -> Iterator[tuple[int, float]]:
    """Yields the tokens and the seconds of training up to each entry.

    The first release logged no totals. Each of its entries then stands for all the steps since the
    one before, less the `skipped` ones.
    """
    step, tokens, seconds = 0, 0, 0.0
    left_out = {number for numbers in skipped for number in numbers}
    for entry in entries:
        if "total_tokens" in entry:
            tokens, seconds = entry["total_tokens"], entry["total_seconds"]
        else:
            between = range(step + 1, entry["step"] + 1)
            steps = sum(x not in left_out for x in between) if left_out else len(between)
            added = steps * entry.get("tokens", 0)
            tokens += added
            seconds += added / (entry.get("tokens_per_second") or math.inf)
        step = entry["step"]
        yield tokens, seconds
