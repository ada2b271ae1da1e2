import json

import pytest

from bertjax.config import Reading
from bertjax.errors import UserError
from bertjax.labelled.inputs import table_inputs
from bertjax.labelled.schemas import CLASSIFY, EMBED, SCHEMAS
from bertjax.labelled.user_files import read_own, read_rows

BY_CUSTOMER = Reading(group_column="customer")
ROWS = {
    "classify": {"text": "a fine day", "label": "good"},
    "multilabel": {"text": "a fine day", "labels": "a;b"},
    "regress": {"text": "a fine day", "score": 0.5},
    "tag": {"tokens": ["in", "Oslo"], "tags": ["O", "B-LOC"]},
    "span": {"question": "Where?", "context": "It is in Oslo.", "answer": "Oslo"},
    "choice": {"question": "Where?", "choices": ["Oslo", "Rome"], "label": "Oslo"},
    "embed": {"anchor": "a fine day", "positive": "nice weather"},
    "lm": {"prompt": "a fine day", "completion": " indeed"},
}


@pytest.fixture
def read(tmp_path):
    def read(content, kind="classify", reading=BY_CUSTOMER, like=None, name="own.csv"):
        (path := tmp_path / name).write_text(content, encoding="utf-8")
        return read_own(str(path), (SCHEMAS | {"embed": EMBED})[kind], reading, like or Reading())

    return read


def groups(dataset):
    return [item.group for item in dataset.items]


@pytest.mark.parametrize("kind", ROWS)
def test_every_kind_reads_groups_from_files_and_tables(read, kind):
    rows = [{"Customer": each, **ROWS[kind]} for each in (7, 7.0, " ann ", "007")]
    from_file = read("\n".join(map(json.dumps, rows)), kind, name="own.jsonl")
    schema = (SCHEMAS | {"embed": EMBED})[kind]
    for dataset in (from_file, read_rows(rows, "rows", schema, BY_CUSTOMER)):
        assert groups(dataset) == ["7", "7", "ann", "007"]
        assert dataset.read_as.group_column == "Customer"
    assert groups(read_rows([ROWS[kind]], "dev", schema, BY_CUSTOMER, from_file.read_as)) == [""]


def test_the_group_is_taken_for_neither_text_nor_label(read):
    content = "document,category,remark,verdict\n" + "".join(
        f"d{n // 2},c{n // 2},this is remark {n},{'ab'[n % 2]}\n" for n in range(6)
    )
    by_name = read(content, reading=Reading(group_column="document", label_column=("verdict",)))
    assert by_name.read_as.text_column == ("remark",)
    fewer = "\n".join(line.partition(",")[2] for line in content.splitlines())
    by_number = read(fewer, reading=Reading(group_column="1"))
    assert by_number.labels == ("a", "b") and groups(by_number)[1:3] == ["c0", "c1"]
    rows = [{"document": "d9", "said": "some new words"}]
    [row] = table_inputs(rows, CLASSIFY, Reading(), 1, by_name.read_as)
    assert row.item.texts == ("some new words",)
    with pytest.raises(UserError, match="both the group and the label"):
        read(fewer, reading=Reading(group_column="verdict", label_column=("verdict",)))


def test_a_text_is_a_group_only_by_name(read):
    content = "query,passage,label\nwho won,Ann won it,1\nwho won,It rained all day,0\n"
    with pytest.raises(UserError, match="--text-column query passage"):
        read(content, reading=Reading(group_column="query"))
    train = read(content, reading=Reading(group_column="query", text_column=("query", "passage")))
    later = read(content, reading=Reading(), like=train.read_as)
    assert groups(later) == ["who won"] * 2 and later.items[0].texts == ("who won", "Ann won it")


def test_only_the_training_file_must_have_every_group(read):
    content = "customer,text,label\nann,one text,a\n,another text,b\n"
    with pytest.raises(UserError, match="line 3, has no group in 'customer'"):
        read(content)
    with pytest.raises(UserError, match=r"no column 'customer' \(see --group-column\)"):
        read("text,label\none text,a\n")
    assert groups(read(content, like=BY_CUSTOMER)) == ["ann", ""]
    assert groups(read(content, reading=Reading(), like=BY_CUSTOMER)) == ["ann", ""]
    with pytest.raises(UserError, match="no column 'shop'"):
        read(content, reading=Reading(group_column="shop"), like=BY_CUSTOMER)


def test_a_word_on_each_row_keeps_its_sentences(read):
    content = "customer,word,tag\nann,in,O\nann,Oslo,B-LOC\n\nann,to,O\nann,Rome,B-LOC\n\nbo,so,O\n"
    assert groups(read(content, "tag")) == ["ann", "ann", "bo"]


@pytest.mark.parametrize(
    ("name", "kind", "content"),
    [
        ("own.conll", "tag", "in O\nOslo B-LOC\n\nto O\nRome B-LOC\n"),
        ("own.txt", "lm", "Once upon a time\n"),
        ("own.txt", "classify", "__label__a one text\n__label__b another text\n"),
    ],
)
def test_a_format_without_columns_refuses_the_flag(read, name, kind, content):
    with pytest.raises(UserError, match="--group-column"):
        read(content, kind, name=name)
    assert set(groups(read(content, kind, like=BY_CUSTOMER, name=name))) == {""}
