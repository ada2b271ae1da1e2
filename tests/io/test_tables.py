import csv
import datetime
import gzip
import io
import json
import lzma
import re

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertjax.config import Reading
from bertjax.errors import UserError
from bertjax.io import delimited
from bertjax.io.tables import open_table

ROWS = [["Café, “très” bon", "pos"], ['He said "no"', "neg"], ["007", "NA"], ["null", "pos"]]
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]


def written(rows, **dialect):
    csv.writer(stream := io.StringIO(), **dialect).writerows(rows)
    return stream.getvalue()


CLEAN = written([["text", "label"], *ROWS], lineterminator="\n")
JSONL = "".join(json.dumps(row) + "\n" for row in OBJECTS)


def opened(folder, name, content, **flags):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_table(str(folder / name), Reading(**flags))


def read(folder, name, content, **flags):
    return list(opened(folder, name, content, **flags).rows())


def cells(found):
    assert [row.problem for row in found if row.problem] == []
    return [list(row.values.values()) for row in found]


SAVED = {
    "bom.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": written([["text", "label"], *ROWS], delimiter="\t").encode("utf-16"),
    "semicolons.csv": written([["Text ", "LABEL"], *ROWS], delimiter=";"),
    "sep.csv": "sep=|\n" + written([["text", "label"], *ROWS], delimiter="|"),
    "title.csv": "Reviews, 2024\nExported today,\n,\n" + CLEAN,
    "narrow-title.csv": "Reviews\n\n" + CLEAN,
    "blank.csv": CLEAN.replace("neg\n", "neg\n\n ,\n") + ",\n\n",
    "trailing.csv": CLEAN.replace("\n", ",,\n"),
    "spaced.csv": re.sub(",(?=[a-zN])", ", ", CLEAN),
    "joined.csv": CLEAN.replace("neg\n", "neg\ntext,label\n"),
    "joined-other-case.csv": CLEAN.replace("neg\n", 'neg\n"Text",LABEL \n'),
    "joined-other-order.csv": CLEAN.partition("007")[0] + "Label,Text\nNA,007\npos,null\n",
    "tabs.csv": written([["text", "label"], *ROWS], delimiter="\t"),
    "spaced.txt": re.sub(",(?=[a-zN])", ", ", CLEAN),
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


def test_a_windows_file_is_read_in_the_encoding_that_is_given(tmp_path):
    assert cells(read(tmp_path, "a.csv", CLEAN.encode("cp1252"), encoding="cp1252")) == ROWS


def test_parquet_is_known_by_content_even_when_compressed(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), stream := io.BytesIO())
    assert cells(read(tmp_path, "data.gz", gzip.compress(stream.getvalue()))) == ROWS
    with pytest.raises(UserError, match="damaged"):
        read(tmp_path, "cut.parquet", stream.getvalue()[:-20])


def test_a_stray_quote_in_tsv_swallows_no_rows(tmp_path):
    found = read(tmp_path, "a.tsv", '"Fine, he said\t1\nplain\t0\nends"\t1\n')
    assert cells(found) == [['"Fine, he said', "1"], ["plain", "0"], ['ends"', "1"]]


def test_a_stray_quote_far_down_a_tsv_and_around_a_bad_row_swallows_none(tmp_path):
    content = "text\tlabel\n" + "a\t1\n" * 500 + '"Fine\t1\nshort\nends"\t1\n'
    found = read(tmp_path, "a.tsv", content)
    assert len(found) == 503
    assert [row.number for row in found if row.problem] == [503]


def test_quotation_in_a_bare_tsv_is_kept(tmp_path):
    rows = [['"Wow"', "1"], ['a "b", c', "0"], ['"Yes, sir"', "1"]]
    assert cells(read(tmp_path, "a.tsv", "".join("\t".join(r) + "\n" for r in rows))) == rows


