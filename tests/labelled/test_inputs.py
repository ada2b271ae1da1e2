import dataclasses
import json

import pytest

from bertjax.config import PredictConfig, Reading
from bertjax.errors import UserError
from bertjax.labelled.inputs import open_inputs
from bertjax.labelled.schemas import SCHEMAS


@pytest.fixture
def opened(tmp_path):
    def opened(name, content, kind="classify", texts=1, hint=(), labels=(), **flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        like = Reading(text_column=hint)
        return open_inputs(
            str(tmp_path / name), SCHEMAS[kind], Reading(**flags), texts, like, labels
        )

    return opened


def texts(inputs):
    assert all((row.item is None) == bool(row.problem) for row in inputs)
    return [row.item and row.item.texts for row in inputs]


def test_labels_are_never_read_as_the_text(opened):
    with pytest.raises(UserError, match="--text-column"):
        opened("a.csv", "id,label\n1,pos\n2,neg\n")


@pytest.mark.parametrize("name, header", [("a.txt", ""), ("a.csv", "text\n")])
def test_a_blank_line_keeps_its_place(opened, name, header):
    inputs = opened(name, header + "one\n\nthree\n")
    assert inputs.columns == ("text",) and texts(inputs) == [("one",), None, ("three",)]


def test_bad_csv_rows_keep_what_they_had(opened):
    content = 'id,text\n1,é\n2,a,b\n3,\n4,"open\n5,'.encode() + b"caf\xff\n6,last\n"
    inputs = opened("a.csv", content, encoding="utf-8")
    assert texts(inputs) == [("é",), None, None, None, None, ("last",)]
    assert [row.values["text"] for row in inputs] == ["é", "a,b", "", '"open', "caf\ufffd", "last"]
    assert "a.csv, line 6, is not valid utf-8" in list(inputs)[4].problem


def test_bad_json_rows_keep_what_they_had(opened):
    lines = [
        '{"text": "cu',
        '{"text": "a"}',
        '{"text": 5}',
        '{"text": "\\ud83d"}',
        "[1]",
        '{"n": 1}',
    ]
    inputs = opened("a.jsonl", "\n".join(lines))
    assert texts(inputs) == [None, ("a",), None, None, None, None]
    assert inputs.columns == ("unread", "text", "n")
    assert next(iter(inputs)).values == {"unread": lines[0]}


def test_the_model_decides_between_one_text_and_two(opened):
    content = "question,sentence,label\na,b,\n"
    assert texts(opened("a.csv", content, texts=2)) == texts(opened("a.csv", content, texts=0))
    assert texts(opened("a.csv", content, hint=("question",))) == [("a",)]
    assert texts(opened("a.csv", "Frage,Antwort\na,b\n", texts=2, hint=("Antwort", "Frage"))) == [
        ("b", "a")
    ]
    with pytest.raises(UserError, match="the two texts"):
        opened("a.csv", "id,text\n1,a\n", texts=2)


def test_tagging_takes_conll_word_lists_and_plain_text(opened):
    for name, content, words in [
        ("a.txt", "Ana B-PER\nleft O\n", ("Ana", "left")),
        ("a.jsonl", '{"tokens": ["Ana", "left"]}', ("Ana", "left")),
        ("b.txt", "Ana left\n", None),
    ]:
        (row,) = opened(name, content, "tag")
        assert (row.item.texts, row.item.words, row.item.label) == (("Ana left",), words, None)


def test_squad_gives_a_row_for_each_question(opened):
    questions = [{"id": name, "question": f"{name}?"} for name in "ab"]
    content = json.dumps({"data": [{"paragraphs": [{"context": "c", "qas": questions}]}]})
    rows = list(opened("a.json", content, "span", 2))
    assert len(rows) == 2 and rows[1].values == {"id": "b", "question": "b?", "context": "c"}


def test_choices_need_no_label(opened):
    (row,) = opened("a.csv", "question,choice_2,choice_1\nq,b,a\n", "choice", 0)
    assert row.item.choices == ("a", "b")


@pytest.mark.parametrize(
    "content",
    [
        "text\tlabel\na good film\tpos\na bad film\tneg\n",
        "text,label\na good film,pos\na bad film,neg\n",
        "a good film\t1\na bad film\t0\n",
    ],
)
def test_a_table_in_a_text_file_is_read_as_in_training(opened, content):
    assert texts(opened("a.txt", content)) == [("a good film",), ("a bad film",)]


@pytest.mark.parametrize(
    "content",
    [
        "\tOne, two\n\tthree, four\n",
        "Text, please\na\tb\nc\n",
        "Question, answer\nWhy, then?\nSo, there\n",
    ],
)
def test_indents_commas_and_a_stray_tab_make_no_table(opened, content):
    assert texts(opened("a.txt", content)) == [(line.strip(),) for line in content.splitlines()]


@pytest.mark.parametrize(
    "content, labels, expected",
    [
        ("The DT\ncat NN\n", ("DT", "NN"), ["The cat"]),
        ("The DT B-NP x\ncat NN I-NP x\n", ("DT", "NN"), ["The cat"]),
        ("Ana U-PER\nNew B-LOC\nYork L-LOC\n", ("O", "B-PER", "B-LOC"), ["Ana New York"]),
        ("The cat\nA dog\n", ("DT", "NN"), ["The cat", "A dog"]),
        ("Ana left .\nBo came .\n", ("NN", "."), ["Ana left .", "Bo came ."]),
    ],
)
def test_the_model_s_tags_tell_conll_from_plain_text(opened, content, labels, expected):
    assert texts(opened("a.txt", content, "tag", labels=labels)) == [(t,) for t in expected]


def test_predict_has_no_settings_for_reading_labels():
    names = {field.name for field in dataclasses.fields(PredictConfig)}
    assert "delimiter" in names and not names & {"label_separator", "decimal", "choice_label"}
