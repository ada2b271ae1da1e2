"""The one interface, on released vocabularies and on new ones of every kind."""

import json
import pickle
import typing

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from bertjax.config import TokenizerConfig, TokenizerKind
from bertjax.errors import UserError
from bertjax.tokenizer.loading import load_tokenizer
from bertjax.tokenizer.pipeline import past_accents

UNCASED = "google-bert/bert-base-uncased"
CASED = "google-bert/bert-base-cased"
MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
GPT2 = "openai-community/gpt2"

every_kind = pytest.mark.parametrize("kind", typing.get_args(TokenizerKind))
awkward = [
    " ",
    "\n",
    "\r\n",
    "\t",
    "İ",
    "e\u0301",
    "東",
    "🙂",
    "한",
    "[SEP]",
    "[MASK]",
    "<|endoftext|>",
]
texts = st.lists(st.sampled_from(awkward) | st.text(max_size=5), max_size=8).map("".join)


def pieces(tokenizer, text, **options):
    return [tokenizer.piece(index) for index in tokenizer.encode(text, **options).ids]


def words(tokenizer, text):
    encoding = tokenizer.encode(text)
    starts = [a for (a, _), new in zip(encoding.offsets, encoding.word_starts, strict=True) if new]
    return [text[a:b] for a, b in zip(starts, [*starts[1:], len(text)], strict=True)]


def test_casing_comes_from_the_checkpoint(released, released_tokenizer):
    assert released_tokenizer(MULTILINGUAL).encode("한국 Zürich").ids == [48556, 19985]
    with pytest.raises(UserError, match=r"tokenizer\.lowercase is True.*Leave the setting out"):
        load_tokenizer(released(MULTILINGUAL), TokenizerConfig(lowercase=True))
    with pytest.raises(UserError, match=r"tokenizer\.strip_accents is False"):
        load_tokenizer(released(UNCASED), TokenizerConfig(lowercase=True, strip_accents=False))


def test_released_vocabularies_treat_accents_as_they_always_did(released_tokenizer):
    assert pieces(released_tokenizer(UNCASED), "ガス schön") == ["カ", "##ス", "sc", "##hon"]
    multilingual = released_tokenizer(MULTILINGUAL)
    assert multilingual.decode(multilingual.encode("ガス").ids) == "ガス"


@every_kind
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "Zürich ガス"),
        ({"lowercase": True}, "zürich ガス"),
        ({"strip_accents": True}, "Zurich カス"),
        ({"lowercase": True, "strip_accents": True}, "zurich カス"),
    ],
)
def test_new_vocabularies_save_two_switches(trained, tmp_path, kind, settings, expected):
    trained(kind, **settings).save(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.encode("Zürich ガス").ids) == expected
    assert tokenizer.lowercase == ("lowercase" in settings)
    assert tokenizer.strip_accents == ("strip_accents" in settings)


def test_nfc_is_off_unless_asked_for_and_then_recorded(released, released_tokenizer, tmp_path):
    plain = released_tokenizer(CASED)
    assert plain.encode("caf\u00e9").ids == [20583]
    assert plain.encode("cafe\u0301").ids == [17287, 28310]
    load_tokenizer(released(CASED), TokenizerConfig(nfc=True)).save(tmp_path)
    composing = load_tokenizer(tmp_path)
    assert composing.nfc
    assert composing.encode("cafe\u0301").ids == [20583]
    assert composing.fingerprint != plain.fingerprint
    with pytest.raises(UserError, match=r"tokenizer\.nfc is False"):
        load_tokenizer(tmp_path, TokenizerConfig(nfc=False))


@every_kind
def test_nfc_works_in_every_kind(trained, tmp_path, kind):
    trained(kind).save(tmp_path)
    composed, decomposed = "sch\u00f6n 東", "scho\u0308n 東"
    assert trained(kind).encode(composed).ids != trained(kind).encode(decomposed).ids
    for tokenizer in trained(kind, nfc=True), load_tokenizer(tmp_path, TokenizerConfig(nfc=True)):
        assert tokenizer.encode(composed).ids == tokenizer.encode(decomposed).ids
        assert tokenizer.encode(decomposed).offsets[-1][1] == len(decomposed)


