"""Writing that survives a kill, versioned JSON records, and ownership of output folders."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from bertjax.errors import UserError


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in str(path):
        raise UserError(f"{path} is a remote address. Copy or mount it, and give the local path.")
    return Path(path).expanduser()


def output_path(out: str) -> Path:
    if not out:
        raise UserError("There is nowhere to write. Give --out FOLDER.")
    return local_path(out)


def digest(value: Any) -> str:
    """A content hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a draft that takes the place of `path` only once it is whole."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


@contextlib.contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields a draft that takes the place of `folder` only once it is whole."""
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    yield draft
    for path in draft.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    remove_folder(folder)
    draft.rename(folder)


def remove_folder(folder: Path) -> None:
    """Renames before deleting, so a kill never leaves half a folder under its own name."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        folder.rename(doomed)
        shutil.rmtree(doomed)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value


def write_record(path: Path, kind: str, version: int, body: dict[str, Any]) -> None:
    record = {"format": f"bertjax-{kind}", "version": version, **body}
    write_atomically(path, (json.dumps(record, indent=2) + "\n").encode())


def read_record(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Reads what `write_record` wrote, in `version` or an earlier one."""
    record = read_json(path)
    if record.get("format") != f"bertjax-{kind}" or not isinstance(record.get("version"), int):
        raise UserError(f"{path} does not describe a bertjax {kind}.")
    if record["version"] > version:
        raise UserError(
            f"{path} has format version {record['version']}, and this bertjax reads up to "
            f"{version}. Upgrade bertjax."
        )
    return record


def is_record(path: Path, kind: str) -> bool:
    try:
        return read_json(path).get("format") == f"bertjax-{kind}"
    except UserError:
        return False


def marker_of(folder: Path, kind: str) -> Path:
    return folder / f".bertjax-{kind}"


@contextlib.contextmanager
def claim_folder(folder: Path, kind: str, record: str) -> Iterator[None]:
    """Holds an output folder, which must be new, empty, or an earlier output of this kind.

    `record` names the file that marks a finished folder; a hidden file marks an unfinished one.
    """
    marker = marker_of(folder, kind)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give a new or empty folder.")
    ours = marker.exists() or is_record(folder / record, kind)
    if folder.exists() and not ours and any(folder.iterdir()):
        raise UserError(
            f"{folder} holds files, and is not a bertjax {kind}. Give a new or empty folder."
        )
    lock = filelock.FileLock(marker.with_suffix(".lock"), blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        marker.touch()
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another bertjax process is writing to {folder}.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()
