"""A branch's token stores: those that it keeps of its parent's, and those that it adds."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bertjax.checkpoints.records import RunRecord, SourceRecord
from bertjax.config import PretrainConfig
from bertjax.config.fields import flatten
from bertjax.errors import UserError
from bertjax.io import buckets, files
from bertjax.io.sources import content_hash, find_sources
from bertjax.prepare.store import TokenStore, is_store, open_store
from bertjax.pretrain.data import RunData, check_inputs_survive, prepare_data
from bertjax.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def fingerprints(stores: Sequence[TokenStore]) -> list[str]:
    return [store.fingerprint for store in stores]


def sources_of(record: RunRecord, data: RunData) -> list[SourceRecord]:
    """Returns a run's sources, each of which has its own epochs."""
    if record.branch:
        return record.branch.sources
    config = record.config
    groups = [[entry] for entry in config.data] if _is_weighted(config) else [list(config.data)]
    return [
        {"entries": entries, "stores": fingerprints(stores)}
        for entries, stores in zip(groups, data.train, strict=True)
    ]


def choose_sources(
    config: PretrainConfig, parent: RunRecord, data: RunData, is_given: bool
) -> list[SourceRecord]:
    """Returns the branch's sources. A new one has no stores yet. With `is_given`, the entries of
    config.data come from the branch's own command, and are known by their content."""
    old, stores = sources_of(parent, data), by_fingerprint(data)
    if not is_given and _is_weighted(config) == _is_weighted(parent.config):
        return _with_corpus_checked(old, config, parent.config)
    found = {entry: _contents(entry, config) if is_given else None for entry in config.data}

    def contents_of(source: SourceRecord) -> set[str]:
        return {*source["stores"], *(x for name in source["stores"] for x in _texts(stores[name]))}

    def is_in(entry: str, source: SourceRecord) -> bool:
        if (contents := found[entry]) is None:
            return os.path.realpath(entry) in map(os.path.realpath, source["entries"])
        return contents <= contents_of(source)

    def overlaps(entry: str, source: SourceRecord) -> bool:
        return is_in(entry, source) or bool((found[entry] or set()) & contents_of(source))

    def is_all_of(entries: list[str], source: SourceRecord) -> bool:
        if any(found[entry] is None for entry in entries):
            return len(entries) == len(source["entries"])
        named = {x for entry in entries for x in found[entry] or ()}
        return all(name in named or _texts(stores[name]) <= named for name in source["stores"])

    chosen: list[SourceRecord] = []
    for group in [[x] for x in config.data] if _is_weighted(config) else [list(config.data)]:
        for source in old:
            entries = [entry for entry in group if is_in(entry, source)]
            if entries and is_all_of(entries, source):
                chosen.append({"entries": entries, "stores": source["stores"]})
                group = [entry for entry in group if entry not in entries]
        if group:
            chosen.append({"entries": group, "stores": []})
    new = [entry for source in chosen if not source["stores"] for entry in source["entries"]]
    kept = [source for source in old if source["stores"] in [each["stores"] for each in chosen]]
    if parts := [entry for entry in new if any(overlaps(entry, each) for each in kept)]:
        log.warning(f"Another source has text of {', '.join(parts)} too, so both will read it.")
    return _with_corpus_checked(chosen, config, parent.config)


def _with_corpus_checked(
    sources: list[SourceRecord], config: PretrainConfig, parent: PretrainConfig
) -> list[SourceRecord]:
    before, now = flatten(parent.corpus, "corpus."), flatten(config.corpus, "corpus.")
    changed = [name for name in now if now[name] != before[name] and name != "corpus.workers"]
    new = [entry for source in sources if not source["stores"] for entry in source["entries"]]
    if changed and all(is_store(files.any_path(entry)) for entry in new):
        raise UserError(
            f"{', '.join(changed)} would change nothing, since the branch keeps its parent's "
            "tokens. To read the text another way, give --data a store from bertjax prepare."
        )
    return sources


def _is_weighted(config: PretrainConfig) -> bool:
    return bool(config.data_weights) or config.data_exponent is not None


def _contents(entry: str, config: PretrainConfig) -> set[str] | None:
    """Returns a store's fingerprint or the hashes of text files, or None if they are gone."""
    try:
        if is_store(path := files.any_path(entry)):
            return {open_store(path).fingerprint}
        return set(map(content_hash, find_sources([entry], config.corpus.exclude)))
    except UserError:
        return None


def _texts(store: TokenStore) -> set[str]:
    return {source["sha256"] for source in store.sources}


def by_fingerprint(data: RunData) -> dict[str, TokenStore]:
    return {s.fingerprint: s for stores in (*data.train, data.evaluation) for s in stores}


def gather_stores(
    config: PretrainConfig,
    sources: list[SourceRecord],
    held_out: Sequence[str],
    inherited: RunData,
    tokenizer: Tokenizer,
    parent: Path,
    run: Path,
) -> tuple[list[SourceRecord], RunData]:
    """Prepares the new sources, and copies the stores that lie in the parent's folder. `held_out`
    has the stores from which the held-out text comes, which are kept even if not trained on."""
    stores, added = by_fingerprint(inherited), []
    if new := [entry for each in sources if not each["stores"] for entry in each["entries"]]:
        weights = (1.0,) * len(new) if _is_weighted(config) else ()
        text = replace(config, data=tuple(new), data_weights=weights, data_exponent=None)
        # The vocabulary is the parent's, so it says nothing about this text's held-out share.
        text = replace(text, eval_data=(), init=None, holdout=0.0)
        check_inputs_survive(text, run)
        stores |= by_fingerprint(prepared := prepare_data(text, tokenizer, run))
        added = [fingerprints(group) for group in prepared.train]
    is_new = [not each["stores"] for each in sources]
    sources = [{"entries": x["entries"], "stores": x["stores"] or added.pop(0)} for x in sources]

    groups = [each["stores"] for each in sources]
    if not _is_weighted(config):
        # Resuming compares a last store that the run prepared with all the text, so none is last.
        ranked = sorted(zip(is_new, groups, strict=True), key=lambda pair: not pair[0])
        groups = [[name for _, group in ranked for name in group]]
    trained = {name for group in groups for name in group}
    own = {name: _outside(parent, stores[name], run) for name in {*trained, *held_out}}
    others = [own[name] for name in dict.fromkeys(held_out) if name not in trained]
    parts = {k: [_outside(parent, x, run) for x in part] for k, part in inherited.parts.items()}
    return sources, RunData([[own[name] for name in group] for group in groups], others, parts)


def _outside(parent: Path, store: TokenStore, run: Path) -> TokenStore:
    """Returns the store, or the run's own copy if it would go when the parent is deleted."""
    if not f"{files.absolute(store.folder)}/".startswith(f"{files.absolute(parent)}/"):
        return store
    copy_once(store.folder, target := run / "data" / "inherited" / store.fingerprint[:16])
    return open_store(target)


def copy_once(folder: Path, target: Path) -> None:
    """Copies a store, by hard links on one disk, unless an earlier start did so."""
    if is_store(target):
        return
    files.remove_folder(target)
    if files.is_remote(folder) and files.is_remote(target):
        files.copy_folder(folder, target)
        return
    folder = buckets.local_copy(folder)
    with files.atomic_folder(target) as draft:
        for path in folder.rglob("[!.]*"):
            if path.is_file():
                (copy := draft / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                files.link_or_copy(str(path), str(copy))
