"""What becomes of an input before the model reads it."""

from types import SimpleNamespace

import pytest

from bertjax.config import Features, TaskSpec
from bertjax.errors import UserError
from bertjax.inference import features, inputs
from bertjax.inference.predicting import as_item

NETWORK = SimpleNamespace(tokenizer=SimpleNamespace(encode_batch=list, decode=str))


def test_ids_may_come_from_an_iterator():
    [item] = inputs.tokenized(NETWORK, [map(int, "567")])
    assert item.encoding.ids == [5, 6, 7]


def test_ids_have_no_words_to_embed():
    reader = SimpleNamespace(read=list)
    with pytest.raises(UserError, match="Input 1 is token ids, which have no word boundaries"):
        list(features.embed(NETWORK, reader, [[5, 6, 7]], Features(level="word")))


def test_a_context_may_stand_for_the_text_but_not_beside_it():
    spec = TaskSpec(kind="classify", labels=("a", "b"), texts=1)
    assert as_item({"context": "A"}, spec, 1).texts == ("A",)
    with pytest.raises(UserError, match="reads one text"):
        as_item({"context": "A", "text": "B"}, spec, 1)
