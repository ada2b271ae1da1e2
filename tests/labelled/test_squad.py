import json

import pytest

from bertjax.errors import UserError
from bertjax.labelled.items import Answer
from bertjax.labelled.squad import read_squad

CONTEXT = " It  opened in (1987)."


@pytest.fixture
def read(tmp_path):
    def read(*questions):
        qas = [{"question": "When?", **question} for question in questions]
        text = json.dumps({"data": [{"paragraphs": [{"context": CONTEXT, "qas": qas}]}]})
        (tmp_path / "dev.json").write_text(text, encoding="utf-8-sig")
        return read_squad(str(tmp_path / "dev.json")).items

    return read


@pytest.mark.parametrize("start", [16, 16.0, "16"])
def test_answered_impossible_and_unlabelled_questions(read, start):
    answers = [{"text": "1987", "answer_start": start}]
    items = read(
        {"id": "a", "answers": answers},
        {"id": 7, "answers": [], "is_impossible": True, "plausible_answers": answers},
        {},
    )
    assert [(i.id, i.label) for i in items] == [
        ("a", (Answer("1987", 16),)),
        ("7", ()),
        ("2", None),
    ]
    assert items[0].texts == ("When?", CONTEXT)


@pytest.mark.parametrize(
    "questions, message",
    [
        ([{"id": "a"}, {"id": "a"}], "id a is used twice"),
        ([{"id": "a", "answers": [{"text": "x"}]}], "question a.*answer_start"),
        ([{"id": "a", "answers": {"text": ["x"]}}], 'question a.*"answers" is a list'),
        ([{"question": None}], 'article 1, paragraph 1.*"question"'),
        ([], "no questions"),
    ],
)
def test_mistakes_are_named(read, questions, message):
    with pytest.raises(UserError, match=message):
        read(*questions)


@pytest.mark.parametrize("text, message", [('{"data":\n[', "line 2"), ("[]", '"data" is a list')])
def test_other_files_are_refused(text, message, tmp_path):
    (tmp_path / "dev.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read_squad(str(tmp_path / "dev.json"))
