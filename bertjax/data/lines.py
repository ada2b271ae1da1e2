"""A file as a stream of inputs, one for each line."""

import json
from collections.abc import Iterator

from bertjax import files
from bertjax.data import decoding
from bertjax.data.sources import Source
from bertjax.errors import UserError

FIELDS = ("text", "prompt")


def read_inputs(path: str, encoding: str | None = None) -> Iterator[str]:
    """Plain text or JSONL. A blank line of text counts, so that result N belongs to line N."""
    source = Source(str(files.local_path(path)), 0)
    if kind := source.foreign_kind or {".parquet": "a table"}.get(source.suffix):
        raise UserError(f"{path} is {kind}. Give plain text with one input a line, or JSONL.")
    if not files.local_path(path).is_file():
        raise UserError(f"{path} is not a file. Give one file, with one input a line.")
    if not (head := decoding.read_head(source, decoding.BLOCK)):
        raise UserError(f"{path} is empty. Give a file with one input a line.")
    lines = _lines(source, head, encoding)
    if source.suffix not in (".jsonl", ".ndjson", ".json"):
        return lines
    return (
        _text_of(line, f"{path}, line {n:,},") for n, line in enumerate(lines, 1) if line.strip()
    )


def _lines(source: Source, head: bytes, encoding: str | None) -> Iterator[str]:
    parts: list[str] = []
    try:
        chosen = decoding.choose_encoding(head, encoding)
        for block in decoding.text_blocks(source, chosen, lambda done: None):
            if "\0" in block:
                raise UserError(
                    f"{source.name} holds NUL characters. Remove them or, if it is UTF-16, give "
                    "--encoding utf-16-le."
                )
            *ended, rest = block.split("\n")
            for end in ended:
                yield "".join([*parts, end])
                parts.clear()
            parts.append(rest)
    except UserError as error:
        raise UserError(str(error).replace("--corpus.encoding", "--encoding")) from None
    if any(parts):
        yield "".join(parts)


def _text_of(line: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place} is not JSON ({error}). Give one object a line.") from None
    if isinstance(record, dict):
        record = next((record[name] for name in FIELDS if name in record), None)
    if not isinstance(record, str):
        raise UserError(f'{place} has no text. Give one object a line, with "text" or "prompt".')
    return record
