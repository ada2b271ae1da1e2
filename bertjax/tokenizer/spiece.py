"""Runs a SentencePiece model with its own library, and converts it to a tokenizer.json."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from bertjax.errors import UserError
from bertjax.tokenizer.pipeline import (
    SPACE_MARKER,
    Casing,
    Encoding,
    Spec,
    added_token,
    normalizer,
    sentencepiece_word_starts,
)
from bertjax.upgrades import added_to_hash

_SCHEMA: Any = sentencepiece_model_pb2
_PIECE = _SCHEMA.ModelProto.SentencePiece


class Spiece:
    """A tokenizer that `sentencepiece` runs, after `casing`. `model` is a .model file's content."""

    def __init__(self, model: bytes, casing: Casing, mask: int | None) -> None:
        self._arguments = (model, casing, mask)
        self.model, self.casing = model, casing
        self._library = library = sentencepiece.SentencePieceProcessor(model_proto=model)
        every = range(library.GetPieceSize())
        self.pieces = [library.IdToPiece(index) for index in every]
        self.special_ids = frozenset(
            i for i in every if library.IsControl(i) or library.IsUnknown(i)
        )
        # In training, a mask hides a piece together with the space before it.
        self.takes_space_before = frozenset(() if mask is None else (mask,))
        self.takes_space_after: frozenset[int] = frozenset()
        self._normalizer = normalizer(casing, bert=False)
        # Makes a token of each character, to learn where the normalizer took it from.
        self._aligner = tokenizers.Tokenizer(tokenizers.models.BPE({"?": 0}, [], unk_token="?"))
        self._aligner.normalizer = self._normalizer

    def __reduce__(self) -> tuple[type, tuple[bytes, Casing, int | None]]:
        return Spiece, self._arguments

    def encode(self, texts: Sequence[str]) -> list[Encoding]:
        return [self._encode(text) for text in texts]

    def _encode(self, text: str) -> Encoding:
        plain = self._normalizer.normalize_str(text) if self._normalizer else text
        result: Any = self._library.Encode(plain, return_type="offset_mapping")
        pieces, offsets = result["pieces"], result["offsets"]
        # The library gives a character's span only to the last of its pieces.
        for index in reversed(range(len(pieces) - 1)):
            start, end = offsets[index]
            if start == end and pieces[index] != SPACE_MARKER:
                offsets[index] = (start, min(start + 1, len(plain)))
        if plain != text and not text.isascii():
            spans = [*self._aligner.encode(text).offsets, (len(text), len(text))]
            offsets = [(spans[a][0], spans[b - 1][1] if b > a else spans[a][0]) for a, b in offsets]
        return Encoding(result["ids"], offsets, sentencepiece_word_starts(text, pieces, offsets))

    def decode(self, ids: Sequence[int]) -> str:
        # The library would drop control tokens, and spell the unknown one as a question mark.
        parts: list[str] = []
        for special, group in itertools.groupby(ids, self.special_ids.__contains__):
            run = list(group)
            if special:
                parts += [self.pieces[index] for index in run]
                continue
            text = self._library.Decode(run)
            # The library takes each run for the start of a text, and may drop its first space.
            if parts and self.pieces[run[0]].startswith(SPACE_MARKER) and text[:1] != " ":
                parts.append(" ")
            parts.append(text)
        return "".join(parts)

    def identity(self) -> Any:
        casing = [self.casing.lowercase, self.casing.strip_accents, self.casing.nfc]
        model = hashlib.sha256(self.model).hexdigest()
        return {"model": model, "casing": casing} | added_to_hash(self.casing)

    def files(self) -> dict[str, bytes]:
        return {"spiece.model": self.model}


def spiece_spec(engine: Spiece) -> Spec:
    """Returns the content of a tokenizer.json that gives the model's ids, for export."""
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
