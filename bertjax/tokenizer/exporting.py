"""Writes a tokenizer so that both bertjax and transformers' AutoTokenizer read it."""

import dataclasses
import json
import logging
from pathlib import Path

from bertjax.config import ModelConfig, TaskSpec
from bertjax.io import files
from bertjax.tokenizer.pipeline import Pipeline, Spec, steps
from bertjax.tokenizer.spiece import Spiece, spiece_spec
from bertjax.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_PREFIX_SPACE: dict[str, Spec] = {
    "ByteLevel": {"add_prefix_space": True},
    "Metaspace": {"prepend_scheme": "always"},
}


def export_tokenizer(
    tokenizer: Tokenizer,
    model: ModelConfig,
    folder: Path,
    task: TaskSpec | None = None,
    frame: tuple[int, ...] = (),
) -> None:
    """`frame` has the ids that a task puts before, between and after its texts, if it has any."""
    task = task if task and task.kind != "lm" else None
    engine = tokenizer.engine
    spec = spiece_spec(engine) if isinstance(engine, Spiece) else engine.spec
    if task and task.kind == "tag":
        spec = _with_prefix_space(spec, tokenizer)
        if isinstance(engine, Pipeline):  # bertjax reads this one back from the same file.
            tokenizer = dataclasses.replace(tokenizer, engine=Pipeline(spec))
    tokenizer.save(folder)
    processor = _template(tokenizer, frame) if task and frame else _post_processor(tokenizer, model)
    # bertjax ignores the post-processor, so the saved fingerprint still holds.
    spec = spec | {"post_processor": processor}
    files.write_atomically(folder / "tokenizer.json", json.dumps(spec, ensure_ascii=False).encode())
    settings = json.dumps(_settings(tokenizer, model, task), indent=2) + "\n"
    files.write_atomically(folder / "tokenizer_config.json", settings.encode())


def pad_id(tokenizer: Tokenizer, task: TaskSpec | None) -> int | None:
    """transformers pools a GPT at its last token that is not padding, so batches need one."""
    if task is None or task.kind == "lm":
        return tokenizer.specials.pad
    candidates = (tokenizer.specials.pad, tokenizer.separator, *task.markers[:1])
    return next((index for index in candidates if index is not None), None)


def _with_prefix_space(spec: Spec, tokenizer: Tokenizer) -> Spec:
    """A tagger reads each word as it would be after a space, and transformers gives it bare."""
    chain = steps(spec["pre_tokenizer"])
    # A later step would put a space before each part of a word.
    if chain and (change := _PREFIX_SPACE.get(chain[0]["type"])):
        chain[0] = chain[0] | change
        sequence = {"type": "Sequence", "pretokenizers": chain}
        spec = spec | {"pre_tokenizer": sequence if chain[1:] else chain[0]}
    if Pipeline(spec).encode(["a"])[0].ids != tokenizer.encode(" a").ids:
        log.warning("The tagger reads each word after a space. In transformers, put one there.")
    return spec


def _post_processor(tokenizer: Tokenizer, model: ModelConfig) -> Spec:
    cls, sep = tokenizer.specials.cls, tokenizer.specials.sep
    if model.direction != "both" or cls is None or sep is None:
        # Given no post-processor at all, transformers makes one up.
        return {"type": "Sequence", "processors": []}
    return {
        "type": "BertProcessing",
        "cls": [tokenizer.piece(cls), cls],
        "sep": [tokenizer.piece(sep), sep],
    }


def _template(tokenizer: Tokenizer, frame: tuple[int, ...]) -> Spec:
    before, between, after = pieces = [tokenizer.piece(index) for index in frame]

    def token(piece: str, type_id: int) -> Spec:
        return {"SpecialToken": {"id": piece, "type_id": type_id}}

    first, second = ({"Sequence": {"id": name, "type_id": i}} for i, name in enumerate("AB"))
    return {
        "type": "TemplateProcessing",
        "single": [token(before, 0), first, token(after, 0)],
        "pair": [token(before, 0), first, token(between, 0), second, token(after, 1)],
        "special_tokens": {
            piece: {"id": piece, "ids": [index], "tokens": [piece]}
            for piece, index in zip(pieces, frame, strict=True)
        },
    }


def _settings(tokenizer: Tokenizer, model: ModelConfig, task: TaskSpec | None) -> Spec:
    typed = model.token_types > 1 and (model.direction == "both" or task is not None)
    roles = dataclasses.asdict(tokenizer.specials) | {"pad": pad_id(tokenizer, task)}
    if model.direction != "both":
        roles |= {"bos": tokenizer.separator, "eos": tokenizer.separator}
    settings = {
        # A model's own class, such as BertTokenizer, would rebuild the pipeline its own way.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": task.length if task else model.max_positions,
        "model_input_names": ["input_ids", *["token_type_ids"] * typed, "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": tokenizer.piece(i) for role, i in roles.items() if i is not None},
    }
    if task and task.kind == "tag" and tokenizer.kind == "byte-bpe":
        settings["add_prefix_space"] = tokenizer.encode("a").ids == tokenizer.encode(" a").ids
    return settings
