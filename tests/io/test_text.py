import gzip

import pytest

from bertjax.errors import UserError
from bertjax.io.text import HEAD, decode, detect_encoding, numbered_lines, read_text
from tests.french import LINES


def saved(tmp_path, content):
    (path := tmp_path / "file.txt").write_bytes(content)
    return str(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_lines_end_at_newlines_alone(tmp_path, encoding):
    path = saved(tmp_path, gzip.compress("a\u2028b\x0cc\r\n\nd".encode(encoding)))
    assert list(numbered_lines(path)) == [(1, "a\u2028b\x0cc"), (2, ""), (3, "d")]


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("\n".join(LINES), "cp1252"),
        ("\n".join(LINES), "utf-16-le"),
        ("Это очень хороший фильм, который мы смотрели вчера вечером вместе с друзьями.", "cp1251"),
        ("这部电影非常好看，我们昨天晚上和朋友一起去看了，大家都觉得很有意思。", "gb18030"),
    ],
    ids=lambda value: value[:9],
)
def test_another_encoding_is_found_and_logged_once(tmp_path, caplog, text, encoding):
    path = saved(tmp_path, text.encode(encoding))
    with caplog.at_level("INFO"):
        assert read_text(path) == read_text(path) == decode(text.encode(encoding), None, "") == text
    assert caplog.text.count(f"as {encoding}.") == 1


def test_too_little_text_to_tell_needs_the_flag(tmp_path):
    path = saved(tmp_path, b"caf\xe9")
    with pytest.raises(UserError, match=r"line 1, is not valid utf-8.*give --encoding"):
        read_text(path)
    assert (read_text(path, "cp1252"), read_text(path, "cp1251")) == ("café", "cafй")
    with pytest.raises(UserError, match="--encoding ansi-x is unknown"):
        read_text(path, "ansi-x")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_flag_leaves_alone_a_file_that_is_plainly_unicode(tmp_path, encoding):
    assert read_text(saved(tmp_path, "café".encode(encoding)), "cp1252") == "café"


@pytest.mark.parametrize(
    "head, given, stored",
    [
        (b"plain", None, "utf-8"),
        (b"The end of a page.\x0cThe next page.", None, "utf-8"),
        (b"\x1b[31mred\x1b[0m", None, "utf-8"),
        pytest.param((b"x" * (HEAD - 1) + "é".encode())[:HEAD], None, "utf-8", id="cut"),
        ("é".encode("utf-8-sig"), None, "utf-8"),
        ("é".encode("utf-16"), None, "utf-16"),
        (b"plain", "UTF8", "utf-8"),
        (b"plain", "Windows-1252", "cp1252"),
        ("some text".encode("utf-16-le"), "utf_16", "utf-16-le"),
    ],
)
def test_encodings_are_spelled_as_token_stores_hash_them(head, given, stored):
    assert detect_encoding(head, given, "a.txt") == stored


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\n", "is empty"),
        (bytes(range(256)), "does not look like text.*--encoding"),
        (gzip.compress(b"a line\n" * 100)[:-12], "damaged"),
        (b"plain\n" * 30_000 + b"caf\xe9\n", "line 30,001, is not valid utf-8.*--encoding"),
    ],
    ids=range(5),
)
def test_what_is_not_text_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_text(saved(tmp_path, content))


def test_a_missing_file_and_a_folder_are_told_apart(tmp_path):
    with pytest.raises(UserError, match="There is no file"):
        read_text(str(tmp_path / "none"))
    with pytest.raises(UserError, match="is a folder"):
        read_text(str(tmp_path))
