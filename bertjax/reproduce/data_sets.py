"""The data sets that tables name: where each lies, and how it compares with the official one."""

import contextlib
import dataclasses
import http.client
import logging
import re
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from bertjax import __version__
from bertjax.config import EvaluateConfig, Reading
from bertjax.config.fields import from_dict
from bertjax.errors import UserError, first_line
from bertjax.evaluate.protocol import open_set
from bertjax.evaluate.zero_shot import PROTOCOLS, find_protocol
from bertjax.io import files, hub, limits, text
from bertjax.io.catalogues import Shard
from bertjax.labelled.benchmark import Split
from bertjax.labelled.items import Dataset
from bertjax.labelled.splitting import fingerprint
from bertjax.labelled.subjects import find_subject, no_such_split, open_split, require_labels
from bertjax.terminal import show_progress

log = logging.getLogger(__name__)

# MERGED: Brings the files of one of a set's `download` entries into a folder.

PATIENCE = 60
"""Seconds of silence from a server."""


@dataclass(frozen=True, kw_only=True)
class Download:
    address: str
    """Of a zip or tar archive, or, if it ends with /, of a folder."""
    files: tuple[str, ...]
    """Those to keep. They have the same paths in the set's folder."""
    within: str = ""
    """The archive's folder that holds them."""
    hub: str | None = None
    """OWNER/NAME@COMMIT of a data set on the Hub. The address is then a path in it."""
    save_as: str | None = None
    """Another name for the one file."""
    only: str | None = None
    """A regular expression. Lines that it does not match whole are left out."""
    lines: int | None = None
    """How many the file must then have, for a set whose rows no reader counts."""
    dev_ids: str | None = None
    """The address of a list that parts the file into dev.tsv and train.tsv, by columns 2 and 3."""


def fetch(download: Download, folder: Path) -> None:
    """No name in an archive ever becomes a path, so none can lead out of the folder."""
    try:
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            for name, content in _contents(download, Path(scratch)):
                path = _save(content, folder, download.save_as or name)
                if download.only:
                    _keep_lines(path, download.only)
                if download.lines:
                    _count_lines(path, download.lines)
                if download.dev_ids:
                    _part(path, _transfer(download.dev_ids, Path(scratch) / "ids"))
    except (*text.DAMAGE, tarfile.TarError, zipfile.BadZipFile) as error:
        cause = first_line(error).rstrip(":")
        raise UserError(f"Cannot unpack or store {download.address}: {cause}.") from None


def _contents(download: Download, scratch: Path) -> Iterator[tuple[str, IO[bytes]]]:
    def local(address: str) -> Path:
        if download.hub:
            return hub.fetch(Shard("hf", download.hub, address, 0, ""))
        return _transfer(address, scratch / "file")

    if download.address.endswith("/"):
        for name in download.files:
            with local(download.address + name).open("rb") as content:
                yield name, content
        return
    wanted = {PurePosixPath(download.within, name): name for name in download.files}
    for member, stream in _members(local(download.address), download.address):
        if (path := PurePosixPath(member)) in wanted:
            yield wanted.pop(path), stream
    if wanted:
        raise UserError(f"{download.address} holds no file {min(wanted)}.")


def _members(path: Path, address: str) -> Iterator[tuple[str, IO[bytes]]]:
    size = path.stat().st_size
    if address.endswith(".zip"):
        with zipfile.ZipFile(path) as zipped:
            limits.check_expansion(sum(each.file_size for each in zipped.infolist()), size, address)
            for entry in zipped.infolist():
                with zipped.open(entry) as content:
                    yield entry.filename, content
        return
    with tarfile.open(path) as tarred:
        for member in tarred:
            limits.check_expansion(member.offset_data + member.size, size, address)
            if member.isfile() and (stream := tarred.extractfile(member)):
                yield member.name, stream


