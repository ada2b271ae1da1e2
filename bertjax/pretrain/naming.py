"""Gives the entries of --data and --eval-data the short names under which they are logged."""

import collections
import itertools
import re
from collections.abc import Collection, Sequence

from bertjax.io import spools

_SUFFIXES = re.compile(r"(?<=.)(\.(txt|raw|jsonl?|csv|tsv|parquet|xlsx))?(\.(gz|bz2|xz|zst))?$")


def short_names(entries: Sequence[str], taken: Collection[str] = ()) -> list[str]:
    """Names each entry by as much of the end of its path as tells it from the others.

    So books/ is books, wiki/**/*.gz is wiki, and en/train.txt beside fr/train.txt is en/train.
    """
    paths = [_path(entry, number) for number, entry in enumerate(entries, 1)]
    ends = collections.Counter(
        path[-size:] for path in set(paths) for size in range(1, len(path) + 1)
    )
    names, used = [], set(taken)
    for path in paths:
        size = next((n for n in range(1, len(path)) if ends[path[-n:]] == 1), len(path))
        name = "/".join(path[-size:])
        numbered = (f"{name}-{number}" for number in itertools.count(2))
        names.append(next(x for x in itertools.chain([name], numbered) if x not in used))
        used.add(names[-1])
    return names


def _path(entry: str, number: int) -> tuple[str, ...]:
    """Returns the parts of a path that are no patterns, in characters that need no quoting."""
    if entry.startswith(spools.PREFIX):
        return (f"python-{number}",)
    *folders, last = re.sub(r"^\w\w+:", "", entry).split("/")
    # Of a pattern such as news-*.txt, the start still tells it from blogs-*.txt.
    parts = (re.split(r"[*?\[]", part)[0] for part in (*folders, _SUFFIXES.sub("", last, count=1)))
    plain = (re.sub(r"[^\w.+-]+", "_", part).strip("._-") for part in parts)
    return tuple(filter(None, plain)) or (f"source-{number}",)