def test_a_short_row_is_named_by_line(tmp_path):
    content = "\ufeffQuality\t#1 String\t#2 String\r\n1\ta\tb\r\n0\tc\td\r\n1\te\r\n\r\n"
    *good, bad = read(tmp_path, "a.tsv", content)
    assert len(cells(good)) == 2
    assert bad.number == 4 and "2 cells in place of 3 (Quality, #1 String" in bad.problem


def test_long_cells_and_line_breaks_keep_later_line_numbers_right(tmp_path):
    rows = [["word " * 60_000, "1"], ["Hi, Bob\n\nbye", "0"], ["last", "1"]]
    found = read(tmp_path, "a.csv", written([["text", "label"], *rows]))
    assert cells(found) == rows and [row.number for row in found] == [2, 3, 6]


def test_an_unclosed_quote_spoils_one_row(tmp_path):
    content = 'text,label\n"open,1\nplain,0\n"a, b",1\n'
    bad, *good = read(tmp_path, "a.csv", content)
    assert "--quoting False" in bad.problem and cells(good) == [["plain", "0"], ["a, b", "1"]]


def test_an_unquoted_comma_never_shifts_cells(tmp_path):
    found = read(tmp_path, "a.csv", "text,label,note\nok,1,\nwell, fine,0,\nbad,0,\n")
    assert [bool(row.problem) for row in found] == [False, True, False]


