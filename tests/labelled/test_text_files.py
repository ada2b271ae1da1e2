import gzip

import pytest

from bertjax.errors import UserError
from bertjax.io.text import numbered_lines, read_text


def saved(tmp_path, content):
    (path := tmp_path / "file.txt").write_bytes(content)
    return str(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_lines_end_at_newlines_alone(tmp_path, encoding):
    path = saved(tmp_path, gzip.compress("a\u2028b\x0cc\r\n\nd".encode(encoding)))
    assert list(numbered_lines(path)) == [(1, "a\u2028b\x0cc"), (2, ""), (3, "d")]


@pytest.mark.parametrize(
    "text",
    [
        "It’s “fine” – really, for €5.",
        "Le café était très bon, mais le garçon a oublié la crème.",
        "Die Größe ist schön, aber für uns wäre es zu teuer.",
        "El niño pidió más información. ¿Por qué no?",
    ],
)
def test_windows_1252_is_read_with_a_warning_wherever_it_first_shows(tmp_path, caplog, text):
    text = "plain\n" * 20_000 + text
    assert read_text(saved(tmp_path, text.encode("cp1252"))) == text
    assert "line 20001" in caplog.text and "--encoding" in caplog.text


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("Это очень хороший фильм", "cp1251"),
        ("这部电影非常好看", "gb18030"),
        ("Zażółć gęślą jaźń, bo książka była świetna", "cp1250"),
        ("Příliš dobře udělaný film, který mě přesvědčil", "cp1250"),
        ("Bu film çok güzeldi, ışık ve oyunculuk değişik", "cp1254"),
    ],
)
def test_another_code_page_must_be_named(tmp_path, text, encoding):
    path = saved(tmp_path, text.encode(encoding))
    with pytest.raises(UserError, match=r"line 1, is not valid utf-8.* --encoding"):
        read_text(path)
    assert read_text(path, encoding) == text


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\n", "is empty"),
        (b"PK\x03\x04rest", "Save it as CSV"),
        ("some text".encode("utf-16-le"), "--encoding utf-16-le"),
        (gzip.compress(b"a line\n" * 100)[:-12], "damaged"),
        ("é\n".encode() + b"\xe9\n", "line 2, is not valid utf-8"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_text(saved(tmp_path, content))


def test_a_missing_file_and_a_folder_are_told_apart(tmp_path):
    with pytest.raises(UserError, match="There is no file"):
        read_text(str(tmp_path / "none"))
    with pytest.raises(UserError, match="is a folder"):
        read_text(str(tmp_path))
