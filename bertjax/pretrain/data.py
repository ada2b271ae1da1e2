"""The tokenizer and token stores of a run: made or found when it begins, and reopened after."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bertjax.checkpoints.pretrained import fingerprint_model
from bertjax.checkpoints.records import RunRecord, stored_path
from bertjax.config import PretrainConfig, VocabularyConfig
from bertjax.errors import UserError, first_line
from bertjax.io import buckets, files, spools
from bertjax.io.models import RUN_OUTPUTS, model_files
from bertjax.io.sources import Source, content_hash, find_sources
from bertjax.prepare.building import (
    check_unknown,
    describe,
    ensure_tokenizer,
    lexicon_paths,
    prepare,
    read_origin,
    save_tokenizer,
    summary,
    tokenizer_folder,
)
from bertjax.prepare.store import MANIFEST, TokenStore, check_shard, is_store, open_store
from bertjax.prepare.unseen import Unseen
from bertjax.pretrain.naming import short_names
from bertjax.sharding.hosts import is_leader, on_leader
from bertjax.terminal import quiet, show_progress
from bertjax.tokenizer.loading import check_source_survives, find_tokenizer, load_tokenizer
from bertjax.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

LARGEST_HASHED = 2**32
"""The size in bytes above which a store is not hashed at every start."""
MOST_ENTRIES = 128
"""More entries of --eval-data than this are a glob that the shell has expanded."""


@dataclass(frozen=True)
class RunData:
    """The token stores of a run."""

    train: list[list[TokenStore]]
    """The stores of each weighted source. Without weights, all are one source."""
    evaluation: list[TokenStore]
    parts: dict[str, list[TokenStore]] = field(default_factory=dict)
    """By its name in the log, the stores of each part that has a held-out loss of its own: each
    entry of --eval-data, or else each source of a mixture."""

    def as_record(self, run: Path) -> dict[str, Any]:
        def entry(store: TokenStore) -> dict[str, str]:
            path, inside = str(files.absolute(store.folder)), f"{files.absolute(run)}/"
            # Stores inside the run are named relative to it, so that the folder can move.
            return {"path": path.removeprefix(inside), "fingerprint": store.fingerprint}

        train = [[entry(store) for store in source] for source in self.train]
        record = {"train": train, "evaluation": [entry(store) for store in self.evaluation]}
        parts = [{"name": k, "stores": [*map(entry, stores)]} for k, stores in self.parts.items()]
        return record | ({"parts": parts} if parts else {})


def check_inputs_survive(config: PretrainConfig, run: Path) -> None:
    """Raises if a new start in a used folder would write over one of its own inputs."""
    written = [run / name for name in (*RUN_OUTPUTS, "tokenizer", "data/index")]
    groups = {f"train-{i}": entries for i, entries in enumerate(_sources(config))}
    groups["evaluation"] = config.eval_data
    if len(_stores_and_text(config.eval_data)[1]) > 1:
        groups |= {f"evaluation-{i}": [entry] for i, entry in enumerate(config.eval_data)}
    written += [run / "data" / name for name, group in groups.items() if _stores_and_text(group)[1]]
    if not any(path.exists() for path in written):
        return
    stores, text = _stores_and_text([*config.data, *config.eval_data])
    inputs: list[str | Path] = [store / MANIFEST for store in stores]
    inputs += lexicon_paths(config.corpus).values()
    inputs += [source.name for source in _files(text, config)] if text else []
    inputs += model_files(config.init) if config.init else []
    files.check_inputs_survive(written, inputs)


def settle_tokenizer(config: PretrainConfig, run: Path) -> Tokenizer:
    """Returns the tokenizer of --init, of tokenizer.source or of a token store, or a new one."""
    if not config.data:
        raise UserError("There is no text to train on. Give --data PATH.")
    stores, text = _stores_and_text(config.data)
    # Opening refuses a store that is half built, and may have no tokenizer yet.
    of_stores = [str(tokenizer_folder(open_store(folder))) for folder in stores]
    source = config.init or config.tokenizer.source or next(iter(of_stores), None)
    if source is None:
        settings = config.tokenizer, config.corpus, _unseen(config), config.special_tokens
        return ensure_tokenizer(run / "tokenizer", _files(text, config), *settings)
    tokenizer = find_tokenizer(source, config.tokenizer)
    check_source_survives(source, tokenizer, run / "tokenizer")
    tokenizer = tokenizer.with_special_tokens(config.special_tokens)
    save_tokenizer(tokenizer, run / "tokenizer")
    return tokenizer


def _unseen(config: PretrainConfig) -> Unseen:
    """Returns what a run's new vocabulary must not learn from."""
    if config.holdout_by == "position":
        return Unseen()
    if config.eval_data:
        return Unseen(evaluation=_files(_stores_and_text(config.eval_data)[1], config))
    # No less than prepare leaves out, so that both commands learn the same vocabulary.
    share = config.holdout and max(config.holdout, VocabularyConfig.holdout)
    return Unseen(share, [_files(entries, config) for entries in _sources(config)])


