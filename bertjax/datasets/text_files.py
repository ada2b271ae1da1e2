"""A user's text file as numbered lines, however it is compressed or encoded."""

import logging
from collections.abc import Iterator

from bertjax import files
from bertjax.data import decoding
from bertjax.data.sources import Source
from bertjax.errors import UserError

logger = logging.getLogger(__name__)


def source_of(path: str) -> Source:
    local = files.local_path(path)
    if not local.exists():
        raise UserError(f"There is no file {path}. Check the path.")
    if not local.is_file():
        raise UserError(f"{path} is a folder, a pipe or a device. Give one file.")
    return Source(str(local), local.stat().st_size)


def numbered_lines(path: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Without line ends or a byte-order mark, and numbered from 1."""
    source = source_of(path)
    if not (head := decoding.read_head(source, decoding.BLOCK)):
        raise UserError(f"{path} is empty.")
    from bertjax.data import lines

    return enumerate(lines._lines(source, head, encoding), 1)


def read_text(path: str, encoding: str | None = None) -> str:
    return "\n".join(line for _, line in numbered_lines(path, encoding))
