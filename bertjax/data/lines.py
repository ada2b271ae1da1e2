"""A text file as a stream of inputs, one for each line."""

from collections.abc import Iterator

from bertjax import files
from bertjax.data import decoding
from bertjax.data.sources import Source
from bertjax.errors import UserError


def read_lines(path: str, encoding: str | None = None) -> Iterator[str]:
    """Blank lines count too, so that result N belongs to line N."""
    source = Source(str(files.local_path(path)), 0)
    head = decoding.read_head(source, decoding.BLOCK)
    parts: list[str] = []
    try:
        chosen = decoding.choose_encoding(head, encoding)
        for block in decoding.text_blocks(source, chosen, lambda done: None):
            *ended, rest = block.split("\n")
            for end in ended:
                yield "".join([*parts, end])
                parts.clear()
            parts.append(rest)
    except UserError as error:
        raise UserError(str(error).replace("--corpus.encoding", "--encoding")) from None
    if any(parts):
        yield "".join(parts)
