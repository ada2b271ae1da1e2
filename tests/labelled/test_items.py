import pytest

from bertjax.errors import UserError
from bertjax.labelled.items import Dataset, Item, label_key, match_labels

HEAD = ("CONTRADICTION", "ENTAILMENT", "NEUTRAL")


def dataset(*labels, kind="classify", **more):
    words = ("a", "b", "c") if kind == "tag" else None
    items = [
        Item(("a",), label, place=f"dev, line {n}", words=words)
        for n, label in enumerate(labels, 1)
    ]
    return Dataset("dev", kind, items, **more)


def matched(data, names):
    result = match_labels(data, names)
    assert result.labels == tuple(names)
    return [item.label for item in result.items]


def test_labels_match_by_name_not_order():
    data = dataset(
        "entailment", "neutral", "contradictory", None, spellings={"contradictory": "contradiction"}
    )
    assert matched(data, HEAD) == ["ENTAILMENT", "NEUTRAL", "CONTRADICTION", None]


def test_many_unknown_labels_are_refused():
    with pytest.raises(UserError, match=r"line 2, .*'maybe'.*CONTRADICTION, .*--labels"):
        match_labels(dataset("neutral", "maybe"), HEAD)


def test_numbered_outputs_match_numbers_alone():
    names = ("LABEL_0", "LABEL_1")
    assert matched(dataset("1", "0"), names) == ["LABEL_1", "LABEL_0"]
    assert matched(dataset("good", spellings={"1": "good"}), names) == ["LABEL_1"]
    for data, head in ((dataset("bad", "good"), names), (dataset("0", "1"), ("bad", "good"))):
        with pytest.raises(UserError, match="not one of the model's"):
            match_labels(data, head)


def test_the_key_ignores_form_but_not_meaning():
    assert label_key(" Not_Entailment") == label_key("not entailment") == label_key("NotEntailment")
    assert len(set(map(label_key, ["-1", "1", "1-2", "12", "A-", "A"]))) == 6


def test_a_few_labels_that_the_model_lacks_stay_with_a_warning(caplog):
    assert matched(dataset(*["neutral"] * 18, "new", "new"), HEAD)[-3:] == ["NEUTRAL", "new", "new"]
    assert "count as mistakes: new (2 of 20)" in caplog.text
    sets = dataset(*[("neutral",)] * 9, ("neutral", "new"), kind="multilabel")
    assert matched(sets, HEAD)[-1] == ("NEUTRAL", "new")


def test_unknown_tags_and_open_labels_stay_with_a_warning(caplog):
    tags = dataset(("b_per", "O", "B-GPE"), kind="tag")
    assert matched(tags, ("O", "B-PER")) == [("B-PER", "O", "B-GPE")]
    assert "B-GPE (1 of 3)" in caplog.text
    assert matched(dataset("neutral", "new", open_labels=True), HEAD) == ["NEUTRAL", "new"]


def test_a_match_of_o_alone_is_no_match():
    with pytest.raises(UserError, match="B-city"):
        match_labels(dataset(*[("O", "O", "B-city")] * 10, kind="tag"), ("O", "B-PER"))


def test_other_kinds_pass_through():
    data = dataset(0.5, kind="regress")
    assert match_labels(data, ("LABEL_0",)) is data
