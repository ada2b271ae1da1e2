"""From paths, folders, globs and the names of data sets to the files of a corpus."""

import functools
import glob
import hashlib
import io
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from bertjax import files, remote
from bertjax.data import bucket_files, python_docs, store
from bertjax.data.catalogues import opening
from bertjax.data.catalogues.addresses import find_address
from bertjax.data.catalogues.listing import Shard
from bertjax.errors import UserError, some_of, suggestion

logger = logging.getLogger(__name__)

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_NOT_TEXT = {
    "a table": ".csv .tsv .xls .xlsx .ods .arrow .feather .conll .conllu .db .sqlite",
    "a formatted document": ".pdf .doc .docx .odt .rtf .epub .mobi .ppt .pptx .ipynb",
    "markup": ".html .htm .xhtml .xml .svg",
    "an archive": ".zip .tar .tgz .7z .rar",
    "a binary file": ".png .jpg .jpeg .gif .webp .mp3 .mp4 .wav .npy .npz .pkl .pt .safetensors "
    ".model .pyc .so .dll .exe .tfrecord",
}


@dataclass(frozen=True)
class Source:
    name: str
    """An absolute path, a remote file's address, or the name of a built-in corpus."""
    size: int
    """Bytes as stored."""
    shard: Shard | None = None
    """If it is a file of a TFDS or Hub data set."""

    @property
    def suffix(self) -> str:
        """The extension under any compression's, in lower case."""
        path = Path(self.name.lower())
        return Path(path.stem).suffix if path.suffix in COMPRESSED else path.suffix

    @property
    def foreign_kind(self) -> str | None:
        """What the file is, if its extension says that it is not a corpus."""
        return next((k for k, ends in _NOT_TEXT.items() if self.suffix in ends.split()), None)

    def open(self) -> BinaryIO:
        """Only now is anything downloaded."""
        if self.name == python_docs.NAME:
            return io.BytesIO(python_docs.as_jsonl())
        try:
            if self.shard:
                return opening.open_shard(self.shard)
            return bucket_files.open_file(self.name)
        except OSError as error:
            raise _unreadable(self.name, error) from None


def find_sources(patterns: Sequence[str]) -> list[Source]:
    """The files that the patterns name: each once, in the order given, and sorted within each."""
    if not patterns:
        raise UserError(f"No text was given. Give --data PATH, or --data {python_docs.NAME}.")
    found: dict[str, Source] = {}
    repeated = []
    for pattern in patterns:
        for source in _expand(str(pattern)):
            if found.setdefault(os.path.realpath(source.name), source) is not source:
                repeated.append(source)
    if repeated:
        logger.warning("Given more than once, and read once: %s.", name_some(repeated))
    return list(found.values())


def name_some(sources: Sequence[Source]) -> str:
    """The first few names, for a message."""
    return some_of([source.name for source in sources], 3)


def content_hash(source: Source) -> str:
    """The SHA-256 of the bytes as stored or, to download nothing, a hash of their record."""
    if source.name == python_docs.NAME:
        return _hash(source, ())
    try:
        if source.shard:
            return opening.shard_hash(source.shard)
        if files.is_remote(source.name):
            return files.digest(remote.stamp(files.any_path(source.name)))
    except OSError as error:
        raise _unreadable(source.name, error) from None
    status = _status(Path(source.name))
    return _hash(source, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@functools.cache
def _hash(source: Source, stamp: tuple[int, ...]) -> str:
    with source.open() as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def _expand(pattern: str) -> list[Source]:
    if pattern.startswith("builtin:"):
        if pattern != python_docs.NAME:
            raise UserError(f"There is no {pattern}. {suggestion(pattern, [python_docs.NAME])}")
        return [Source(pattern, len(python_docs.as_jsonl()))]
    if not pattern:
        raise UserError("--data was given an empty path. Give a file, a folder or a glob.")
    if address := find_address(pattern):
        return [Source(shard.name, shard.size, shard) for shard in opening.corpus_shards(address)]
    if files.is_remote(pattern):
        sources = [Source(*found) for found in bucket_files.find_objects(pattern).items()]
        return sources if sources and sources[0].name == pattern else _texts(pattern, sources)
    path = Path(os.path.abspath(files.local_path(pattern)))
    if os.path.isfile(path):
        return [_source(path)]
    if os.path.isdir(path):
        if _is_output(path):
            raise UserError(f"{pattern} was written by bertjax. Give the text files themselves.")
        paths = list(_walk(path))
    elif os.path.exists(path):
        raise UserError(f"{pattern} is a pipe or a device. Save the text to a file, and give that.")
    else:
        paths = list(_glob(os.path.expanduser(pattern)))
    return _texts(pattern, [_source(path) for path in dict.fromkeys(paths)])


def _texts(pattern: str, sources: list[Source]) -> list[Source]:
    if skipped := [source for source in sources if source.foreign_kind]:
        logger.warning("Skipped as not plain text, JSONL or Parquet: %s.", name_some(skipped))
    if len(skipped) == len(sources):
        raise UserError(f"{pattern} matches no text files. Check the path.")
    return [source for source in sources if not source.foreign_kind]


def _glob(pattern: str) -> Iterator[Path]:
    is_output = functools.cache(_is_output)
    # Only folders that a wildcard reached are checked: the others were named on purpose.
    parts = Path(pattern).parts
    # A folder that exists is meant as it is spelt, as in "Project [2026]/*.txt".
    wild = (
        i
        for i, part in enumerate(parts)
        if glob.has_magic(part) and not Path(*parts[: i + 1]).is_dir()
    )
    named = next(wild, len(parts))
    pattern = os.path.join(
        *map(glob.escape, parts[:named]), *parts[named:]
    ) + "/" * pattern.endswith("/")
    for match in sorted(map(Path, glob.glob(pattern, recursive=True))):
        if any(is_output(up) for up in (match, *match.parents) if len(up.parts) > named):
            continue
        path = Path(os.path.abspath(match))
        yield from _walk(path) if path.is_dir() else [path]


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # A link that leads back up.
        return
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise _unreadable(folder, error) from None
    for path in paths:
        if not path.is_dir():
            if path.is_file() or not path.exists():  # A broken link is reported later.
                yield path
        elif _is_output(path):
            logger.info("Skipped %s, which bertjax wrote.", path)
        elif path.name not in ("__MACOSX", "__pycache__"):
            yield from _walk(path, above | {real})


def _is_output(path: Path) -> bool:
    return path.is_dir() and (any(path.glob(".bertjax-*")) or store.is_store(path))


def _source(path: Path) -> Source:
    return Source(str(path), _status(path).st_size)


def _status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(name: str | Path, error: OSError) -> UserError:
    return UserError(f"Cannot read {name}: {files.reason(error)}.")
