"""Finds a data set that TFDS has built, and reads its metadata.

TFDS is only ever shown a local folder. Given a name, it may look in its public bucket or its
community catalogue, and on such paths it imports TensorFlow.
"""

import fnmatch
import functools
import os
import re
import shlex
from pathlib import Path
from typing import Any

from bertjax.errors import UserError, first_line
from bertjax.io import buckets, files
from bertjax.io.catalogues import TFDS_RECORDS, Address, DataFile, Listing, is_built

FORMATS = ("array_record", "parquet", "tfrecord")
INSTALL = "Install it with: pip install 'bertjax[tfds]'"

_VERSION = re.compile(r"\d+\.\d+\.\d+")


def import_tfds() -> Any:
    try:
        import tensorflow_datasets
    except ImportError:
        raise UserError(f"TFDS data sets need tensorflow-datasets. {INSTALL}") from None
    return tensorflow_datasets


def list_splits(address: Address) -> Listing:
    import_tfds()
    folder = _find_folder(address)
    home, stamp = str(folder), files.digest([files.read_json(folder / n) for n in TFDS_RECORDS])
    info = read_info(home, stamp)
    if file_format(info) not in FORMATS or not info.splits:
        raise UserError(
            f"{home} has no ArrayRecord, Parquet or TFRecord files. Build it again with "
            'file_format="array_record".'
        )
    splits = {}
    for name, split in info.splits.items():
        row_size = 1 + int(split.num_bytes) // max(1, split.num_examples)
        counted = zip(split.filenames, split.shard_lengths, strict=True)
        splits[name] = [DataFile("tfds", home, file, n * row_size, stamp, n) for file, n in counted]
    names = {name: getattr(feature, "names", None) for name, feature in features_of(info).items()}
    return Listing(splits, {name: classes for name, classes in names.items() if classes})


@functools.cache
def read_info(home: str, stamp: str) -> Any:
    """Returns TFDS's DatasetInfo. `stamp` keeps a rebuilt data set out of the cache."""
    tfds, folder = import_tfds(), files.any_path(home)
    if files.is_remote(folder):
        records = {n: folder / n for n in buckets.listing(folder) if n.endswith((".json", ".txt"))}
        key = files.digest({name: buckets.stamp(path) for name, path in records.items()})
        buckets.fetch(records, folder := buckets.cache_folder("copies") / key[:32])
    try:
        return tfds.builder_from_directory(folder).info
    except Exception as error:  # Those of protobuf, among others.
        raise UserError(f"TFDS cannot read {home} ({first_line(error)}). Build it again.") from None


def file_format(info: Any) -> str:
    return info.file_format.value if info.file_format else "tfrecord"


def features_of(info: Any) -> dict[str, Any]:
    """Returns the features of text, numbers and classes. Decoding others may need TensorFlow."""
    kinds = import_tfds().features

    def is_plain(feature: Any, listed: bool = False) -> bool:
        if isinstance(feature, kinds.Sequence):
            return not listed and is_plain(feature.feature, True)
        if isinstance(feature, kinds.FeaturesDict):
            return all(is_plain(inner, listed) for inner in feature.values())
        return type(feature) in (kinds.Text, kinds.ClassLabel, kinds.Tensor, kinds.Scalar)

    named = info.features.items() if isinstance(info.features, kinds.FeaturesDict) else ()
    return {name: feature for name, feature in sorted(named) if is_plain(feature)}


def _find_folder(address: Address) -> Path:
    if address.is_folder:
        return _path(address.name)
    root = _path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    top = root / address.name
    config = address.config or ("" if _versions(top) else _default_config(top))
    for version in _versions(top / config):
        if fnmatch.fnmatch(version, address.version or "*"):
            return top / config / version
    built = _versions(top) + [f"{c}:{v}" for c in _names(top) for v in _versions(top / c)]
    found = f" It has {', '.join(built)}." if built else ""
    raise UserError(
        f"{address} is not prepared in {root}.{found} Set TFDS_DATA_DIR to where it is, or "
        f"download and prepare it with:\n{_command(address, str(root))}"
    )


def _command(address: Address, root: str) -> str:
    name = str(address).removeprefix("tfds:").partition("#")[0]
    # `tfds build` needs packages that TFDS does not install. GLUE needs the second import.
    program = (
        "import tensorflow_datasets as tfds, tensorflow_datasets.text; "
        f'tfds.builder("{name}", data_dir="{root}", file_format="array_record")'
        ".download_and_prepare()"
    )
    return f"python -c {shlex.quote(program)}"


def _path(name: str) -> Path:
    return files.absolute(files.any_path(name))


def _default_config(top: Path) -> str:
    record = top / ".config" / "metadata.json"
    return files.read_json(record).get("default_config_name", "") if record.exists() else ""


def _versions(folder: Path) -> list[str]:
    """Returns the built versions in a folder, newest first."""
    built = [
        name for name in _names(folder) if _VERSION.fullmatch(name) and is_built(folder / name)
    ]
    return sorted(built, key=lambda name: [int(n) for n in name.split(".")], reverse=True)


def _names(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {files.reason(error)}.") from None
