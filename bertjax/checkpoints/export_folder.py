"""An export's folder appears whole, and replaces only an earlier export that nobody has edited."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from bertjax import files
from bertjax.errors import UserError

KIND = "export"
VERSION = 1
# The ownership marker is also the record, so that the Hub is sent neither.
RECORD = f".bertjax-{KIND}"
CARD = "README.md"


@contextlib.contextmanager
def export_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a draft to fill. Without `overwrite`, it replaces only an export of the same model."""
    folder = files.absolute(folder)
    files.check_replaceable(folder)
    with files.claim_folder(folder, KIND, RECORD):
        _unedited_hashes(folder)
        with files.atomic_folder(folder) as draft:
            yield draft
            hashes = {path.name: files.file_hash(path) for path in exported_files(draft)}
            earlier = _unedited_hashes(folder)  # A file may have been added meanwhile.
            # The card differs for the same model, as when it names the repository of --push.
            if not overwrite and any(hashes.get(n) != earlier[n] for n in earlier.keys() - {CARD}):
                raise UserError(
                    f"{folder} holds an export of another model, or of another step. Give another "
                    "--out, or --overwrite."
                )
            files.write_record(draft / RECORD, KIND, VERSION, {"files": hashes})


def exported_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(RECORD))


def _unedited_hashes(folder: Path) -> dict[str, str]:
    """The hash of each file of an earlier export. Raises if the user has added or edited one."""
    record = folder / RECORD
    written = files.read_record(record, KIND, VERSION)["files"] if record.stat().st_size else {}
    foreign = [
        path.name
        for path in exported_files(folder)
        if not (path.is_file() and files.file_hash(path) == written.get(path.name))
    ]
    if foreign:
        raise UserError(
            f"{folder} holds files that were added or edited since the last export: "
            f"{', '.join(foreign)}. Move them away, or give another --out."
        )
    return {path.name: written[path.name] for path in exported_files(folder)}
