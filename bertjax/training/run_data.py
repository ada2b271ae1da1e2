"""The tokenizer and token stores of a run: made or found when it begins, and reopened after."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertjax import files
from bertjax.checkpoints.locate import find_tokenizer
from bertjax.config import PretrainConfig
from bertjax.data.prepare import describe, ensure_tokenizer, prepare, summary
from bertjax.data.sources import find_sources
from bertjax.data.store import TokenStore, is_store, open_store
from bertjax.errors import UserError
from bertjax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunData:
    train: list[list[TokenStore]]
    """The stores of each weighted source. Without weights, all are one source."""
    evaluation: list[TokenStore]

    def as_record(self, run: Path) -> dict[str, Any]:
        def entry(store: TokenStore) -> dict[str, str]:
            path = store.folder.resolve()
            # Stores inside the run are named relative to it, so that the folder can move.
            inside = path.is_relative_to(run.resolve())
            name = path.relative_to(run.resolve()) if inside else path
            return {"path": name.as_posix(), "fingerprint": store.fingerprint}

        train = [[entry(store) for store in source] for source in self.train]
        return {"train": train, "evaluation": [entry(store) for store in self.evaluation]}


def settle_tokenizer(config: PretrainConfig, run: Path) -> Tokenizer:
    """That of --init, of tokenizer.source or of a token store, or else a new one."""
    if not config.data:
        raise UserError("There is no text to train on. Give --data PATH.")
    stores, text = _stores_and_text(config.data)
    source = config.init or config.tokenizer.source or next(map(str, stores), None)
    if source is None:
        sources = find_sources(text)
        return ensure_tokenizer(run / "tokenizer", sources, config.tokenizer, config.corpus)
    tokenizer = find_tokenizer(source, config.tokenizer)
    with files.atomic_folder(run / "tokenizer") as draft:
        tokenizer.save(draft)
    return tokenizer


def prepare_data(config: PretrainConfig, tokenizer: Tokenizer, run: Path) -> RunData:
    def stores_for(entries: Sequence[str], name: str) -> list[TokenStore]:
        folders, text = _stores_and_text(entries)
        stores = [open_store(folder) for folder in folders]
        if text:
            stores.append(
                prepare(find_sources(text), run / "data" / name, tokenizer, config.corpus)
            )
        for store in stores:
            if store.tokenizer != tokenizer.fingerprint:
                raise UserError(
                    f"{store.folder} was made with another tokenizer than this run's. Prepare it "
                    f"again, or, without --init, give --tokenizer.source {store.folder}."
                )
            log.info(f"{store.folder}: {summary(describe(store))}.")
        return stores

    train = [stores_for(entries, f"train-{i}") for i, entries in enumerate(_sources(config))]
    return RunData(train, stores_for(config.eval_data, "evaluation"))


def reopen_data(config: PretrainConfig, record: dict[str, Any], run: Path) -> RunData:
    """Reads manifests only: the corpus itself need not be there any more."""

    def reopen(stored: list[dict[str, str]], entries: Sequence[str]) -> list[TokenStore]:
        stores = [open_store(run / entry["path"]) for entry in stored]
        for store, entry in zip(stores, stored, strict=True):
            if store.fingerprint != entry["fingerprint"]:
                raise UserError(
                    f"The token store {store.folder} has changed since the run began. Restore it, "
                    "or start a new run from this one's weights with --init."
                )
        if stored and not os.path.isabs(stored[-1]["path"]):
            _warn_if_text_changed(stores[-1], _stores_and_text(entries)[1])
        return stores

    train = [reopen(*pair) for pair in zip(record["train"], _sources(config), strict=True)]
    return RunData(train, reopen(record["evaluation"], config.eval_data))


def _sources(config: PretrainConfig) -> list[Sequence[str]]:
    return [[entry] for entry in config.data] if config.data_weights else [config.data]


def _stores_and_text(entries: Sequence[str]) -> tuple[list[Path], list[str]]:
    text = [entry for entry in entries if not is_store(files.local_path(entry))]
    return [files.local_path(entry) for entry in entries if entry not in text], text


def _warn_if_text_changed(store: TokenStore, text: list[str]) -> None:
    try:
        sizes = [source.size for source in find_sources(text)]
    except UserError:
        return
    if sizes != [source["size"] for source in store.sources]:
        log.warning(
            "The text files have changed since the run began, and it goes on with the text as it "
            "was. To train on the new text, start a new run from this one with --init."
        )
