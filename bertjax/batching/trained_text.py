"""Records which parts of its token stores a run trains on, for `evaluate` to recognise them."""

import collections
from collections.abc import Iterable
from pathlib import Path

from bertjax.batching.corpus import Corpus, Extent
from bertjax.io import files

_NAME, _KIND, _VERSION = "trained.json", "trained-text", 1


def write_trained(cache: Path, corpora: Iterable[Corpus]) -> None:
    """Writes each store's extents under its fingerprint."""
    stores: dict[str, set[Extent]] = collections.defaultdict(set)
    for corpus in corpora:
        places = [(x.fingerprint, n) for x in corpus.stores for n in range(len(x.shards))]
        for shard, start, end in corpus.extents:
            stores[places[shard][0]].add(Extent(places[shard][1], start, end))
    with files.writing(cache):
        cache.mkdir(parents=True, exist_ok=True)
    body = {"stores": {name: sorted(extents) for name, extents in stores.items()}}
    files.write_record(cache / _NAME, _KIND, _VERSION, body)


def read_trained(cache: Path) -> dict[str, list[Extent]] | None:
    """Returns those extents, or None for a run that has not recorded them."""
    if not files.is_record(cache / _NAME, _KIND):
        return None
    stores = files.read_record(cache / _NAME, _KIND, _VERSION)["stores"]
    return {name: [Extent(*row) for row in rows] for name, rows in stores.items()}
