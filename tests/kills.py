"""What a kill would leave on the disk, at each moment of a piece of work."""

import contextlib
import os
import shutil

import pytest


def contents(folder):
    """Every file's bytes by its relative path, without the locks."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@contextlib.contextmanager
def remains(folder, scratch):
    """Yields a list that gains a copy of `folder` before each rename, link or deletion. Unlike an
    exception, a copy gives the work no chance to clean up."""
    copies, seen = [], []

    def copying(call):
        def wrapped(*arguments, **options):
            if (now := contents(folder)) not in seen:
                seen.append(now)
                copies.append(shutil.copytree(folder, scratch / str(len(copies)), symlinks=True))
            return call(*arguments, **options)

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "link", "unlink", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        yield copies
