"""A corpus's files in a Cloud Storage bucket, listed in one go and read as streams."""

import glob
import itertools
import logging
import re
from pathlib import PurePosixPath
from typing import BinaryIO

from bertjax import files, remote
from bertjax.errors import UserError

logger = logging.getLogger(__name__)

BLOCK = 2**22
"""Bytes in a request. Finding a file's format costs one."""


def find_objects(pattern: str) -> dict[str, int]:
    """The addresses and sizes that a file, folder or glob names, by the rules for local ones."""
    from fsspec.utils import glob_translate

    bucket, *parts = pattern.removeprefix(remote.SCHEME).rstrip("/").split("/")
    named = list(itertools.takewhile(lambda part: not glob.has_magic(part), parts))
    root, wild = "/".join([remote.SCHEME + bucket, *named]), "/".join(parts[len(named) :])
    found = remote.listing(files.any_path(root))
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
