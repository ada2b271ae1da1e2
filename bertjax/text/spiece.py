"""Runs a SentencePiece model with the `sentencepiece` library."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import sentencepiece
import tokenizers

from bertjax.text.assembly import Casing, normalizer
from bertjax.text.encoding import SPACE_MARKER, Encoding, marked_word_starts
from bertjax.upgrades import added_to_hash


class Spiece:
    """`model` is the content of a .model file. `casing` is applied before it sees the text."""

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
        return Encoding(result["ids"], offsets, marked_word_starts(text, pieces, offsets))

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
