"""Reads a Parquet file a batch of rows at a time."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from bertjax.io import limits, text
from bertjax.io.sources import Source
from bertjax.io.text import source_of


class ParquetFile:
    """An open Parquet file, perhaps inside gzip or the like. Damage raises PyArrow's own errors."""

    def __init__(self, stored: BinaryIO, name: str) -> None:
        import pyarrow.parquet

        self._size = stored.seek(0, os.SEEK_END)
        stored.seek(0)
        content = stored
        if (stream := text.decompress(stored)) is not stored:
            # Parquet is read from its end, which a compressed stream cannot seek to.
            with contextlib.closing(stream):
                content = pyarrow.BufferReader(text.read_whole(stream, stored, name))
        # Buffered reading keeps a large row group from being loaded whole.
        self._file = pyarrow.parquet.ParquetFile(content, buffer_size=2**20, pre_buffer=False)
        metadata = self._file.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        limits.check_expansion(sum(group.total_byte_size for group in groups), self._size, name)
        self.schema = self._file.schema_arrow
        self.rows: int = metadata.num_rows

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[Any]:
        # About 1 MB of the file at a time, since a row may be a whole book.
        rows = min(256, 1 + 2**20 * self.rows // self._size)
        return self._file.iter_batches(rows, columns=columns, use_threads=False)

    def values(self) -> Iterator[tuple[Any, ...]]:
        """Yields each row's cells. Times in nanoseconds stay Arrow's, since Python has none."""
        for batch in self.batches():
            columns = (list(c) if "[ns" in str(c.type) else c.to_pylist() for c in batch.columns)
            yield from zip(*columns, strict=True)


@contextlib.contextmanager
def opened(source: Source) -> Iterator[ParquetFile]:
    """Opens a source as Parquet, and turns any damage met while reading into a UserError."""
    import pyarrow

    try:
        with source.open() as stored:
            yield ParquetFile(stored, source.name)
    except (pyarrow.ArrowException, UnicodeDecodeError, *text.DAMAGE) as error:
        raise text.damaged(source, error) from None


def count_rows(path: str) -> int:
    with opened(source_of(path)) as file:
        return file.rows


def class_names(schema: Any) -> dict[str, list[str]]:
    """The names of each column's class numbers, which Hugging Face's datasets keeps as metadata."""
    try:
        features = limits.parse_json(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {
            name: feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            for name, feature in features.items()
        }
        return {name: f["names"] for name, f in inner.items() if isinstance(f.get("names"), list)}
    except (TypeError, LookupError, ValueError, AttributeError):
        return {}
