"""Rewrites a SentencePiece model, with its casing, as a tokenizer.json."""

import json
import re
from typing import Any

import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from bertjax.errors import UserError
from bertjax.text.assembly import added_token, normalizer
from bertjax.text.encoding import SPACE_MARKER
from bertjax.text.pipeline import Spec
from bertjax.text.spiece import Spiece

_SCHEMA: Any = sentencepiece_model_pb2
_PIECE = _SCHEMA.ModelProto.SentencePiece


def spiece_spec(engine: Spiece) -> Spec:
    proto = _SCHEMA.ModelProto.FromString(engine.model)
    library = tokenizers.Tokenizer(_model(proto))
    library.normalizer = _normalizer(proto.normalizer_spec, engine)
    library.pre_tokenizer = _pre_tokenizer(proto, engine)
    chain = [decoders.Replace(SPACE_MARKER, " "), decoders.ByteFallback(), decoders.Fuse()]
    if proto.normalizer_spec.add_dummy_prefix:
        chain.append(decoders.Strip(" ", left=1))
    library.decoder = decoders.Sequence(chain)
    specials = [
        added_token(index, engine.pieces[index], lstrip=index in engine.takes_space_before)
        for index in sorted(engine.special_ids)
    ]
    return json.loads(library.to_str()) | {"added_tokens": specials}


def _model(proto: Any) -> models.Model:
    rows, trainer = proto.pieces, proto.trainer_spec
    if trainer.model_type not in (trainer.UNIGRAM, trainer.BPE) or (
        trainer.treat_whitespace_as_suffix
    ):
        raise UserError(
            "transformers cannot run this SentencePiece model. Only unigram and BPE models that "
            "mark the start of a word can be exported."
        )
    unk = next(index for index, row in enumerate(rows) if row.type == _PIECE.UNKNOWN)
    if trainer.model_type == trainer.UNIGRAM:
        return models.Unigram([(row.piece, row.score) for row in rows], unk, trainer.byte_fallback)
    # SentencePiece joins the pair that makes the best piece, however that piece is split.
    scores = {row.piece: row.score for row in rows if row.type == _PIECE.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return models.BPE(
        {row.piece: index for index, row in enumerate(rows)},
        merges,
        unk_token=rows[unk].piece,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        # Gives a user-defined symbol its id, though no merge leads to it.
        ignore_merges=any(row.type == _PIECE.USER_DEFINED for row in rows),
    )


def _normalizer(rules: Any, engine: Spiece) -> normalizers.Normalizer:
    casing = normalizer(engine.casing, bert=False)
    chain = [] if casing is None else [casing]
    if rules.precompiled_charsmap:
        chain.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        chain.append(normalizers.Replace(Regex(r" {2,}"), " "))
        chain.append(normalizers.Replace(Regex(rf"\A |[ {SPACE_MARKER}]+\z"), ""))
    if rules.add_dummy_prefix:
        chain.append(normalizers.Prepend(SPACE_MARKER))
    return normalizers.Sequence(chain)


def _pre_tokenizer(proto: Any, engine: Spiece) -> pre_tokenizers.PreTokenizer:
    within_words = not any(SPACE_MARKER in piece[1:] for piece in engine.pieces)
    chain: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.Metaspace(SPACE_MARKER, prepend_scheme="never", split=within_words)
    ]
    if symbols := [row.piece for row in proto.pieces if row.type == _PIECE.USER_DEFINED]:
        longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        chain.append(pre_tokenizers.Split(Regex(longest_first), "isolated"))
    # Unigram would match the spelling of a byte or a special token. Cutting it before its first
    # letter stops that, and costs no other piece, since pieces do not span scripts.
    cuts = [r"<0(?=x[0-9A-F]{2}>)"]
    for index in sorted(engine.special_ids):
        if parts := re.fullmatch(r"(\W+)([A-Za-z].*)", engine.pieces[index]):
            cuts.append(f"{re.escape(parts[1])}(?={re.escape(parts[2])})")
    chain.append(pre_tokenizers.Split(Regex("|".join(cuts)), "merged_with_previous"))
    return pre_tokenizers.Sequence(chain)