def _transfer(address: str, path: Path) -> Path:
    if not address.startswith(("https://", "http://")):
        raise UserError(f"Its address {address} should begin with https://.")
    # Some hosts turn away Python's own name.
    request = urllib.request.Request(address, headers={"User-Agent": f"bertjax/{__version__}"})
    try:
        with urllib.request.urlopen(request, timeout=PATIENCE) as reply, path.open("wb") as file:
            size = reply.length or 0
            with show_progress(address.rpartition("/")[2], size) as progress:
                while block := reply.read(text.BLOCK):
                    file.write(block)
                    progress(file.tell())
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"Cannot fetch {address}: {first_line(error)}.") from None
    if (got := path.stat().st_size) < size:
        raise UserError(f"{address} was cut off after {got:,} of its {size:,} bytes.")
    return path


def _save(content: IO[bytes], folder: Path, name: str) -> Path:
    if not (path := folder / name).resolve().is_relative_to(folder.resolve()):
        raise UserError(f"Its file {name} would lie outside its folder.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_file(path) as file:
        shutil.copyfileobj(content, file)
    return path


def _count_lines(path: Path, expected: int) -> None:
    if (count := len(path.read_bytes().splitlines())) != expected:
        raise UserError(f"Its {path.name} has {count:,} lines, and should have {expected:,}.")


def _keep_lines(path: Path, pattern: str) -> None:
    lines, matches = path.read_bytes().splitlines(), re.compile(pattern).fullmatch
    kept = [line for line in lines if matches(line.decode(errors="replace"))]
    if len(kept) < len(lines):
        log.info(f"Kept the {len(kept):,} of {len(lines):,} lines of {path.name} like {pattern}")
    files.write_atomically(path, b"".join(line + b"\n" for line in kept))


def _part(path: Path, ids: Path) -> None:
    listed = {tuple(line.split()) for line in ids.read_bytes().splitlines()}
    lines = path.read_bytes().splitlines(keepends=True)
    parts = {"train": lines[:1], "dev": lines[:1]}
    for line in lines[1:]:
        parts["dev" if tuple(line.split(b"\t")[1:3]) in listed else "train"].append(line)
    path.unlink()
    for split, rows in parts.items():
        files.write_atomically(path.with_name(f"{split}.tsv"), b"".join(rows))


@dataclass(frozen=True, kw_only=True)
class DataSet:
    name: str
    task: str
    """For finetune and evaluate. By default, the set's name."""
    paths: tuple[str, ...] = ()
    """Within the data folder, best first, with wildcards. A set with none is built in."""
    origin: str = ""
    """Where to get it, as the rest of a sentence that begins with "Get it"."""
    substitute: str | None = None
    """What it stands in for, if the paper's own data is not to be had."""
    train_tokens: float = 0.0
    test_tokens: float = 0.0
    """Both roughly, for the estimate of the cost."""
    download: tuple[Download, ...] = ()
    """Together they make the folder at the first path."""
    splits: tuple[Split, ...] = ()
    """Those that a download must have, each in its official size."""
    sizes: dict = field(default_factory=dict)
    """Rows, by split or by file, where the reader knows no official size."""


class Held(NamedTuple):
    """What a split holds."""

    split: str
    n: int
    official: int | None
    fingerprint: str
    stands_in: bool = False
    """Whether the paper scored another split."""
    held_out: bool = False
    """Whether a part of it serves as the dev set, for want of one."""


def read_sets(given: dict[str, Any]) -> dict[str, DataSet]:
    return {
        name: from_dict(DataSet, {"name": name, "task": name} | entry, f"sets.{name}.")
        for name, entry in given.items()
    }


def find(data_set: DataSet, root: Path) -> Path | None:
    return next((path for name in data_set.paths for path in sorted(root.glob(name))), None)


def missing(data_set: DataSet, root: Path, may_download: bool, cause: str = "") -> str:
    cause = cause or f"{root} has no {' or '.join(data_set.paths[:2])}."
    fetch = ", or add --download" if data_set.download and may_download else ""
    return f"{cause} Get it {data_set.origin}{fetch}." if data_set.origin else cause


def examine(task: str, path: str, split: Split | None, language: str | None = None) -> list[Held]:
    """Each part of a split, read as the job will read it. It is an error if there is none."""
    with _quiet():
        if name := find_protocol(task):
            opened = open_set(PROTOCOLS[name], EvaluateConfig(task=name, data=path, split=split))
            whole = Dataset(opened.name, "lm", opened.items)
            return [Held(opened.split, len(opened.items), opened.official, fingerprint(whole))]
        subject, split = find_subject(task), split or "dev"
        if not (parts := open_split(subject, path, split, Reading(), language)):
            raise no_such_split(subject, path, split)
    official = subject.benchmark.splits.get(split, ()) if subject.benchmark else ()
    held = []
    for part in parts:
        require_labels(part, "The test server's files have none.")
        sizes = [each.size for each in official if part.name.startswith(each.name)]
        held.append(Held(split, len(part.items), next(iter(sizes), None), fingerprint(part)))
    return held


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The job itself will give the readers' warnings."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


# MERGED: Fetches the freely available sets. Each is a new folder, which appears once it is
# MERGED: checked.

KIND, VERSION = "download", 1
RECORD = ".download.json"
"""It says where the files came from. Being hidden, it is not read as one of them."""


def download_missing(needed: Sequence[DataSet], root: Path) -> None:
    """A set that cannot be had gives a warning, and the others are still fetched."""
    sharing: dict[Path, list[DataSet]] = {}
    for data_set in needed:
        if data_set.download and data_set.paths and not _is_there(data_set, root):
            sharing.setdefault(_home(data_set, root), []).append(data_set)
    for home, some in sharing.items():
        names = " and ".join(each.name for each in some)
        try:
            log.info(f"Downloading {names} to {home}.")
            _download(some, home)
        except (UserError, OSError) as error:
            cause = str(error)
            if isinstance(error, OSError):
                cause = f"Cannot write {home}: {files.reason(error)}."
            log.warning(f"Could not download {names}, and the table goes on. {cause}")


def _home(data_set: DataSet, root: Path) -> Path:
    return root / data_set.paths[0].replace("*", "")


def _is_there(data_set: DataSet, root: Path) -> bool:
    """A user's own copy counts whatever its size, as long as each split can be read."""
    if (path := find(data_set, root)) is None or _is_empty(path):
        return False
    ours = files.is_record(record := path / RECORD, KIND)
    if ours and data_set.name in files.read_record(record, KIND, VERSION)["sets"]:
        return True
    try:
        for split in data_set.splits:
            examine(data_set.task, str(path), split)
    except UserError as error:
        log.info(f"{path} is not the whole of {data_set.name}. {error}")
        return False
    return True


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _download(sharing: list[DataSet], home: Path) -> None:
    if home.exists() and not _is_empty(home):
        raise UserError(f"{home} exists, and a download never adds to a folder. Move it away.")
    downloads = list(dict.fromkeys(each for data_set in sharing for each in data_set.download))
    home.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{home.name}.partial-", dir=home.parent) as scratch:
        (draft := Path(scratch, home.name)).mkdir()
        for download in downloads:
            fetch(download, draft)
        for data_set in sharing:
            _check(data_set, draft)
        record = {"sets": [data_set.name for data_set in sharing]}
        sources = {"from": [dataclasses.asdict(download) for download in downloads]}
        files.write_record(draft / RECORD, KIND, VERSION, record | sources)
        # This fails if the folder has been given files meanwhile.
        draft.rename(home)


def _check(data_set: DataSet, draft: Path) -> None:
    parts = [(split, draft, split) for split in data_set.splits]
    parts += [(name, draft / name, "train") for name in data_set.sizes.keys() - data_set.splits]
    for name, path, split in parts:
        for held in examine(data_set.task, str(path), split):
            if (size := data_set.sizes.get(name, held.official)) not in (None, held.n):
                raise UserError(f"Its {name} set has {held.n:,} rows, and should have {size:,}.")
