"""Assembles the tokenizer.json of each kind from standard components."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from bertjax.config import TokenizerKind

CONTINUATION = "##"
END_OF_WORD = "</w>"


class Casing(NamedTuple):
    """What is done to text before it is cut into pieces."""

    lowercase: bool
    strip_accents: bool
    nfc: bool


def normalizer(casing: Casing, *, bert: bool) -> normalizers.Normalizer | None:
    """With `bert`, also drops control characters and sets Chinese characters apart."""
    chain: list[normalizers.Normalizer] = [normalizers.NFC()] if casing.nfc else []
    if bert or casing.lowercase or casing.strip_accents:
        chain.append(
            normalizers.BertNormalizer(
                clean_text=bert,
                handle_chinese_chars=bert,
                strip_accents=casing.strip_accents,
                lowercase=casing.lowercase,
            )
        )
    return normalizers.Sequence(chain) if len(chain) > 1 else next(iter(chain), None)


def pre_tokenizer(kind: TokenizerKind) -> pre_tokenizers.PreTokenizer:
    if kind == "byte-bpe":
        return pre_tokenizers.ByteLevel(add_prefix_space=False)
    return pre_tokenizers.BertPreTokenizer()


def assemble(
    kind: TokenizerKind,
    vocab: dict[str, int],
    merges: Sequence[tuple[str, str]],
    casing: Casing,
    unk: str | None,
) -> dict[str, Any]:
    """The content of a tokenizer.json, as yet without special tokens."""
    if kind == "wordpiece":
        library = tokenizers.Tokenizer(models.WordPiece(vocab, unk_token=unk or "[UNK]"))
        library.decoder = decoders.WordPiece(CONTINUATION, cleanup=False)
    elif kind == "word-bpe":
        library = tokenizers.Tokenizer(
            models.BPE(
                vocab, list(merges), unk_token=unk or "<unk>", end_of_word_suffix=END_OF_WORD
            )
        )
        library.decoder = decoders.BPEDecoder(END_OF_WORD)
    else:
        library = tokenizers.Tokenizer(models.BPE(vocab, list(merges)))
        library.decoder = decoders.ByteLevel()
        library.post_processor = processors.ByteLevel(trim_offsets=False)
    library.normalizer = normalizer(casing, bert=kind != "byte-bpe")
    library.pre_tokenizer = pre_tokenizer(kind)
    if kind == "wordpiece" and "[CLS]" in vocab and "[SEP]" in vocab:
        library.post_processor = processors.BertProcessing(
            ("[SEP]", vocab["[SEP]"]), ("[CLS]", vocab["[CLS]"])
        )
    return json.loads(library.to_str())


def added_token(
    index: int, content: str, *, special: bool = True, lstrip: bool = False
) -> dict[str, Any]:
    """An entry of a tokenizer.json's added_tokens."""
    return {
        "id": index,
        "content": content,
        "single_word": False,
        "lstrip": lstrip,
        "rstrip": False,
        "normalized": not special,
        "special": special,
    }
