import csv
import gzip
import io
import json
import lzma
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.config import Reading
from bertjax.errors import UserError
from bertjax.io.tables import open_table

ROWS = [["Café, “très” bon", "pos"], ['He said "no"', "neg"], ["007", "NA"], ["null", "pos"]]
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]


def written(rows, **dialect):
    csv.writer(stream := io.StringIO(), **dialect).writerows(rows)
    return stream.getvalue()


CLEAN = written([["text", "label"], *ROWS], lineterminator="\n")
JSONL = "".join(json.dumps(row) + "\n" for row in OBJECTS)


def read(folder, name, content, **flags):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(open_table(str(folder / name), Reading(**flags)).records())


def cells(records):
    assert [record.problem for record in records if record.problem] == []
    return [list(record.values.values()) for record in records]


SAVED = {
    "bom.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": written([["text", "label"], *ROWS], delimiter="\t").encode("utf-16"),
    "windows.csv": CLEAN.encode("cp1252"),
    "semicolons.csv": written([["Text ", "LABEL"], *ROWS], delimiter=";"),
    "sep.csv": "sep=|\n" + written([["text", "label"], *ROWS], delimiter="|"),
    "title.csv": "Reviews, 2024\nExported today,\n,\n" + CLEAN,
    "narrow-title.csv": "Reviews\n\n" + CLEAN,
    "blank.csv": CLEAN.replace("neg\n", "neg\n\n ,\n") + ",\n\n",
    "trailing.csv": CLEAN.replace("\n", ",,\n"),
    "spaced.csv": re.sub(",(?=[a-zN])", ", ", CLEAN),
    "joined.csv": CLEAN.replace("neg\n", "neg\ntext,label\n"),
    "headless.csv": written(ROWS),
    "bare.tsv": "text\tlabel\n" + "".join("\t".join(row) + "\n" for row in ROWS),
    "all-quoted.tsv": written([["text", "label"], *ROWS], delimiter="\t", quoting=csv.QUOTE_ALL),
    "zipped.CSV.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl.xz": lzma.compress(JSONL.encode()),
    "lines.json": JSONL,
    "list.jsonl": json.dumps(OBJECTS, indent=1),
    "data.json": json.dumps({"version": "1", "data": OBJECTS}),
    "split.json": json.dumps({"columns": ["text", "label"], "data": ROWS}),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name):
    assert cells(read(tmp_path, name, SAVED[name])) == ROWS


def test_parquet_is_known_by_content_even_when_compressed(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), stream := io.BytesIO())
    assert cells(read(tmp_path, "data.gz", gzip.compress(stream.getvalue()))) == ROWS
    with pytest.raises(UserError, match="damaged"):
        read(tmp_path, "cut.parquet", stream.getvalue()[:-20])


def test_pitfall_9_a_stray_quote_in_tsv_swallows_no_rows(tmp_path):
    records = read(tmp_path, "a.tsv", '"Fine, he said\t1\nplain\t0\nends"\t1\n')
    assert cells(records) == [['"Fine, he said', "1"], ["plain", "0"], ['ends"', "1"]]


def test_pitfall_9_holds_far_down_the_file_and_around_a_bad_row(tmp_path):
    content = "text\tlabel\n" + "a\t1\n" * 500 + '"Fine\t1\nshort\nends"\t1\n'
    records = read(tmp_path, "a.tsv", content)
    assert len(records) == 503
    assert [record.number for record in records if record.problem] == [503]


def test_quotation_in_a_bare_tsv_is_kept(tmp_path):
    rows = [['"Wow"', "1"], ['a "b", c', "0"], ['"Yes, sir"', "1"]]
    assert cells(read(tmp_path, "a.tsv", "".join("\t".join(r) + "\n" for r in rows))) == rows


def test_pitfall_10_a_short_row_is_named_by_line(tmp_path):
    content = "\ufeffQuality\t#1 String\t#2 String\r\n1\ta\tb\r\n0\tc\td\r\n1\te\r\n\r\n"
    *good, bad = read(tmp_path, "a.tsv", content)
    assert len(cells(good)) == 2
    assert bad.number == 4 and "2 cells in place of 3 (Quality, #1 String" in bad.problem


def test_long_cells_and_line_breaks_keep_later_line_numbers_right(tmp_path):
    rows = [["word " * 60_000, "1"], ["Hi, Bob\n\nbye", "0"], ["last", "1"]]
    records = read(tmp_path, "a.csv", written([["text", "label"], *rows]))
    assert cells(records) == rows and [record.number for record in records] == [2, 3, 6]


def test_an_unclosed_quote_spoils_one_row(tmp_path):
    content = 'text,label\n"open,1\nplain,0\n"a, b",1\n'
    bad, *good = read(tmp_path, "a.csv", content)
    assert "--quoting False" in bad.problem and cells(good) == [["plain", "0"], ["a, b", "1"]]


def test_an_unquoted_comma_never_shifts_cells(tmp_path):
    records = read(tmp_path, "a.csv", "text,label,note\nok,1,\nwell, fine,0,\nbad,0,\n")
    assert [bool(record.problem) for record in records] == [False, True, False]


def test_commas_in_one_column_do_not_make_its_name_a_title(tmp_path):
    records = read(tmp_path, "a.csv", "text\nHello, world\nWell, review\nOne, two\n")
    assert [record.values for record in records] == [
        {"text": text} for text in ("Hello, world", "Well, review", "One, two")
    ]


def test_a_class_named_like_a_column_does_not_make_a_header(tmp_path):
    rows = [["How do I pay", "question"], ["Too slow", "comment"]] * 2 + [["Why", "question"]]
    rows[3][0] = "Too dear"
    assert cells(read(tmp_path, "a.csv", written(rows))) == rows


def test_a_doubtful_first_row_needs_the_flag(tmp_path):
    content = "gut,ja\nschlecht,nein\n"
    with pytest.raises(UserError, match=r"a.csv, line 1, .*--header True"):
        read(tmp_path, "a.csv", content)
    assert len(read(tmp_path, "a.csv", content, header=True)) == 1
    assert len(read(tmp_path, "a.csv", content, header=False)) == 2


def test_broken_json_is_named_by_line(tmp_path):
    with pytest.raises(UserError, match="line 3, is not valid JSON"):
        read(tmp_path, "a.json", '[\n{"text": "a"}\n{"text": "b"}]')


@given(
    st.lists(st.text('ab ,;\t"\n', min_size=1).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, texts, delimiter, quoting):
    rows = [[str(n), text, "x"] for n, text in enumerate(texts)]
    content = written([["id", "text", "label"], *rows], delimiter=delimiter, quoting=quoting)
    assert cells(read(tmp_path_factory.getbasetemp(), "any.csv", content)) == rows
