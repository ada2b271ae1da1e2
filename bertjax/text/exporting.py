"""Writes a tokenizer so that both bertjax and transformers' AutoTokenizer read it."""

import dataclasses
import json
from pathlib import Path

from bertjax import files
from bertjax.config import ModelConfig
from bertjax.text.pipeline import Spec
from bertjax.text.spiece import Spiece
from bertjax.text.spiece_spec import spiece_spec
from bertjax.text.tokenizer import Tokenizer


def export_tokenizer(tokenizer: Tokenizer, model: ModelConfig, folder: Path) -> None:
    tokenizer.save(folder)
    engine = tokenizer.engine
    spec = spiece_spec(engine) if isinstance(engine, Spiece) else engine.spec
    # bertjax ignores the post-processor, so the saved fingerprint still holds.
    spec = spec | {"post_processor": _post_processor(tokenizer, model)}
    files.write_atomically(folder / "tokenizer.json", json.dumps(spec, ensure_ascii=False).encode())
    settings = json.dumps(_settings(tokenizer, model), indent=2) + "\n"
    files.write_atomically(folder / "tokenizer_config.json", settings.encode())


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


def _settings(tokenizer: Tokenizer, model: ModelConfig) -> Spec:
    roles = dataclasses.asdict(tokenizer.specials)
    if model.direction != "both":
        roles |= {"bos": tokenizer.separator, "eos": tokenizer.separator}
    types = ["token_type_ids"] if model.direction == "both" and model.token_types > 1 else []
    return {
        # A model's own class, such as BertTokenizer, would rebuild the pipeline its own way.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.max_positions,
        "model_input_names": ["input_ids", *types, "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": tokenizer.piece(i) for role, i in roles.items() if i is not None},
    }
