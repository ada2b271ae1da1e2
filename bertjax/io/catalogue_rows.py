"""Reads a split of a TFDS or Hugging Face Hub data set as a table."""

import contextlib
import itertools
import logging
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bertjax.errors import UserError, first_line
from bertjax.io import buckets, files, hub, parquet, sources, tfds
from bertjax.io.catalogues import Address, DataFile, Listing, choose
from bertjax.io.tables import Table, TableRow, open_parquet

log = logging.getLogger(__name__)

_BATCH = 64


def open_catalogued(address: Address, listing: Listing) -> Table:
    """The rows of the split or slice that `address` names, across all its files."""
    data_files = choose(address, listing, lambda s: parquet.count_rows(str(hub.fetch(s))))
    if address.catalogue == "hf":
        tables = [open_parquet(str(hub.fetch(data_file))) for data_file in data_files]
        _check_alike(data_files, tables)
        columns, types, names = tables[0].columns, tables[0].types, tables[0].class_names
    else:
        columns, types, names = tuple(columns_of(data_files[0])), {}, {}

    def values(index: int) -> Iterator[dict[str, Any]]:
        if address.catalogue == "tfds":
            return read_rows(data_files[index], columns)
        rows = (row.values for row in tables[index].rows())
        return itertools.islice(rows, *data_files[index].part or (0, None))

    def rows() -> Iterator[TableRow]:
        chained = itertools.chain.from_iterable(map(values, range(len(data_files))))
        return itertools.starmap(TableRow, enumerate(chained, 1))

    names = {**listing.class_names, **names}
    return Table(str(address), columns, rows, "row", types=types, class_names=names)


def labelled_rows(table: Table, column: str) -> Table | None:
    """The table without the rows whose label is -1 (no label), or None if no row is left.

    Among plain numbers -1 may be a class or a score, so there it counts only if every row has it.
    """
    unlabelled = [row.values.get(column) == -1 for row in table.rows()]
    if all(unlabelled):
        return None
    if not any(unlabelled) or column not in table.class_names:
        return table
    log.warning(
        "Left out %d rows of %s whose label is -1, which means no label.",
        sum(unlabelled),
        table.path,
    )
    return replace(table, rows=lambda: (r for r in table.rows() if not unlabelled[r.number - 1]))


def columns_of(data_file: DataFile) -> dict[str, bool]:
    """Each readable column of a TFDS file, and whether its cells are single strings."""
    kinds = tfds.import_tfds().features
    info = tfds.read_info(data_file.home, data_file.stamp)
    return {
        name: isinstance(feature, kinds.Tensor)
        and feature.shape == ()
        and np.dtype(feature.np_dtype).kind in "OSU"
        for name, feature in tfds.features_of(info).items()
    }


def read_rows(data_file: DataFile, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields a TFDS file's examples as Python values. Bytes that are UTF-8 become text."""
    import pyarrow
    from google.protobuf.message import DecodeError

    info = tfds.read_info(data_file.home, data_file.stamp)
    kinds, known = tfds.import_tfds().features, tfds.features_of(info)
    features = kinds.FeaturesDict({name: known[name] for name in columns})
    readers = {"array_record": _array_records, "parquet": _parquet_records, "tfrecord": _tfrecords}
    start, stop = data_file.span
    path, done = data_file.path, start
    try:
        for record in readers[tfds.file_format(info)](path, start, stop):
            yield _plain(features.deserialize_example_np(record))
            done += 1
        if done < stop:
            raise EOFError(f"it should have {data_file.rows:,} rows")
    except ImportError as error:
        raise UserError(f"Reading {path} needs {error.name}. {tfds.INSTALL}") from None
    except (
        *(OSError, EOFError, RuntimeError, LookupError, ValueError),
        *(struct.error, DecodeError, pyarrow.ArrowException),
    ) as error:
        raise UserError(
            f"{path}, after row {done:,}, is missing, damaged or cut short ({first_line(error)}). "
            "Copy or build the data set again."
        ) from None


def _array_records(path: str, start: int, stop: int) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    # ArrayRecordReader takes only the name of a local file.
    local = str(buckets.local_copy(files.any_path(path)))
    with contextlib.closing(ArrayRecordReader(local, "max_parallelism:0")) as reader:
        for first in range(start, stop, _BATCH):
            yield from reader.read(first, min(stop, first + _BATCH))


def _parquet_records(path: str, start: int, stop: int) -> Iterator[bytes]:
    """TFDS keeps whole serialized examples in one column."""
    with sources.open_file(path) as stored:
        batches = parquet.ParquetFile(stored, path).batches()
        records = (record for batch in batches for record in batch.column(0).to_pylist())
        yield from itertools.islice(records, start, stop)


def _tfrecords(path: str, start: int, stop: int) -> Iterator[bytes]:
    """A TFRecord is its length and then its bytes, each followed by a checksum."""
    import google_crc32c

    def read_checked(size: int) -> bytes:
        content, (stored,) = file.read(size), struct.unpack("<I", file.read(4))
        crc = google_crc32c.value(content)
        if ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 != stored:
            raise ValueError("a checksum is wrong")
        return content

    with sources.open_file(path) as file:
        for index in range(stop):
            record = read_checked(int.from_bytes(read_checked(8), "little"))
            if index >= start:
                yield record


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(inner) for inner in value]
    if isinstance(value, float):  # Stored in 32 bits: this gives back 3.8, not 3.799999952.
        return float(str(np.float32(value)))
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    return value


def _check_alike(data_files: Sequence[DataFile], tables: Sequence[Table]) -> None:
    for data_file, table in zip(data_files, tables, strict=True):
        if (set(table.columns), table.class_names) != (
            set(tables[0].columns),
            tables[0].class_names,
        ):
            raise UserError(
                f"{data_file.name} has other columns or classes than {data_files[0].name}. Give "
                "one split, or a slice of its files such as train[:1shard]."
            )
