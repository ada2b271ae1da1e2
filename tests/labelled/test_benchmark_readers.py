import tarfile

import pytest

from bertjax.errors import UserError
from bertjax.labelled.benchmarks import BENCHMARKS, read_split

MRPC = "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\r\n1\t1\t2\ta\tb\r\n0\t3\t4\tc\td\r\n"
SWAG = "sent1,sent2,ending0,ending1,ending2,ending3,label\n"


@pytest.fixture
def read(tmp_path):
    def read(name, text, split="dev"):
        (tmp_path / "rows.tsv").write_bytes(text.encode())
        (dataset,) = read_split(BENCHMARKS[name], str(tmp_path / "rows.tsv"), split)
        return dataset.items

    return read


def test_quotation_marks_in_tsv_are_text(read, caplog):
    items = read("sst2", 'sentence\tlabel\n"Fine, he said\t1\nplain\t0\nends"\t1\n')
    assert [item.texts for item in items] == [('"Fine, he said',), ("plain",), ('ends"',)]
    assert "has 3 examples" in caplog.text and "has 872" in caplog.text
    assert read("sst2", 'sentence\tlabel\n"Fine"\t1\n')[0].texts == ('"Fine"',)


@pytest.mark.parametrize("header", ["sentence\tlabel", '"sentence"\t"label"'])
def test_a_file_saved_again_with_quoting_gives_the_same_text(read, header):
    assert read("sst2", header + '\n"a ""fine"" film"\t1\n')[0].texts == ('a "fine" film',)


def test_a_short_row_is_named(read):
    items = read("mrpc", MRPC + "\r\n")
    assert [item.label for item in items] == ["equivalent", "not_equivalent"]
    assert (items[1].texts, items[1].id, items[1].place) == (("c", "d"), "1", "rows.tsv, line 3")
    with pytest.raises(
        UserError, match=r"rows.tsv, line 4, has 3 cells.* 5 .*#1 String, #2 String"
    ):
        read("mrpc", MRPC + "1\t5\t6\r\n\r\n")


def test_broken_qqp_rows_are_skipped_and_counted(read, caplog):
    header = "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n"
    items = read("qqp", header + '5\t1\t2\ta\t\t0\n6\t3\t4\t"Who\nis?"\tb\t1\n7\t5\t6\tc\td\t1\n')
    assert [item.id for item in items] == ["5", "7"]
    assert "Left out 2 lines" in caplog.text and "line 3" in caplog.text


def test_rows_with_no_agreed_label_are_skipped_and_counted(read, caplog):
    text = "gold_label\tsentence1\tsentence2\tlabel1\tlabel2\n-\ta\tb\tneutral\t\n"
    (item,) = read("snli", text + "neutral\tc\td\tentailment\t\n")
    assert item.label == "neutral" and "Left out 1 rows" in caplog.text


def test_the_gold_label_follows_any_number_of_annotators(read):
    text = "sentence1\tsentence2\tlabel1\tgold_label\na\tb\t" + "neutral\t" * 5 + "entailment\n"
    assert read("snli", text)[0].label == "entailment"


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("rte", "sentence1\tsentence2\tlabel\na\tb\t0\n", "line 2: '0' is not a label of rte"),
        ("stsb", "sentence1\tsentence2\tscore\na\tb\tnan\n", "line 2: the score 'nan'"),
        ("stsb", "sentence1\tsentence2\tscore\n\t\t65\n", "line 2 has no text"),
        ("mrpc", "sentence\tlabel\na\t1\n", "should start with a header.*#1 String"),
        ("sst2", "sentence\tlabel\n", "holds no sst2 examples"),
        ("sst2", "index\tsentence\n0\ta\n", "line 2 has no label"),
        ("swag", SWAG + '"a\nb",c,d,e,f,g,0\na,b,c,d,e,f,4\n', "line 4: the label '4'"),
        ("swag", SWAG + '"a,b,c,d,e,f,0\n', "line 2, has a quotation mark.*original file"),
        ("snli", '{"premise": "a", "label": "neutral"}\n' * 2, "line 1 lacks sentence2"),
        ("snli", '{"premise": \n', "line 1, is not valid JSON"),
    ],
)
def test_mistakes_are_named(read, name, text, message):
    with pytest.raises(UserError, match=message):
        read(name, text, "train")


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("stsb", "sentence1\tsentence2\tscore\na\tb\t1\n\tc\t3.8\n", "The first is line 3"),
        ("swag", SWAG + "It rains.,He,,runs,sits,sings,1\n", "an empty text or choice"),
        ("sst2", "sentence\tsentiment\nfine\t1\n", "has no column 'label'"),
    ],
)
def test_an_empty_part_or_a_missing_label_column_is_pointed_out(read, caplog, name, text, said):
    assert len(read(name, text)) == text.count("\n") - 1
    assert said in caplog.text


@pytest.mark.parametrize("start", ['{ "', '  {"', '{\t"', '\n{"'])
def test_jsonl_is_known_however_it_is_spaced(read, start):
    line = start + 'sentence1" : "a", "sentence2": "b", "gold_label": "neutral" }\n'
    assert [(i.texts, i.label) for i in read("snli", line * 2)] == [(("a", "b"), "neutral")] * 2


def test_an_unknown_encoding_for_an_archive_is_refused(tmp_path):
    (tmp_path / "1.txt").write_text("{}")
    with tarfile.open(tmp_path / "RACE.tar", "w") as archive:
        archive.add(tmp_path / "1.txt", "RACE/dev/high/1.txt")
    with pytest.raises(UserError, match="--encoding klingon is unknown"):
        read_split(BENCHMARKS["race"], str(tmp_path / "RACE.tar"), "dev", "klingon")