def test_offsets_are_code_points_of_the_original(released_tokenizer):
    multilingual, uncased = released_tokenizer(MULTILINGUAL), released_tokenizer(UNCASED)
    assert pieces(multilingual, "東京タワーへ") == ["東", "京", "タ", "##ワー", "##へ"]
    assert multilingual.encode("東京タワーへ").offsets == [(0, 1), (1, 2), (2, 3), (3, 5), (5, 6)]
    assert uncased.encode("İzmir  cafe\u0301").offsets[-1] == (7, 11)
    assert past_accents("İzmir  cafe\u0301", 11) == 12
    assert released_tokenizer(GPT2).encode("a🙂b").offsets == [(0, 1), (1, 2), (1, 2), (2, 3)]


def test_a_word_that_is_unspellable_or_too_long_is_unknown(released_tokenizer):
    uncased = released_tokenizer(UNCASED)
    assert pieces(uncased, "good🙂") == ["[UNK]"]
    assert pieces(uncased, "a\U00020000b") == ["a", "[UNK]", "b"]
    assert len(pieces(uncased, "a" * 100)) == 50
    assert pieces(uncased, "a" * 101) == ["[UNK]"]


def test_sentencepiece_offsets_survive_normalizing_and_bytes(trained):
    assert trained("sentencepiece").encode("🙂b").offsets == [(0, 1)] * 4 + [(1, 2)]
    # Stripping turns the syllable into three letters of three bytes, and drops the accent.
    tokenizer = trained("sentencepiece", lowercase=True, strip_accents=True)
    assert tokenizer.encode("한E\u0301!").offsets == [(0, 1)] * 9 + [(1, 2), (3, 4)]


def test_special_spellings_are_plain_text(released_tokenizer):
    uncased, gpt2 = released_tokenizer(UNCASED), released_tokenizer(GPT2)
    assert uncased.encode("a [SEP] b").ids == [1037, 1031, 19802, 1033, 1038]
    assert gpt2.encode("a<|endoftext|>b").ids == [64, 27, 91, 437, 1659, 5239, 91, 29, 65]
    assert gpt2.encode("a<|endoftext|>b", allow=["<|endoftext|>"]).ids == [64, 50256, 65]
    encoding = uncased.encode("a [MASK] [SEP]", allow=["[MASK]"])
    assert encoding.ids == [1037, 103, 1031, 19802, 1033]
    assert encoding.offsets == [(0, 1), (2, 8), (9, 10), (10, 13), (13, 14)]
    with pytest.raises(UserError, match=r"\[MASK\] is not a special token.*endoftext"):
        gpt2.encode("a", allow=["[MASK]"])


@every_kind
def test_an_allowed_mask_takes_the_place_of_a_word(trained, kind):
    tokenizer = trained(kind)
    expected = [*pieces(tokenizer, "Zürich"), "[MASK]", *pieces(tokenizer, ". [SEP]")]
    assert pieces(tokenizer, "Zürich [MASK]. [SEP]", allow=["[MASK]"]) == expected
    assert "[SEP]" not in expected


def test_gpt2_gives_back_the_text(released_tokenizer):
    gpt2 = released_tokenizer(GPT2)
    assert gpt2.decode(np.array([64, 837, 275, 466, 299, 470])) == "a , b do n't"
    assert [e.ids for e in gpt2.encode_batch(["Paris", " Paris"])] == [[40313], [6342]]
    assert gpt2.decode([8582]) == "\ufffd"
    assert gpt2.decode([8582, 25081, 50256]) == "🙂<|endoftext|>"


