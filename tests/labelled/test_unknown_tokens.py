import pytest

from bertjax.config import TokenizerConfig
from bertjax.errors import UserError
from bertjax.labelled.items import Dataset, Item
from bertjax.labelled.subjects import check_unknown_tokens
from bertjax.tokenizer.loading import find_tokenizer


def test_many_unknown_tokens_stop_training_and_a_few_are_logged(tmp_path, caplog):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\n")
    tokenizer = find_tokenizer(str(tmp_path), TokenizerConfig())

    def check(text, stop):
        check_unknown_tokens(tokenizer, Dataset("a.csv", "classify", [Item((text,))]), stop)

    check("cat " * 9 + "猫", stop=True)
    check("cat 小花猫", stop=False)
    assert "10.0% of the tokens in a.csv" in caplog.text and "75.0%" in caplog.text
    with pytest.raises(UserError, match=r"75.0% .*bert-base-chinese.*--allow-unknown"):
        check("cat 小花猫", stop=True)
