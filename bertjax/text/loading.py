"""Finds the tokenizer in a local folder or file, and holds it to the user's settings."""

import dataclasses
import logging
from pathlib import Path

from bertjax import files, remote
from bertjax.config import TokenizerConfig
from bertjax.errors import UserError
from bertjax.text import importing
from bertjax.text.assembly import Casing
from bertjax.text.pipeline import Pipeline, steps
from bertjax.text.spiece import Spiece
from bertjax.text.tokenizer import KIND, RECORD, VERSION, Specials, Tokenizer
from bertjax.upgrades import added_fields

logger = logging.getLogger(__name__)

_MERGES_OF = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}
_SEARCH_ORDER = (RECORD, "tokenizer.json", "vocab.txt", *_MERGES_OF, "*.model")
_DEFAULTS = TokenizerConfig()


def load_tokenizer(path: Path, config: TokenizerConfig = _DEFAULTS) -> Tokenizer:
    """Of `config`, only lowercase, strip_accents and nfc matter here."""
    file = _find(remote.local_copy(path))
    tokenizer = _read(file)
    _check_embedding_rows(tokenizer, file)
    if config.nfc and not tokenizer.nfc:
        tokenizer = _with_nfc(tokenizer)
    for name in Casing._fields:
        asked, actual = getattr(config, name), getattr(tokenizer, name)
        if asked is not None and asked != actual:
            raise UserError(
                f"tokenizer.{name} is {asked}, but the tokenizer in {path} was made with "
                f"{actual}, so its ids would be wrong. Leave the setting out, or train a new "
                "vocabulary."
            )
    return tokenizer


def _find(path: Path) -> Path:
    if path.is_file():
        # Only the record knows the casing of the standard files that were saved with it.
        record = path.with_name(RECORD)
        ours = record.is_file() and path.name in files.read_json(record).get("files", ())
        return record if ours else path
    if not path.is_dir():
        raise UserError(f"{path} does not exist. Give a tokenizer's folder or file.")
    for pattern in _SEARCH_ORDER:
        found = sorted(path.glob(pattern))
        if len(found) > 1:
            names = ", ".join(file.name for file in found)
            raise UserError(f"{path} holds several tokenizers ({names}). Give one of the files.")
        if found:
            return found[0]
    raise UserError(
        f"{path} holds no tokenizer. Give a folder with tokenizer.json, vocab.txt, vocab.json "
        "and merges.txt, or a SentencePiece .model file."
    )


def _read(file: Path) -> Tokenizer:
    if file.name == RECORD:
        return _read_saved(file)
    if file.suffix == ".model":
        return importing.from_sentencepiece(file)
    for vocab, merges in _MERGES_OF.items():
        if file.name in (vocab, merges):
            return importing.from_merges(file.with_name(vocab), file.with_name(merges))
    if file.suffix != ".json":
        return importing.from_vocab_txt(file)
    if not isinstance(files.read_json(file).get("model"), dict):
        raise UserError(f"{file} is not a tokenizer. Give a tokenizer.json, or its folder.")
    return importing.from_tokenizer_json(file)


def _read_saved(path: Path) -> Tokenizer:
    record = files.read_record(path, KIND, VERSION)
    changed = UserError(
        f"The tokenizer in {path.parent} has changed since it was saved. Restore its files, or "
        f"remove {RECORD} to read them as they are."
    )
    try:
        specials = Specials(**added_fields(Specials) | record["specials"])
        stored = added_fields(Casing) | record
        casing = Casing(*(stored[name] for name in Casing._fields))
        engine: Pipeline | Spiece
        if "spiece.model" in record["files"]:
            engine = Spiece(
                files.read_settings(path.with_name("spiece.model")), casing, specials.mask
            )
        else:
            engine = Pipeline(files.read_json(path.with_name("tokenizer.json")))
        tokenizer = Tokenizer(record["kind"], specials, *casing, engine)
        if tokenizer.fingerprint != record["fingerprint"]:
            raise changed
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise changed from None
    return tokenizer


def _check_embedding_rows(tokenizer: Tokenizer, file: Path) -> None:
    """A line gained or lost in vocab.txt shifts every later id, and only the count shows it."""
    config = file.with_name("config.json")
    rows = files.read_json(config).get("vocab_size") if config.is_file() else None
    if not isinstance(rows, int):
        return
    sizes = f"{file} has {tokenizer.vocab_size} pieces, but {config} has {rows} embedding rows."
    if tokenizer.vocab_size > rows:
        raise UserError(f"{sizes} Give the vocabulary that the model was trained with.")
    if tokenizer.vocab_size < rows and file.suffix == ".txt":
        logger.warning(f"{sizes} Unless the rest are padding, the file has lost lines.")


def _with_nfc(tokenizer: Tokenizer) -> Tokenizer:
    engine = tokenizer.engine
    if isinstance(engine, Spiece):
        engine = Spiece(engine.model, engine.casing._replace(nfc=True), tokenizer.specials.mask)
    else:
        chain = [{"type": "NFC"}, *steps(engine.spec["normalizer"])]
        engine = Pipeline(engine.spec | {"normalizer": {"type": "Sequence", "normalizers": chain}})
    return dataclasses.replace(tokenizer, nfc=True, engine=engine)