@given(text=texts)
@example(text="  a\0 <0x41> ▅ \n\n")
def test_any_text_round_trips(released_tokenizer, trained, text):
    for tokenizer in released_tokenizer(GPT2), trained("byte-bpe"):
        assert tokenizer.decode(tokenizer.encode(text).ids) == text
    tokenizer = trained("sentencepiece")
    assert tokenizer.decode(tokenizer.encode(text).ids) == text.replace("▁", " ")


@every_kind
@pytest.mark.parametrize("settings", [{}, {"lowercase": True, "strip_accents": True, "nfc": True}])
@given(text=texts)
def test_any_text_gives_ordinary_ids_and_ordered_spans(trained, kind, settings, text):
    tokenizer = trained(kind, **settings)
    encoding = tokenizer.encode(text)
    assert tokenizer.encode_batch([text, "", text])[::2] == [encoding, encoding]
    assert len(encoding.ids) == len(encoding.offsets) == len(encoding.word_starts)
    assert not tokenizer.control_ids & set(encoding.ids)
    assert all(0 <= start < end <= len(text) for start, end in encoding.offsets)
    assert encoding.offsets == sorted(encoding.offsets)
    assert all(encoding.word_starts[:1])


def test_word_starts_follow_words_not_markers(released_tokenizer):
    assert released_tokenizer(UNCASED).encode("한국").word_starts == [True] + [False] * 5
    assert words(released_tokenizer(CASED), "Kowalczyk U.S.") == ["Kowalczyk ", "U", ".", "S", "."]
    assert words(released_tokenizer(GPT2), "Mr Kowalczyk, hi") == ["Mr", " Kowalczyk", ",", " hi"]


def test_sentencepiece_words_end_at_white_space_or_in_unspaced_scripts(trained):
    found = words(trained("sentencepiece"), "Zo🙂ba Kowal\nna 他住ab")
    assert found == ["Zo🙂ba", " Kowal", "\n", "na", " 他", "住", "ab"]


@every_kind
def test_saving_and_pickling_change_nothing(trained, prose, tmp_path, kind):
    tokenizer = trained(kind, lowercase=True)
    expected = tokenizer.encode_batch(prose[:20])
    tokenizer.save(tmp_path / "new" / "folder")
    paths = [tmp_path / "new" / "folder", *(tmp_path / "new" / "folder").iterdir()]
    for copy in pickle.loads(pickle.dumps(tokenizer)), *map(load_tokenizer, paths):
        assert copy.encode_batch(prose[:20]) == expected
        for name in "kind", "specials", "control_ids", "vocab_size", "lowercase", "fingerprint":
            assert getattr(copy, name) == getattr(tokenizer, name)
    assert tokenizer.fingerprint != trained(kind).fingerprint


@every_kind
def test_the_saved_standard_file_gives_the_same_ids_in_its_own_library(trained, tmp_path, kind):
    trained(kind).save(tmp_path)
    text = "Zürich (b), schön 東京\nkamo 🙂"
    if kind == "sentencepiece":
        ids = sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model")).encode(text)
    else:
        library = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        ids = library.encode(text, add_special_tokens=False).ids
    assert ids == trained(kind).encode(text).ids


def test_fingerprints_stay_as_token_stores_recorded_them(released_tokenizer):
    assert released_tokenizer(UNCASED).fingerprint.startswith("27eeb1ca")
    assert released_tokenizer(GPT2).fingerprint.startswith("4fb38623")


def test_a_saved_tokenizer_that_was_edited_is_refused(trained, tmp_path):
    trained("byte-bpe").save(tmp_path)
    spec = json.loads((tmp_path / "tokenizer.json").read_bytes())
    spec["model"]["merges"].pop()
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(UserError, match="has changed since it was saved"):
        load_tokenizer(tmp_path)


@every_kind
def test_bad_ids_and_bad_text_are_named(trained, kind):
    tokenizer = trained(kind)
    for index in -1, tokenizer.vocab_size:
        with pytest.raises(UserError, match=f"no token {index}"):
            tokenizer.decode([index])
    with pytest.raises(UserError, match=r"not valid Unicode near 'caf\\udce9'"):
        tokenizer.encode("caf\udce9")
