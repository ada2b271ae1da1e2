"""Writing that survives a kill, versioned JSON records, and ownership of output folders."""

import contextlib
import errno
import hashlib
import json
import os
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from bertjax import limits, remote, upgrades
from bertjax.errors import DamagedError, LaterFormatError, UserError, disk_fault
from bertjax.remote import is_remote as is_remote

_claims: dict[Path, str | None] = {}
"""The marker of each bucket folder that this process holds, and what it has written there."""
_CLAIMS_LOCK = threading.Lock()


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in str(path):
        raise UserError(f"{path} is a remote address. Here, give a local or a mounted path.")
    return Path(path).expanduser()


def any_path(path: str | os.PathLike[str]) -> Path:
    """A local path, or one in a bucket."""
    if is_remote(path):
        return remote.bucket_path(os.fspath(path))
    if "://" in str(path):
        raise UserError(f"Of remote addresses, only gs:// works. Copy or mount {path}.")
    return local_path(path)


def output_path(out: str, bucket: bool = False) -> Path:
    if not out:
        raise UserError("There is nowhere to write. Give --out FOLDER.")
    return any_path(out) if bucket else local_path(out)


def absolute(path: Path) -> Path:
    return path if is_remote(path) else path.resolve()


def reason(error: OSError) -> str:
    """A bucket's errors carry no text of the system's."""
    missing = isinstance(error, FileNotFoundError)
    return error.strerror or ("No such file or directory" if missing else str(error))


def digest(value: Any) -> str:
    """A content hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def to_json(value: Any, indent: int | None = None) -> str:
    """A number that is not finite becomes null, since JSON has no way to spell it."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(
            json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent
        )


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
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # These name no file.
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    if is_remote(path):
        path.write_bytes(content)
        return
    with atomic_file(path) as file:
        file.write(content)


@contextlib.contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields a local draft that takes the place of `folder` only once it is whole.

    In a bucket the folder is whole once its record is there.
    """
    if is_remote(folder):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            confirm_claims()
            remote.remove_folder(folder)
            remote.upload_folder(Path(scratch), folder)
        return
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in draft.rglob("*"):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        remove_folder(folder)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Renames before deleting, so a kill never leaves half a folder under its own name."""
    if is_remote(folder):
        confirm_claims()
        remote.remove_folder(folder)
        return
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        folder.rename(doomed)
        shutil.rmtree(doomed)


def move_folder(folder: Path, target: Path) -> None:
    if is_remote(folder):
        confirm_claims()
        remote.copy_folder(folder, target)
        remote.remove_folder(folder)
    else:
        folder.rename(target)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_settings(path: Path) -> bytes:
    """A config or a vocabulary, whole."""
    with _reading(path):
        if not is_remote(path):
            limits.check_settings_file(path)
        return path.read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    return _json_object(read_settings(path), path)


def _json_object(content: bytes, path: Path) -> dict[str, Any]:
    try:
        value = limits.parse_json(content)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value


class _Record(dict[str, Any]):
    path: Path

    def __missing__(self, key: str) -> None:
        raise DamagedError(f"{self.path} is damaged: it has no {key!r}. Restore it from a copy.")


def write_record(path: Path, kind: str, version: int, body: dict[str, Any]) -> None:
    record = {"format": f"bertjax-{kind}", "version": version, **body}
    write_atomically(path, (to_json(record, indent=2) + "\n").encode())


def read_record(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Reads what `write_record` wrote, in `version` or an earlier one, which is upgraded."""
    with _reading(path):  # With no limit, since a manifest may list millions of files.
        record = _Record(_json_object(path.read_bytes(), path))
    record.path = path
    if record.get("format") != f"bertjax-{kind}" or not isinstance(record.get("version"), int):
        raise UserError(f"{path} does not describe a bertjax {kind}.")
    if record["version"] > version:
        raise LaterFormatError(
            f"{path} has format version {record['version']}, and this bertjax reads up to "
            f"{version}. Upgrade bertjax."
        )
    upgrades.upgrade(record, kind, version, path)
    return record


def is_record(path: Path, kind: str) -> bool:
    try:
        return read_json(path).get("format") == f"bertjax-{kind}"
    except UserError:
        return False


def marker_of(folder: Path, kind: str) -> Path:
    return folder / f".bertjax-{kind}"


def mark_folder(folder: Path, kind: str, record: str) -> None:
    """Takes an output folder, which must be new, empty, or an earlier output of this kind.

    `record` names the file that marks a finished folder; a hidden file marks an unfinished one.
    """
    marker = marker_of(folder, kind)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give a new or empty folder.")
    # In this order, since another worker may be marking it at this moment.
    used = folder.exists() and (remote.listing(folder) if is_remote(folder) else os.listdir(folder))
    if used and not (marker.exists() or is_record(folder / record, kind)):
        raise UserError(
            f"{folder} holds files, and is not a bertjax {kind}. Give a new or empty folder."
        )
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if not marker.exists():
            marker.write_bytes(b"")


@contextlib.contextmanager
def claim_folder(folder: Path, kind: str, record: str) -> Iterator[None]:
    """Marks a folder and holds it.

    A bucket has no lock that a dead process would let go of, so there the latest claim wins. It
    counts only from the first `confirm_claims`, so that a start which is refused stops nobody.
    """
    mark_folder(folder, kind, record)
    marker = marker_of(folder, kind)
    with contextlib.ExitStack() as stack:
        with writing(folder):
            if is_remote(folder):
                stack.callback(_release, marker)
                _claims[marker] = None
            else:
                stack.enter_context(filelock.FileLock(marker.with_suffix(".lock"), blocking=False))
        yield


def confirm_claims() -> None:
    """Call it before writing to a folder that is held."""
    with _CLAIMS_LOCK:
        for marker, token in list(_claims.items()):
            if token is None:
                _claims[marker] = token = secrets.token_hex(8)
                marker.write_text(token)
            elif not marker.exists() or marker.read_text() != token:
                raise UserError(
                    f"Another bertjax process has taken over {marker.parent}, so this one stops."
                )


def _release(marker: Path) -> None:
    with _CLAIMS_LOCK:
        _claims.pop(marker, None)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {path}: {reason(error)}.") from None


@contextlib.contextmanager
def writing(folder: Path | str) -> Iterator[None]:
    try:
        yield
    except filelock.Timeout:
        raise UserError(f"Another bertjax process is writing to {folder}.") from None
    except OSError as error:
        cause = disk_fault(error) or f"{reason(error)}."
        raise UserError(f"Cannot write to {folder}: {cause}") from None