def _files(entries: Sequence[str], config: PretrainConfig) -> list[Source]:
    return find_sources(entries, config.corpus.exclude) if entries else []


def prepare_data(config: PretrainConfig, tokenizer: Tokenizer, run: Path) -> RunData:
    """Opens the token stores that a new run names, and builds one from its text files."""

    def stores_for(entries: Sequence[str], name: str) -> list[TokenStore]:
        folders, text = _stores_and_text(entries)
        stores = [open_store(folder) for folder in folders]
        if text:
            stores.append(
                prepare(_files(text, config), run / "data" / name, tokenizer, config.corpus)
            )
        for store in stores:
            other = tokenizer.with_special_tokens(not tokenizer.reads_special_tokens)
            if store.tokenizer == other.fingerprint:
                raise UserError(
                    f"{store.folder} was made with --special-tokens {other.reads_special_tokens}. "
                    "Give that here too, or prepare it again."
                )
            if store.tokenizer != tokenizer.fingerprint:
                raise UserError(
                    f"{store.folder} was made with another tokenizer than this run's. Prepare it "
                    f"again, or, without --init, give --tokenizer.source {store.folder}."
                )
            log.info(f"{store.folder}: {summary(describe(store))}.")
            check_unknown(store, stop=name != "evaluation" and not config.allow_unknown)
        return stores

    train = [stores_for(entries, f"train-{i}") for i, entries in enumerate(_sources(config))]
    data = RunData(train, stores_for(config.eval_data, "evaluation"))
    for folder in _stores_and_text(config.data)[0]:
        _warn_if_vocabulary_saw(open_store(folder), config, data.evaluation)
    if len(config.eval_data) > 1:
        return replace(data, parts=_evaluated_entries(config, tokenizer, data.evaluation, run))
    if len(train) > 1 and not config.eval_data:
        return replace(data, parts=dict(zip(short_names(config.data), train, strict=True)))
    return data


def _evaluated_entries(
    config: PretrainConfig, tokenizer: Tokenizer, together: list[TokenStore], run: Path
) -> dict[str, list[TokenStore]]:
    """Returns a store for each entry of --eval-data. In `together`, the text files are one store,
    which does not say where each file begins."""
    entries, text = config.eval_data, _stores_and_text(config.eval_data)[1]
    if len(entries) > MOST_ENTRIES:
        log.warning(
            f"--eval-data has over {MOST_ENTRIES} entries, so none gets a loss of its own. Give "
            "their folders, or quote a glob so that it counts as one."
        )
        return {}
    parts = {}
    for number, (name, entry) in enumerate(zip(short_names(entries), entries, strict=True)):
        if entry not in text:
            parts[name] = [open_store(files.any_path(entry))]
        elif len(text) == 1:
            parts[name] = together[-1:]
        else:
            folder = run / "data" / f"evaluation-{number}"
            try:
                with quiet("bertjax.prepare"), quiet("bertjax.io"):  # They have been read once.
                    store = prepare(_files([entry], config), folder, tokenizer, config.corpus)
                parts[name] = [store]
            except UserError as error:
                log.warning(f"{entry} gets no held-out loss of its own. {first_line(error)}")
    return parts


def _warn_if_vocabulary_saw(
    store: TokenStore, config: PretrainConfig, evaluation: Sequence[TokenStore]
) -> None:
    """Warns if a store's own vocabulary, which a run cannot change, came from evaluated text."""
    if not (origin := read_origin(tokenizer_folder(store))):
        return
    evaluated = {source["sha256"] for each in evaluation for source in each.sources}
    if any(source["sha256"] in evaluated for source in store.sources):
        remedy = "without the files of --eval-data"
    elif not evaluation and origin.get("holdout", 0) < config.holdout:
        remedy = f"with --holdout {config.holdout}"
    else:
        return
    log.warning(
        f"The vocabulary of {store.folder} was learned from text that this run is evaluated on, "
        f"though no weights will be. To avoid that, prepare the store again {remedy}."
    )


