"""The files inside a zip or tar archive, read without unpacking them to disk."""

import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from bertjax.errors import UserError, first_line
from bertjax.io import limits, text


def read_members(
    path: Path, wanted: Callable[[PurePosixPath], bool], name: str | None = None
) -> Iterator[tuple[PurePosixPath, bytes]]:
    """Yields the name and content of each regular file that is `wanted`, in the archive's order.

    The suffix .zip of `name` means zip, and any other a tar archive, compressed or not. `name` is
    also what errors call the archive, and defaults to its path.
    """
    name, size = name or str(path), path.stat().st_size
    try:
        if name.lower().endswith(".zip"):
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
    except (*text.DAMAGE, ValueError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise UserError(
            f"Cannot unpack {name}: {first_line(error).rstrip(':')}. Download it again, or give "
            "its unpacked files."
        ) from None