def test_commas_in_one_column_do_not_make_its_name_a_title(tmp_path):
    found = read(tmp_path, "a.csv", "text\nHello, world\nWell, review\nOne, two\n")
    assert [row.values for row in found] == [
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
    folder = tmp_path_factory.getbasetemp()
    assert cells(read(folder, "any.csv", content, quoting=True)) == rows
    # A lone cell of several lines may read as several rows too, and then the flag is asked for.
    found = read(folder, "any.csv", content)
    assert any("--quoting True" in (row.problem or "") for row in found) or cells(found) == rows


@pytest.mark.parametrize("delimiter", ";|\t")
def test_the_punctuation_of_prose_does_not_hide_the_delimiter(tmp_path, delimiter):
    rows = [['Well, it\'s "new", I think', "1,5"], ["No, no\0", "2,25"], ["a\\b, 'c'", "3"]]
    content = written([["Satz", "Wert"], *rows], delimiter=delimiter)
    assert cells(read(tmp_path, "a.csv", content, header=True)) == rows


def test_rows_that_split_as_well_at_two_delimiters_need_the_flag(tmp_path):
    content = "good;fine|pos\nbad;poor|neg\n"
    with pytest.raises(UserError, match=r"splits as well at ';' as at '\|'.*--delimiter"):
        read(tmp_path, "a.csv", content, header=False)
    found = read(tmp_path, "a.csv", content, header=False, delimiter="|")
    assert cells(found) == [["good;fine", "pos"], ["bad;poor", "neg"]]


def test_a_repeated_header_is_counted_and_another_header_is_a_bad_row(tmp_path):
    table = opened(tmp_path, "a.csv", "text,label\na,x\nText,Label\nb,y\nReview,Sentiment\nc,x\n")
    assert [(row.number, bool(row.problem)) for row in table.rows()] == [
        *((2, False), (4, False), (5, True), (6, False))
    ]
    assert "repeated headers skipped: 1" in table.notes.values()


@pytest.mark.parametrize("texts", [["a", "b", "c", "", ""], ["", "a; b", "", "c; d", "e; f"], [""]])
def test_one_column_has_a_row_for_each_cell_even_if_empty(tmp_path, texts):
    rows = [[text] for text in texts]
    assert cells(read(tmp_path, "a.csv", written([["text"], *rows]) + "\n")) == rows


STRAY = ['"Great screen', "too slow", "works well", 'mine is 15"']


@pytest.mark.parametrize(
    "header, row, other",
    [
        ("text,label", "{},pos", "fine,pos"),
        ("label;text", "pos;{}", 'pos;"good; cheap"'),
        ("id,text", "1{n},{}", '7,"good, cheap"'),
        ("text", "{}", "fine"),
    ],
)
def test_two_stray_quotes_do_not_make_one_row_of_four(tmp_path, header, row, other):
    lines = [header, other, *(row.format(text, n=n) for n, text in enumerate(STRAY))]
    content = "\n".join(lines)
    found = read(tmp_path, "a.csv", content)
    assert [row.values["text"] for row in found[1:]] == STRAY
    assert [row.number for row in found if row.problem] == [3]
    assert "line 6 closes" in found[1].problem and "--quoting False" in found[1].problem
    assert len(cells(read(tmp_path, "a.csv", content, quoting=True))) == 2


@pytest.mark.parametrize("between", ["two,other\nthree,", "two, yes,neg\nthree, too,pos"])
def test_two_stray_quotes_are_found_whatever_rows_lie_between(tmp_path, between):
    content = f'text,label\na,pos\nb,neg\n"one,pos\n{between}\na screen of 15",neg\n'
    found = read(tmp_path, "a.csv", content)
    assert len(found) == 6 and "line 7 closes" in found[2].problem


@pytest.mark.parametrize("text", ["Hi, Bob\nbye", "costs 1,000\nor so", "f(a,b)\nreturn"])
def test_a_cell_of_several_lines_is_not_taken_for_rows(tmp_path, text):
    rows = [["a, b", "0"], ["c", "1"], ["d", "1"], ["e", "0"], ["f", "0"], [text, "1"]]
    assert cells(read(tmp_path, "a.csv", written([["text", "label"], *rows]))) == rows


def test_a_cell_past_the_limit_is_not_blamed_on_its_quotes(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "LONGEST_CELL", 1000)
    limit = csv.field_size_limit()
    try:
        (row,) = read(tmp_path, "a.csv", written([["text", "label"], ["a, b" * 300, "x"]]))
    finally:
        csv.field_size_limit(limit)
    assert "longer than the limit of 1,000 characters" in row.problem


MESSAGES = [[("ham", "spam")[n % 2], f"see you at {n} then"] for n in range(8)]


@pytest.mark.parametrize("flags", [{}, {"text_column": ("v2",), "label_column": ("v1",)}])
def test_text_that_runs_into_unnamed_columns_is_joined_again(tmp_path, flags):
    spilled = [["spam", "Win now", " PO Box 5", "MK17, UK", ""], ["ham", "GN", "", "GE", "ok"]]
    content = written(
        [["v1", "v2", "", "", ""], *([*row, "", "", ""] for row in MESSAGES), *spilled]
    )
    table = opened(tmp_path, "a.csv", content, **flags)
    joined = [["spam", "Win now, PO Box 5,MK17, UK"], ["ham", "GN,,GE,ok"]]
    assert table.columns == ("v1", "v2") and cells(list(table.rows())) == MESSAGES + joined
    assert any(note.endswith("joined again: 2") for note in table.notes.values())


def test_a_shifted_label_is_put_back_but_a_remark_beside_a_row_is_not_joined(tmp_path):
    rows = [[text, label, ""] for label, text in MESSAGES]
    odd = [["Well", " call me", "ham"], ["call me", "ham", "check this"], ["hi", "ham", "spam"]]
    *_, shifted, remark, twice = read(
        tmp_path, "a.csv", written([["text", "label", ""], *rows, *odd])
    )
    assert cells([shifted]) == [["Well, call me", "ham"]]
    assert "3 cells in place of 2" in remark.problem and twice.problem


@pytest.mark.parametrize(
    "header, row",
    [
        ("id,text,label", "{n},7{n},a good film,pos"),
        ("text,label,year", "r{n},a good film,pos,1999"),
        ("id,text,label", "{n},a good film,pos,web"),
        ("text,text_pair,label", "{n},a good film,a rather good film,pos"),
    ],
)
def test_a_header_may_lack_the_first_or_last_name(tmp_path, caplog, header, row):
    found = read(tmp_path, "a.csv", "\n".join([header, *(row.format(n=n) for n in range(3))]))
    assert [(r.values["text"], r.values["label"]) for r in found] == [("a good film", "pos")] * 3
    assert not any(r.problem for r in found) and "3 names for 4 columns" in caplog.text


def test_a_missing_name_that_cannot_be_placed_is_refused_with_a_remedy_that_works(tmp_path):
    content = "id,text,label\n" + "7,web,2024,pos\n" * 3
    with pytest.raises(UserError, match=r"names 3 columns .* have 4.*--header False --bad-rows"):
        read(tmp_path, "a.csv", content)
    header, *rows = read(tmp_path, "a.csv", content, header=False)
    assert header.problem and cells(rows) == [["7", "web", "2024", "pos"]] * 3


def test_a_comma_in_every_text_is_not_taken_for_an_unnamed_column(tmp_path):
    found = read(tmp_path, "a.csv", "text,label\nWell, it was good,pos\nSadly, it was bad,neg\n")
    assert [bool(row.problem) for row in found] == [True, True]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "Hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def test_a_workbook_is_read_below_its_title_and_as_it_is_shown(tmp_path, caplog):
    rows = [
        ["id", "text", "label", "score", "when"],
        ["007", "Café\nbon", True, 0.1 + 0.2, datetime.date(2024, 2, 1)],
        [],
        [8, 1984, False, 1200, datetime.datetime(2024, 2, 1, 9, 30)],
        [9, "#1", None, None, datetime.time(9, 30)],
    ]
    indented = [[], [None, "Reviews, 2024"], [], *([None, *row] for row in rows)]
    table = opened(tmp_path, "a.XLSX", workbook(Empty=[], Hidden=[["x"]], Data=indented))
    found = list(table.rows())
    assert table.columns == tuple(rows[0]) and cells(found) == [
        ["007", "Café\nbon", "TRUE", 0.3, "2024-02-01"],
        ["8", "1984", "FALSE", 1200, "2024-02-01 09:30:00"],
        ["9", "#1", "", None, "09:30:00"],
    ]
    assert table.place(found[1]).endswith("a.XLSX, row 7") and table.types == {"score": "float64"}
    assert "row 4 names the columns" in caplog.text and "sheet 'Data'" in table.notes.values()


def test_one_of_several_sheets_is_chosen_by_the_flag(tmp_path, caplog):
    train = [["text", "label"], *ROWS]
    content = workbook(Notes=[["Exported today"]], Train=train)
    assert cells(read(tmp_path, "a.xlsx", content)) == ROWS and "not Notes" in caplog.text
    content = workbook(Test=train[:2], Train=train)
    with pytest.raises(UserError, match=r"several sheets: Test, Train.*--sheet"):
        read(tmp_path, "a.xlsx", content)
    with pytest.raises(UserError, match=r"no sheet Dev.*Test, Train"):
        read(tmp_path, "a.xlsx", content, sheet="Dev")
    for sheet in ("train", "2"):
        assert cells(read(tmp_path, "a.xlsx", content, sheet=sheet)) == ROWS


def test_an_error_in_a_workbook_is_not_an_empty_cell(tmp_path):
    content = workbook(Data=[["text", "labels"], ["one", "#N/A"], ["two", None]])
    assert cells(read(tmp_path, "a.xlsx", content)) == [["one", "#N/A"], ["two", ""]]


def test_a_damaged_or_empty_workbook_is_refused(tmp_path):
    for content in (workbook(A=ROWS)[:-200], b"\xd0\xcf\x11\xe0" + bytes(600), workbook(A=[])):
        with pytest.raises(UserError, match=r"a\.xlsx"):
            read(tmp_path, "a.xlsx", content)
