"""Writes a tokenizer so that both bertjax and transformers' AutoTokenizer read it."""

import dataclasses
import json
import logging
from pathlib import Path

from bertjax.config import ModelConfig, TaskSpec
from bertjax.io import files
from bertjax.tokenizer.frame import plain_frame, task_frame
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
    split_into_words: bool = False,
) -> None:
    """Writes the tokenizer's files. `task` is that of the model's head, if it has one, and with
    `split_into_words` each word that transformers is given is read as if after a space."""
    engine = tokenizer.engine
    spec = spiece_spec(engine) if isinstance(engine, Spiece) else engine.spec
    if split_into_words:
        spec = _with_prefix_space(spec, tokenizer)
        if isinstance(engine, Pipeline):  # bertjax reads this one back from the same file.
            tokenizer = dataclasses.replace(tokenizer, engine=Pipeline(spec))
    tokenizer.save(folder)
    # bertjax ignores the post-processor, so the saved fingerprint still holds.
    spec = spec | {"post_processor": _post_processor(tokenizer, model, task)}
    files.write_atomically(folder / "tokenizer.json", json.dumps(spec, ensure_ascii=False).encode())
    settings = _settings(tokenizer, model, task)
    if split_into_words and tokenizer.kind == "byte-bpe":
        settings["add_prefix_space"] = tokenizer.encode("a").ids == tokenizer.encode(" a").ids
    content = json.dumps(settings, indent=2) + "\n"
    files.write_atomically(folder / "tokenizer_config.json", content.encode())


def pad_id(tokenizer: Tokenizer, task: TaskSpec | None) -> int | None:
    """The id to pad with. A GPT with a head needs one: transformers pools before the padding."""
    if task is None:
        return tokenizer.specials.pad
    candidates = (tokenizer.specials.pad, tokenizer.separator, *task.markers[:1])
    return next((index for index in candidates if index is not None), None)


def _with_prefix_space(spec: Spec, tokenizer: Tokenizer) -> Spec:
    """Makes the pre-tokenizer put a space before each word, as a tagger's training did."""
    chain = steps(spec["pre_tokenizer"])
    # A later step would put a space before each part of a word.
    if chain and (change := _PREFIX_SPACE.get(chain[0]["type"])):
        chain[0] = chain[0] | change
        sequence = {"type": "Sequence", "pretokenizers": chain}
        spec = spec | {"pre_tokenizer": sequence if chain[1:] else chain[0]}
    if Pipeline(spec).encode(["a"])[0].ids != tokenizer.encode(" a").ids:
        log.warning("The tagger reads each word after a space. In transformers, put one there.")
    return spec


def _post_processor(tokenizer: Tokenizer, model: ModelConfig, task: TaskSpec | None) -> Spec:
    """The step of tokenizer.json that adds the model's frame of special tokens."""
    frame = task_frame(model, tokenizer, task.markers) if task else plain_frame(model, tokenizer)
    pieces = {i: tokenizer.piece(i) for i in frame.before + frame.between + frame.after}
    if not pieces:
        # Given no post-processor at all, transformers makes one up.
        return {"type": "Sequence", "processors": []}
    if not task and len(frame.before) == len(frame.after) == 1 and frame.between == frame.after:
        cls, sep = frame.before + frame.after
        return {"type": "BertProcessing", "cls": [pieces[cls], cls], "sep": [pieces[sep], sep]}

    def tokens(ids: tuple[int, ...], type_id: int) -> list[Spec]:
        return [{"SpecialToken": {"id": pieces[index], "type_id": type_id}} for index in ids]

    first, second = ({"Sequence": {"id": name, "type_id": i}} for i, name in enumerate("AB"))
    start = [*tokens(frame.before, 0), first]
    return {
        "type": "TemplateProcessing",
        "single": [*start, *tokens(frame.after, 0)],
        "pair": [*start, *tokens(frame.between, 0), second, *tokens(frame.after, 1)],
        "special_tokens": {
            piece: {"id": piece, "ids": [index], "tokens": [piece]}
            for index, piece in pieces.items()
        },
    }


def _settings(tokenizer: Tokenizer, model: ModelConfig, task: TaskSpec | None) -> Spec:
    """The content of tokenizer_config.json."""
    typed = model.token_types > 1 and (model.direction == "both" or task is not None)
    roles = dataclasses.asdict(tokenizer.specials) | {"pad": pad_id(tokenizer, task)}
    if model.direction != "both":
        roles |= {"bos": tokenizer.separator, "eos": tokenizer.separator}
    return {
        # A model's own class, such as BertTokenizer, would rebuild the pipeline its own way.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": task.length if task else model.max_positions,
        "model_input_names": ["input_ids", *["token_type_ids"] * typed, "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": tokenizer.piece(i) for role, i in roles.items() if i is not None},
    }