def open_stores(config: PretrainConfig, record: dict[str, Any], run: Path) -> RunData:
    """Opens the stores that a run has recorded. The corpus itself need not exist any more."""

    def reopen(entry: dict[str, str]) -> TokenStore:
        folder = stored_path(run, entry)
        for candidate in _candidates(folder, config):
            with contextlib.suppress(UserError):
                if (store := open_store(candidate)).fingerprint == entry["fingerprint"]:
                    return store
        if not folder.exists():
            raise UserError(
                f"The run's token store {folder} is gone. If it has moved, give its new path in "
                "--data or --eval-data."
            )
        open_store(folder)  # It says why it cannot be read, if that is the trouble.
        raise UserError(
            f"The token store {folder} has changed since the run began. Restore it, or start a "
            "new run from this one's weights with --init."
        )

    train = [[*map(reopen, source)] for source in record["train"]]
    parts = {part["name"]: [*map(reopen, part["stores"])] for part in record.get("parts", ())}
    return RunData(train, [*map(reopen, record["evaluation"])], parts)


def _candidates(folder: Path, config: PretrainConfig) -> Iterator[Path]:
    """Yields where a store may be: in its place, where the command says, or renamed in place."""
    yield folder
    yield from _stores_and_text([*config.data, *config.eval_data])[0]
    if not folder.exists():
        yield from (folder.parent / name for name in files.names_in(folder.parent))


def follow_moves(
    record: RunRecord, config: PretrainConfig, run: Path
) -> tuple[RunRecord, PretrainConfig]:
    """Lets a run resume whose inputs have moved, or are spelled otherwise in this command.

    Returns the record with its stores' present paths, and the config with the recorded spelling of
    each path that names the same content. Any other change is left for the caller to refuse.
    """
    then, data = record.config, open_stores(config, record.stores, run)
    config = with_recorded_own_data(config, then)
    if (stores := data.as_record(run)) != record.stores:
        folders = [str(store.folder) for group in (*data.train, data.evaluation) for store in group]
        log.info(f"A token store has moved. The run now reads {', '.join(folders)}.")
    groups = [*zip(_sources(config), _sources(then), data.train, strict=False)]
    if len(_sources(config)) == len(data.train) and all(_is_same_data(*g, config) for g in groups):
        config = replace(config, data=then.data)
    if _is_same_data(config.eval_data, then.eval_data, data.evaluation, config):
        config = replace(config, eval_data=then.eval_data)
    for name in ("phrase_lexicon", "entity_lexicon"):
        if _is_same_path(getattr(config.corpus, name), path := getattr(then.corpus, name)):
            config = replace(config, corpus=replace(config.corpus, **{name: path}))
    source, old_source = config.tokenizer.source, then.tokenizer.source
    if source and old_source and source != old_source:
        own = load_tokenizer(run / "tokenizer").fingerprint
        found = find_tokenizer(source, config.tokenizer).with_special_tokens(config.special_tokens)
        if found.fingerprint == own:
            config = replace(config, tokenizer=replace(config.tokenizer, source=old_source))
    if config.init and then.init and config.init != then.init:
        same = _is_same_path(config.init, then.init)
        if same or fingerprint_model(config.init) == record.models.get(then.init):
            config = replace(config, init=then.init)
    return replace(record, stores=stores), config


def with_recorded_own_data(config: PretrainConfig, then: PretrainConfig) -> PretrainConfig:
    """Lets a call leave out the data that came from Python, since the run holds its tokens."""
    if config.data and config.data != then.data:
        return config
    recorded: dict[str, Any] = {
        name: getattr(then, name)
        for name in ("data", "eval_data")
        if not getattr(config, name)
        and any(entry.startswith(spools.PREFIX) for entry in getattr(then, name))
    }
    return replace(config, **recorded) if recorded else config


