"""From sources to a token store, which is made once for the same content."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bertjax import files
from bertjax.config import CorpusConfig
from bertjax.data import building, readers, store, workers
from bertjax.data.layouts import Layout, contents_of, with_layouts
from bertjax.data.lexicon import Lexicon, read_lexicon
from bertjax.data.sources import Source, content_hash, name_some
from bertjax.data.vocabulary import save_tokenizer
from bertjax.errors import UserError
from bertjax.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

READING_RULES = 2
"""Goes up whenever the same files would give other shards, so that old work is not mixed in."""
BYTES_PER_WORKER = 2**20
"""A worker costs more to start than it saves on less than this."""
HIGH_UNKNOWN_RATE = 0.01

_MEANINGS = {
    "prose": "a document a file",
    "paragraphs": "blank lines separate documents",
    "sentences": "a sentence a line, blank lines separate documents",
    "lines": "a document a line",
    "jsonl": "a document a record",
    "parquet": "a document a row",
    "wiki": "a document an article",
    "tokens": "ids that the tokenizer's separator divides into documents",
}


def prepare(
    sources: Sequence[Source], folder: Path, tokenizer: Tokenizer, config: CorpusConfig
) -> store.TokenStore:
    """Builds, completes or reuses the token store in `folder`, which the caller has claimed."""
    corpus = with_layouts(sources, config)
    _log_layouts(corpus)
    bare = [source for source, layout in corpus if not layout.span_fields]
    if bare and (config.phrase_field or config.entity_field):
        logger.warning("Only records can list spans, so none are read from %s.", name_some(bare))
    contents, lexicons = contents_of(corpus), _read_lexicons(config, tokenizer)
    key = _key(contents, tokenizer, lexicons)
    ends = building.finished_shards(folder, key)
    if ends and ends[-1].source == len(corpus):
        logger.info("The token store %s is up to date.", folder)
        save_tokenizer(tokenizer, folder / "tokenizer")
    else:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / store.MANIFEST).unlink(missing_ok=True)
        if ends is None:
            if (folder / "shards").exists():
                logger.info("The text, tokenizer or settings have changed: rebuilding %s.", folder)
            building.start_afresh(folder, key)
        else:
            logger.info("Building the rest of the token store %s.", folder)
        save_tokenizer(tokenizer, folder / "tokenizer")
        most = max(1, sum(source.size for source in sources) // BYTES_PER_WORKER)
        count = min(most, config.workers or workers.usable_cores())
        ends = building.build_shards(folder, key, corpus, tokenizer, lexicons, ends or [], count)
        if contents_of(corpus) != contents:
            building.start_afresh(folder, key)
            raise UserError("A file changed while it was read. Prepare again once it is complete.")

    shards = [store.read_shard(building.shard_folder(folder, i)) for i in range(len(ends))]
    documents = sum(shard.documents for shard in shards)
    if not documents:
        building.start_afresh(folder, key)
        raise UserError(f"There is no text in {name_some(sources)}. Check --data.")
    if empty := ends[-1].documents - documents:
        logger.info("Empty documents skipped: %d.", empty)
    entries = [
        {
            "name": source.name,
            "size": source.size,
            "sha256": content_hash(source),
            **layout.as_record(),
        }
        for source, layout in corpus
    ]
    store.write_manifest(
        folder,
        [shard for shard in shards if shard.documents],
        tokenizer=tokenizer.fingerprint,
        separator=tokenizer.separator,
        sources=entries,
    )
    result = store.open_store(folder)
    for kind, path in lexicon_paths(config).items():
        if not result.total_spans(kind):
            logger.warning(
                "No entry of %s is in the text. Each line must be one %s, spelt as in the text: "
                "with spaces, and with no quotes or further columns but after a tab.",
                path,
                kind,
            )
    if (rate := describe(result)["unknown_rate"]) > HIGH_UNKNOWN_RATE:
        logger.warning(
            "%.1f%% of the tokens are unknown to the vocabulary. Use a tokenizer that was made for "
            "this language, or train one with a larger --tokenizer.vocab-size.",
            100 * rate,
        )
    return result


def is_same_work(
    sources: Sequence[Source], folder: Path, tokenizer: Tokenizer, config: CorpusConfig
) -> bool:
    """Whether `prepare` would complete or reuse what is in `folder`, and not build it anew."""
    contents = contents_of(with_layouts(sources, config))
    key = _key(contents, tokenizer, _read_lexicons(config, tokenizer))
    return building.journal_ends(folder, key) is not None


def check_inputs_survive(sources: Sequence[Source], folder: Path, config: CorpusConfig) -> None:
    """Raises if building a store in `folder` would replace a file that it reads."""
    written = (store.MANIFEST, building.JOURNAL, "shards", "tokenizer")
    inputs = [*(source.name for source in sources), *lexicon_paths(config).values()]
    files.check_inputs_survive([folder / name for name in written], inputs)


def lexicon_paths(config: CorpusConfig) -> dict[str, str]:
    named = {"phrase": config.phrase_lexicon, "entity": config.entity_lexicon}
    return {kind: path for kind, path in named.items() if path}


def _read_lexicons(config: CorpusConfig, tokenizer: Tokenizer) -> dict[str, Lexicon]:
    paths = lexicon_paths(config)
    return {kind: read_lexicon(path, config.encoding, tokenizer) for kind, path in paths.items()}


def _key(contents: Any, tokenizer: Tokenizer, lexicons: dict[str, Lexicon]) -> str:
    sizes = [readers.STRETCH, building.BATCH_SIZE, building.SHARD_SIZE]
    listed = {kind: lexicon.fingerprint for kind, lexicon in lexicons.items()}
    return files.digest([READING_RULES, sizes, tokenizer.fingerprint, contents, listed])


def describe(token_store: store.TokenStore) -> dict[str, Any]:
    """What the store holds. The separators between documents are not counted as tokens."""
    documents, words = token_store.total("documents"), token_store.total("words")
    tokens = token_store.total("tokens") - (0 if token_store.separator is None else documents)
    return {
        "documents": documents,
        "sentences": token_store.total("sentences"),
        "words": words,
        "tokens": tokens,
        "pieces_per_word": tokens / max(1, words),
        "unknown_rate": token_store.total("unknown") / max(1, tokens),
        "phrases": token_store.total_spans("phrase"),
        "entities": token_store.total_spans("entity"),
    }


def summary(description: dict[str, Any]) -> str:
    spans = [f", {description[key]:,} {key}" for key in ("phrases", "entities") if description[key]]
    return (
        "{documents:,} documents, {sentences:,} sentences, {tokens:,} tokens, "
        "{pieces_per_word:.2f} pieces a word, {unknown_rate:.2%} unknown"
    ).format(**description) + "".join(spans)


def _log_layouts(corpus: Sequence[tuple[Source, Layout]]) -> None:
    groups: dict[Layout, list[Source]] = {}
    for source, layout in corpus:
        groups.setdefault(layout, []).append(source)
    for layout, group in groups.items():
        encoding = "" if layout.encoding in (None, "utf-8") else f" in {layout.encoding}"
        meaning = _MEANINGS[layout.format]
        name = group[0].shard.catalogue if group[0].shard else layout.format
        logger.info("Format %s%s (%s): %s.", name, encoding, meaning, name_some(group))
