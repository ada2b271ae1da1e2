"""Reads the files inside a zip or tar archive, without unpacking it to disk."""

import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from bertjax.errors import UserError, first_line
from bertjax.io import limits, text

_ZIP_MAGIC = b"PK\x03\x04"


def read_members(
    path: Path, wanted: Callable[[PurePosixPath], bool], name: str | None = None
) -> Iterator[tuple[PurePosixPath, bytes]]:
    """Yields the name and content of each regular file that is `wanted`, in the archive's order.

    A tar archive may be compressed. `name` is what errors call the archive, in place of its path.
    """
    name, size = name or str(path), path.stat().st_size
    try:
        if _is_zip(path):
            with zipfile.ZipFile(path) as zipped:
                entries = [entry for entry in zipped.infolist() if not entry.is_dir()]
                limits.check_expansion(sum(entry.file_size for entry in entries), size, name)
                for entry in entries:
                    if wanted(inner := PurePosixPath(entry.filename)):
                        yield inner, zipped.read(entry)
            return
        with tarfile.open(path, "r|*") as tarred:
            for member in tarred:
                limits.check_expansion(member.offset_data + member.size, size, name)
                inner = PurePosixPath(member.name)
                if member.isfile() and wanted(inner) and (stream := tarred.extractfile(member)):
                    yield inner, stream.read()
    except (*text.DAMAGE, ValueError, RuntimeError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise UserError(
            f"Cannot unpack {name}: {first_line(error).rstrip(':')}. Copy or download it again."
        ) from None


def check_size(path: Path) -> None:
    """Refuses a zip archive, such as a workbook, that is damaged or unpacks past the limit."""
    if _is_zip(path):
        next(read_members(path, lambda member: False), None)


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
