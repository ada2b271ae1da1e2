import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.labelled.items import Item
from tests.tiny_models import task_for

CASED, GPT2 = "google-bert/bert-base-cased", "openai-community/gpt2"
TAGS = ("O", "B-PER", "B-LOC", "I-LOC")


def sentence(words, tags=None, **more):
    return Item((" ".join(words),), tags and tuple(tags), words=tuple(words), **more)


def echoed(task, item):
    """The prediction of a model that has learnt its training labels perfectly."""
    [one] = task.encode([item])
    outputs = [np.eye(len(TAGS))[example.labels] for [example] in task.examples(item, one)]
    return one, task.predict(item, one, outputs)


def marked_pieces(task, one):
    piece = task.setting.tokenizer.piece
    return [piece(token) for each in one.sequences for token in each.tokens[each.marks]]


def test_a_word_with_no_pieces_keeps_its_place(released_tokenizer):
    task = task_for(released_tokenizer(CASED), "tag", labels=TAGS)
    tags = ["B-PER", "O", "O", "B-LOC"]
    one, found = echoed(task, sentence(["Ana", "\u200b", "left", "Oslo"], tags))
    assert marked_pieces(task, one) == ["Ana", "[UNK]", "left", "Oslo"]
    assert found["tags"] == tags
    assert [(e["start"], e["end"], e["label"]) for e in found["entities"]] == [
        (0, 3, "PER"),
        (11, 15, "LOC"),
    ]


def test_words_are_scored_and_not_pieces(released_tokenizer):
    task = task_for(released_tokenizer(CASED), "tag", labels=TAGS)
    item = sentence(["Kowalczyk", "U.S.", "left"], ["B-PER", "B-LOC", "O"])
    one, found = echoed(task, item)
    assert one.sequences[0].marks.tolist() == [1, 5, 9]
    assert [entity["text"] for entity in found["entities"]] == ["Kowalczyk", "U.S."]
    missed = found | {"tags": ["B-PER", "O", "O"]}
    scores = task.scores([item], [missed])
    assert (scores["recall"], scores["accuracy"]) == (0.5, pytest.approx(2 / 3))

    uncased = task_for(released_tokenizer("google-bert/bert-base-uncased"), "tag", labels=TAGS)
    assert len(uncased.encode([sentence(["한국", "left"])])[0].sequences[0].marks) == 2


def test_words_past_the_limit_are_tagged(released_tokenizer):
    task = task_for(released_tokenizer(CASED), "tag", labels=TAGS, length=128)
    item = sentence(["word"] * 299 + ["Oslo"], ["O"] * 299 + ["B-LOC"])
    one, found = echoed(task, item)
    assert one.windowed and max(len(each.tokens) for each in one.sequences) == 128
    assert found["tags"] == list(item.label)
    assert task.scores([item], [found])["recall"] == 1


@pytest.mark.parametrize(("name", "gpt"), [(CASED, False), (GPT2, True)])
@given(
    words=st.lists(st.text("abKow.東 \u200b", max_size=14), max_size=20),
    length=st.integers(8, 20),
    stride=st.integers(1, 30),
)
def test_each_word_is_read_once_at_its_first_piece(
    released_tokenizer, name, gpt, words, length, stride
):
    tokenizer = released_tokenizer(name)
    task = task_for(tokenizer, "tag", gpt, labels=TAGS, length=length, stride=stride)
    [one] = task.encode([sentence(words)])
    firsts = [(tokenizer.encode(f" {word}").ids or [tokenizer.specials.unk])[0] for word in words]
    assert marked_pieces(task, one) == [tokenizer.piece(first) for first in firsts]
    assert all(len(each.tokens) <= length for each in one.sequences)


@pytest.mark.parametrize(
    ("offset", "expected"), [(5, "d e f g h i"), (0, "a b c d e f"), (9, "f g h i j k")]
)
def test_document_context_fills_the_sequence(released_tokenizer, offset, expected):
    tokenizer, document = released_tokenizer(CASED), tuple("abcdefghijk")
    item = sentence(document[offset : offset + 2], ["O", "O"], document=document, offset=offset)
    task = task_for(tokenizer, "tag", labels=TAGS, length=8, document_context=True)
    one, found = echoed(task, item)
    assert tokenizer.decode(one.sequences[0].tokens[1:-1]) == expected
    assert marked_pieces(task, one) == list(item.words)
    assert task.scores([item], [found])["document_context"] is True
    assert (
        task_for(tokenizer, "tag", labels=TAGS).scores([item], [found])["document_context"] is False
    )


@pytest.mark.parametrize(("name", "gpt"), [(CASED, False), (GPT2, True)])
def test_entities_of_a_raw_text_have_its_offsets(released_tokenizer, name, gpt):
    task, item = (
        task_for(released_tokenizer(name), "tag", gpt, labels=TAGS),
        Item((" In  New\nYork!",)),
    )
    found = task.predict(item, *task.encode([item]), [np.eye(4)[[0, 2, 3, 0]]])
    assert found["words"] == ["In", "New", "York", "!"]
    [entity] = found["entities"]
    assert (entity["start"], entity["end"], entity["text"]) == (5, 13, "New\nYork")


def test_the_model_s_labels_decide_whether_entities_are_scored(released_tokenizer):
    tokenizer, items = released_tokenizer(CASED), [sentence("abc", ["B-PER", "0", "O"])]
    scores = task_for(tokenizer, "tag", labels=TAGS).scores(items, [{"tags": ["O"] * 3}])
    assert (scores["f1"], list(scores["per_class"])) == (0, ["PER"])
    plain = task_for(tokenizer, "tag", labels=("B", "I", "NOUN"))
    assert "confusion" in plain.scores([sentence("ab", "BI")], [{"tags": ["B", "I"]}])
