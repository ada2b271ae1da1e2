"""From paths, folders, globs and the names of data sets to the files of a corpus."""

import ast
import functools
import glob
import hashlib
import io
import itertools
import json
import logging
import os
import re
import sysconfig
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from bertjax.errors import UserError, some_of, suggestion
from bertjax.io import buckets, files, tfds
from bertjax.io import hub as hub_files
from bertjax.io.catalogues import Address, Listing, Shard, choose, find_address, with_split

# MERGED: A corpus's files in a Cloud Storage bucket, listed in one go and read as streams.

logger = logging.getLogger(__name__)

BLOCK = 2**22
"""Bytes in a request. Finding a file's format costs one."""


def find_objects(pattern: str) -> dict[str, int]:
    """The addresses and sizes that a file, folder or glob names, by the rules for local ones."""
    from fsspec.utils import glob_translate

    bucket, *parts = pattern.removeprefix(buckets.SCHEME).rstrip("/").split("/")
    named = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    root, wild = "/".join([buckets.SCHEME + bucket, *named]), "/".join(parts[len(named) :])
    found = buckets.listing(files.any_path(root))
    if wild in found:
        return {f"{root}/{wild}".rstrip("/"): int(found[wild]["size"])}
    # A folder that exists is meant as it is spelt, as in "Project [2026]/*.txt".
    while wild and any(name.startswith(first := wild.partition("/")[0] + "/") for name in found):
        found = {k.removeprefix(first): x for k, x in found.items() if k.startswith(first)}
        root, wild = f"{root}/{first[:-1]}", wild[len(first) :]
    paths = sorted(map(PurePosixPath, found))
    outputs = {path.parent for path in paths if path.name.startswith(".bertjax-")}
    if not wild and PurePosixPath() in outputs:
        raise UserError(f"{pattern} was written by bertjax. Give the text files themselves.")
    outputs.discard(PurePosixPath())
    for folder in sorted(outputs):
        logger.info("Skipped %s/%s, which bertjax wrote.", root, folder)
    fits = re.compile(glob_translate(wild or "**")).match
    return {
        f"{root}/{path}": int(found[str(path)]["size"])
        for path in paths
        if any(fits(str(up)) for up in (path, *path.parents[:-1]))
        and outputs.isdisjoint(path.parents)
        and not any(part.startswith((".", "__MACOSX", "__pycache__")) for part in path.parts)
    }


def open_file(name: str) -> BinaryIO:
    """A local file or an object, which is fetched as it is read."""
    if not files.is_remote(name):
        return open(name, "rb")
    address = str(files.any_path(name))
    import fsspec

    return fsspec.filesystem("gcs").open(address, "rb", block_size=BLOCK, cache_type="readahead")


# MERGED: The English prose that ships with Python: a corpus that needs no download.

NAME = "builtin:python-docs"

# Tests, installed packages, generated tables, and parts that distributions often leave out.
_LEFT_OUT = re.compile(
    r"tests?|.*-packages|config-.*|__\w+__|encodings|ensurepip|idlelib|lib2to3|distutils"
    r"|pydoc_data|tkinter|turtle.*|_sysconfigdata.*|sitecustomize\.py"
)
_CODE = re.compile(r">>>|^\s*(?:\.\.\.|\$ |[|+#])|::=|->|[-=*~]{4}|\S {4,}\S", re.MULTILINE)
_PLAIN_WORD = re.compile(r"""[("']?[A-Za-z][a-z'’-]*[)"']?[.,;:?!]*""")


@functools.cache
def as_jsonl() -> bytes:
    """A record for each pydoc topic, and for each standard-library module's docstrings."""
    library = Path(sysconfig.get_path("stdlib"))
    seen: set[str] = set()
    records = []
    for texts in (*_topics(library), *map(_docstrings, _modules(library))):
        paragraphs = dict.fromkeys(p for text in texts for p in _prose(text) if p not in seen)
        seen.update(paragraphs)
        if paragraphs:
            records.append(json.dumps({"text": "\n\n".join(paragraphs)}) + "\n")
    return "".join(records).encode()


def _topics(library: Path) -> Iterator[list[str]]:
    for node in _parse(library / "pydoc_data" / "topics.py"):
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict):
            yield from ([text] for _, text in sorted(ast.literal_eval(node.value).items()))