def _is_same_data(
    now: Sequence[str], then: Sequence[str], stores: Sequence[TokenStore], config: PretrainConfig
) -> bool:
    """Whether the entries `now` name what the entries `then` did, from which `stores` came."""
    if len(now) == len(then) and all(map(_is_same_path, now, then)):
        return True
    try:
        folders, text = _stores_and_text(now)
        found: list[Any] = [open_store(folder).fingerprint for folder in folders]
        if text and stores:
            found.append([*map(content_hash, _files_of(stores[-1], text, config))])
    except UserError:
        return False
    expected: list[Any] = [store.fingerprint for store in stores]
    if text and stores:  # Text files make the last store.
        expected[-1] = [source["sha256"] for source in stores[-1].sources]
    return bool(stores) and found == expected


def _files_of(store: TokenStore, text: Sequence[str], config: PretrainConfig) -> list[Source]:
    """Returns the files that the entries name, as the bertjax that made the store would list them.

    The first release skipped a folder's pages, its tables beside texts, and PDFs and the like.
    """
    sources = _files(text, config)
    if store.shards[0].hashes:
        return sources
    read = {source["sha256"] for source in store.sources}
    passed = [s for s in sources if s.among_others]
    left_out = {source for source in passed if content_hash(source) not in read}
    return [source for source in sources if source not in left_out]


def _is_same_path(one: str | None, other: str | None) -> bool:
    if one is None or other is None:
        return False
    return os.path.realpath(os.path.expanduser(one)) == os.path.realpath(os.path.expanduser(other))


def reopen_data(config: PretrainConfig, record: dict[str, Any], run: Path) -> RunData:
    """Returns the run's stores, checked and ready to be read on this host."""
    data = open_stores(config, record, run)
    groups = [*data.train, data.evaluation]
    for stores, entries in zip(groups, [*_sources(config), config.eval_data], strict=True):
        if stores and stores[-1].folder.parent == run / "data" and is_leader():
            _warn_if_text_changed(stores[-1], _stores_and_text(entries)[1], config)
    every = [*{x.folder: x for stores in (*groups, *data.parts.values()) for x in stores}.values()]
    on_leader(lambda: _check_hashes(every))
    cache_shards(every)
    return data


def cache_shards(stores: Sequence[TokenStore]) -> None:
    """Fetches every shard that is in a bucket, since a shuffled run soon reads from all of them."""
    missing = [
        (store, shard)
        for store in stores
        for shard in store.shards
        if buckets.is_remote(store.folder) and not store.cached_shard(shard).exists()
    ]
    if not missing:
        return
    cache, size = buckets.cache_folder("shards"), sum(shard.size for _, shard in missing)
    cache.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(cache).free):
        raise UserError(
            f"The token stores need {size / 1e9:,.1f} GB in {cache}, which has {free / 1e9:,.1f} "
            "free. Set XDG_CACHE_HOME to a larger disk, or mount the bucket."
        )
    pool, done = ThreadPoolExecutor(buckets.THREADS), 0
    try:
        with show_progress("Fetching shards", size) as progress:
            jobs = [(pool.submit(store.local_shard, shard), shard) for store, shard in missing]
            for job, shard in jobs:
                job.result()
                progress(done := done + shard.size)
    finally:
        pool.shutdown(cancel_futures=True)


def _check_hashes(stores: Sequence[TokenStore]) -> None:
    """Raises if a local shard is damaged. A bucket's shards are checked as they are fetched."""
    for store in stores:
        if files.is_remote(store.folder):
            continue
        if sum(shard.size for shard in store.shards) > LARGEST_HASHED:
            log.info(f"{store.folder} is large, so only the sizes of its files are checked.")
            continue
        for shard in store.shards:
            check_shard(store.local_shard(shard), shard)


def _sources(config: PretrainConfig) -> list[Sequence[str]]:
    """Returns the entries of --data, grouped by the weight that they share."""
    weighted = config.data_weights or config.data_exponent is not None
    return [[entry] for entry in config.data] if weighted else [config.data]


def _stores_and_text(entries: Sequence[str]) -> tuple[list[Path], list[str]]:
    text = [entry for entry in entries if not is_store(files.any_path(entry))]
    return [files.any_path(entry) for entry in entries if entry not in text], text


def _warn_if_text_changed(store: TokenStore, text: list[str], config: PretrainConfig) -> None:
    try:
        sizes = [source.size for source in _files_of(store, text, config)]
    except UserError:
        return
    if text and sizes != [source["size"] for source in store.sources]:
        log.warning(
            "The text files have changed since the run began, and it goes on with the text as it "
            "was. To train on the new text, start a new run from this one with --init."
        )
