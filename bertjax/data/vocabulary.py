"""From sources to a vocabulary, which is learned once for the same content."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bertjax import files
from bertjax.config import CorpusConfig, TokenizerConfig
from bertjax.data import readers
from bertjax.data.layouts import Layout, contents_of, with_layouts
from bertjax.data.progress import show_progress
from bertjax.data.sources import Source, name_some
from bertjax.errors import UserError
from bertjax.text.loading import load_tokenizer
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.vocabulary import train_tokenizer
from bertjax.upgrades import added_to_hash

logger = logging.getLogger(__name__)

_ORIGIN = "trained-from.json"


def learn_vocabulary(
    sources: Sequence[Source], tokenizer_config: TokenizerConfig, corpus_config: CorpusConfig
) -> Tokenizer:
    corpus = with_layouts(sources, corpus_config)
    if shards := [source for source, layout in corpus if layout.format == "tokens"]:
        raise UserError(
            f"A new vocabulary would not match the token ids in {name_some(shards)}. Give the "
            "tokenizer that made them, as in --tokenizer.source openai-community/gpt2."
        )
    *starts, total = itertools.accumulate((source.size for source in sources), initial=0)
    with show_progress("Learning the vocabulary", total) as progress:

        def texts(start: int, source: Source, layout: Layout) -> Iterator[str]:
            for stretch in readers.read_text(source, layout, lambda at: progress(start + at)):
                yield str(stretch.content)

        streams = [texts(start, *entry) for start, entry in zip(starts, corpus, strict=True)]
        return train_tokenizer(streams, tokenizer_config)


def hashed_settings(config: TokenizerConfig) -> dict[str, Any]:
    """The settings that a stored vocabulary is known by. These keys never change."""
    return {
        "source": config.source,
        "kind": config.kind,
        "vocab_size": config.vocab_size,
        "lowercase": config.lowercase,
        "strip_accents": config.strip_accents,
        "nfc": config.nfc,
        "sample_megabytes": config.sample_megabytes,
    } | added_to_hash(config)


def ensure_tokenizer(
    folder: Path,
    sources: Sequence[Source],
    tokenizer_config: TokenizerConfig,
    corpus_config: CorpusConfig,
) -> Tokenizer:
    """The vocabulary in `folder`, trained first unless it came from this text and settings."""
    corpus = with_layouts(sources, corpus_config)
    key = files.digest([contents_of(corpus), hashed_settings(tokenizer_config)])
    known = files.is_record(folder / _ORIGIN, "vocabulary")
    if not known or files.read_record(folder / _ORIGIN, "vocabulary", 1)["key"] != key:
        if folder.exists():
            logger.info("The text or the settings have changed, so the vocabulary is learned anew.")
        tokenizer = learn_vocabulary(sources, tokenizer_config, corpus_config)
        with files.atomic_folder(folder) as draft:
            tokenizer.save(draft)
            files.write_record(draft / _ORIGIN, "vocabulary", 1, {"key": key})
    return load_tokenizer(folder)


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    try:
        if folder.exists() and load_tokenizer(folder).fingerprint == tokenizer.fingerprint:
            return
    except UserError:
        logger.info("The tokenizer in %s is damaged, and is written again.", folder)
    with files.atomic_folder(folder) as draft:
        tokenizer.save(draft)