def _modules(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if _LEFT_OUT.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from _modules(path)
        elif path.suffix == ".py":
            yield path


def _parse(path: Path) -> list[ast.stmt]:
    """Parsed, not imported: importing some modules opens a window or a browser."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(path.read_bytes()).body if path.exists() else []


def _docstrings(path: Path) -> Iterator[str]:
    pending = _parse(path)[::-1]
    while pending:
        match pending.pop():
            case ast.Expr(ast.Constant(str(text))):
                first, _, rest = text.partition("\n")
                yield f"{first.strip()}\n{textwrap.dedent(rest)}"
            case ast.ClassDef(body=body):
                pending.extend(body[::-1])
            case ast.FunctionDef(body=body) | ast.AsyncFunctionDef(body=body):
                pending.append(body[0])


def _prose(text: str) -> Iterator[str]:
    """The paragraphs that read as sentences, unwrapped."""
    for paragraph in re.split(r"\n\s*\n", text):
        words = paragraph.split()
        if len(words) < 4 or words[-1][-1] not in ".:?!" or _CODE.search(paragraph):
            continue
        if sum(_PLAIN_WORD.fullmatch(word) is not None for word in words) >= 0.7 * len(words):
            yield " ".join(words)


# MERGED: What is done alike with the data sets of either catalogue.

_SAMPLE_BYTES = 2**17


def list_splits(address: Address) -> Listing:
    return (hub_files if address.catalogue == "hf" else tfds).list_splits(address)


def corpus_shards(address: Address) -> list[Shard]:
    """Nothing is downloaded, so that each of many machines fetches only its share."""

    def count(shard: Shard) -> int:
        raise UserError(
            f"The Hub does not list a file's rows, so {address} cannot be cut without fetching it "
            "all. Slice a corpus by its files, as in train[:8shard]."
        )

    listing = list_splits(address)
    address = with_split(address, listing, "train")
    shards = choose(address, listing, count)
    size = sum(shard.size for shard in shards) / 1e6
    logger.info(f"{address}: {size:,.1f} MB, in {len(shards):,} of the files of {shards[0].home}.")
    return shards


def open_shard(shard: Shard) -> BinaryIO:
    hub = shard.catalogue == "hf"
    return open_file(str(hub_files.fetch(shard)) if hub else shard.path)


def shard_hash(shard: Shard) -> str:
    if shard.catalogue == "hf":
        return shard.stamp
    # TFDS records no hash, and a data set that is built again may keep every count.
    if files.is_remote(shard.home):
        content = buckets.stamp(files.any_path(shard.path))
    else:
        with open_shard(shard) as file:
            content = hashlib.sha256(file.read(_SAMPLE_BYTES)).hexdigest()
    return files.digest([shard.stamp, shard.file, shard.part, content])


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
        if self.name == NAME:
            return io.BytesIO(as_jsonl())
        try:
            if self.shard:
                return open_shard(self.shard)
            return open_file(self.name)
        except OSError as error:
            raise _unreadable(self.name, error) from None


def find_sources(patterns: Sequence[str]) -> list[Source]:
    """The files that the patterns name: each once, in the order given, and sorted within each."""
    if not patterns:
        raise UserError(f"No text was given. Give --data PATH, or --data {NAME}.")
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
    if source.name == NAME:
        return _hash(source, ())
    try:
        if source.shard:
            return shard_hash(source.shard)
        if files.is_remote(source.name):
            return files.digest(buckets.stamp(files.any_path(source.name)))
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
        if pattern != NAME:
            raise UserError(f"There is no {pattern}. {suggestion(pattern, [NAME])}")
        return [Source(pattern, len(as_jsonl()))]
    if not pattern:
        raise UserError("--data was given an empty path. Give a file, a folder or a glob.")
    if address := find_address(pattern):
        return [Source(shard.name, shard.size, shard) for shard in corpus_shards(address)]
    if files.is_remote(pattern):
        sources = [Source(*found) for found in find_objects(pattern).items()]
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
    if not path.is_dir():
        return False
    return any(path.glob(".bertjax-*")) or files.is_record(path / "manifest.json", "token-store")


def _source(path: Path) -> Source:
    return Source(str(path), _status(path).st_size)


def _status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(name: str | Path, error: OSError) -> UserError:
    return UserError(f"Cannot read {name}: {files.reason(error)}.")
