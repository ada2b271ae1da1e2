import gzip
import io
import random

import pytest
import sentencepiece
import transformers

from bertjax.config import ModelConfig, TokenizerConfig
from bertjax.tokenizer.exporting import export_tokenizer
from bertjax.tokenizer.loading import load_tokenizer
from bertjax.tokenizer.training import train_tokenizer
from tests.support import documents

KINDS = ["wordpiece", "byte-bpe", "word-bpe", "sentencepiece"]
BERT, GPT = ModelConfig(), ModelConfig(direction="left", token_types=0)
TEXTS = [
    "Kalo minu, PERA sito.",
    "Zürich schön, cafe\u0301 and café; İstanbul ΟΔΟΣ ﬁn",
    "東京タワーへ行く。ガス 한국어 🙂",
    "  kalo   mi\tnu \n\npe\r\nra  ",
    "a , b do n't\u00a0ka\u200blo ▁mi <0x41>",
    " ",
    "",
]
PROSE = documents(40) + ["Zürich schön café 東京 ガス, (b) [x] <y> 0 1 4"] * 20


def exported(tokenizer, model, folder):
    export_tokenizer(tokenizer, model, folder)
    # The model's type decides which class AutoTokenizer would like to use.
    config = transformers.BertConfig if model is BERT else transformers.GPT2Config
    config().save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_ids(ours, theirs):
    rng = random.Random(0)
    parts = [word for text in TEXTS for word in text.split()] + [" ", "  ", "\n"] * 4
    mixed = ["".join(rng.choices(parts, k=8)) for _ in range(100)]
    for text in TEXTS + documents(20, seed=1) + mixed:
        assert theirs(text, add_special_tokens=False).input_ids == ours.encode(text).ids, text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "casing", [{}, {"lowercase": True, "nfc": True}, {"strip_accents": True}], ids=str
)
def test_transformers_and_bertjax_read_the_same_ids_from_an_export(tmp_path, kind, casing):
    ours = train_tokenizer([PROSE], TokenizerConfig(kind=kind, vocab_size=380, **casing))
    bert, gpt = exported(ours, BERT, tmp_path / "bert"), exported(ours, GPT, tmp_path / "gpt")
    assert_same_ids(ours, bert)
    assert_same_ids(ours, gpt)
    assert load_tokenizer(tmp_path / "bert").fingerprint == ours.fingerprint
    assert len(bert) == len(gpt) == ours.vocab_size

    first, second = (ours.encode(text).ids for text in TEXTS[:2])
    cls, sep = ours.specials.cls, ours.specials.sep
    pair = bert(*TEXTS[:2])
    assert pair.input_ids == [cls, *first, sep, *second, sep]
    assert pair.token_type_ids == [0] * (len(first) + 2) + [1] * (len(second) + 1)
    assert dict(gpt(TEXTS[0])) == {"input_ids": first, "attention_mask": [1] * len(first)}
    assert gpt.eos_token_id == ours.separator
    assert gpt.decode(second) == ours.decode(second)

    text = "Kalo [MASK] minu[SEP] a<|endoftext|>b"
    allowed = ours.encode(text, allow=bert.all_special_tokens).ids
    assert bert(text).input_ids[1:-1] == allowed
    assert bert(text, split_special_tokens=True).input_ids[1:-1] == ours.encode(text).ids


def test_equally_good_splits_are_settled_alike(tmp_path, data_path):
    names = ["books/1342_pride_and_prejudice.txt.gz", "enwiki/AA/wiki_01.gz"]
    prose = [gzip.decompress(data_path(f"corpus/{name}").read_bytes()).decode() for name in names]
    texts = [text[start : start + 2000] for text in prose for start in range(0, 300_000, 2000)]
    ours = train_tokenizer([texts], TokenizerConfig(kind="sentencepiece", vocab_size=4096))
    # A repeated character gives the same pieces in many orders.
    texts += [character * count for character in ".-0 *la=" for count in range(2, 30)]
    expected = [encoding.ids for encoding in ours.encode_batch(texts)]
    assert exported(ours, GPT, tmp_path)(texts).input_ids == expected


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_a_sentencepiece_model_with_the_trainers_own_defaults_converts(tmp_path, model_type):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter(PROSE),
        model_writer=model,
        model_type=model_type,
        vocab_size=100,
        user_defined_symbols=["PERA"],
        minloglevel=2,
    )
    (tmp_path / "own.model").write_bytes(model.getvalue())
    ours = load_tokenizer(tmp_path / "own.model")
    assert_same_ids(ours, exported(ours, GPT, tmp_path / "out"))


@pytest.mark.parametrize(
    ("name", "model"), [("google-bert/bert-base-uncased", BERT), ("openai-community/gpt2", GPT)]
)
def test_a_released_tokenizer_comes_back_as_it_was(tmp_path, released, name, model):
    original = transformers.AutoTokenizer.from_pretrained(released(name))
    copy = exported(load_tokenizer(released(name)), model, tmp_path)
    assert dict(copy(TEXTS)) == dict(original(TEXTS))
    assert copy.special_tokens_map.items() <= original.special_tokens_map.items()
