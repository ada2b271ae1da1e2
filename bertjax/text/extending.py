"""Adds control tokens to a tokenizer, without changing the ids of any text."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from bertjax.errors import UserError
from bertjax.text.assembly import added_token
from bertjax.text.pipeline import Pipeline
from bertjax.text.spiece import Spiece
from bertjax.text.tokenizer import Tokenizer


def with_control_tokens(
    tokenizer: Tokenizer, spellings: Sequence[str]
) -> tuple[Tokenizer, tuple[int, ...]]:
    """The tokenizer with any of these that it lacks, and the ids of them all."""
    engine = tokenizer.engine
    new = [spelling for spelling in spellings if spelling not in engine.pieces]
    if isinstance(engine, Spiece):
        engine = Spiece(_with_pieces(engine.model, new), engine.casing, tokenizer.specials.mask)
    else:
        added = [added_token(i, spelling) for i, spelling in enumerate(new, tokenizer.vocab_size)]
        engine = Pipeline(engine.spec | {"added_tokens": engine.spec["added_tokens"] + added})
    ids = tuple(map(engine.pieces.index, spellings))
    if plain := [engine.pieces[index] for index in ids if index not in engine.special_ids]:
        raise UserError(f"{plain[0]} is needed as a control token, but plain text produces it.")
    return dataclasses.replace(tokenizer, engine=engine), ids


def _with_pieces(model: bytes, spellings: Sequence[str]) -> bytes:
    from sentencepiece import sentencepiece_model_pb2

    messages: Any = sentencepiece_model_pb2
    proto = messages.ModelProto.FromString(model)
    for spelling in spellings:
        proto.pieces.add(piece=spelling, type=messages.ModelProto.SentencePiece.CONTROL)
    return proto.SerializeToString()
