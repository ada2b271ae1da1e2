"""From stored bytes to text: compression, encodings, lines and JSON lines.

Every reader of a user's file decodes it here, so that all commands read the same characters.
"""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import chardet

from bertjax.errors import UserError
from bertjax.io import buckets, files, limits
from bertjax.io.sources import Source

log = logging.getLogger(__name__)

Progress = Callable[[int], None]
"""A function that is called with the number of stored bytes read so far."""

BLOCK = 2**16
HEAD = 2**17
"""The number of bytes from which a file's encoding and format are found."""
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError)
"""What reading a damaged compressed stream raises."""

BAD_BYTE = "\udfff"
"""Stands for bytes that do not decode. No valid text holds a lone surrogate."""
codecs.register_error("bertjax-bad-byte", lambda error: (BAD_BYTE, error.end))  # type: ignore[attr-defined]


def read_text(path: str, encoding: str | None = None) -> str:
    """Returns a file's whole text, with LF line ends and no byte-order mark."""
    return "".join(text_blocks(source_of(path), find_encoding(path, encoding)))


def numbered_lines(path: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yields a file's lines without their ends, numbered from 1."""
    return decoded_lines(path, find_encoding(path, encoding), strict=True)


def decoded_lines(path: str, encoding: str, strict: bool = False) -> Iterator[tuple[int, str]]:
    """Yields numbered lines in the encoding that `find_encoding` returned.

    Unless `strict`, bytes that do not decode become BAD_BYTE, so that a bad row keeps its place.
    """
    return enumerate(split_lines(text_blocks(source_of(path), encoding, strict=strict), path), 1)


def mended(text: str, encoding: str) -> tuple[str, str | None]:
    """Returns the text with U+FFFD for each BAD_BYTE, and the problem to report if it had any."""
    if BAD_BYTE not in text:
        return text, None
    return text.replace(BAD_BYTE, "\ufffd"), _undecodable(encoding, "--encoding")


def head_text(path: str, encoding: str | None) -> str:
    """Returns the start of a file's text, from which its format can be told."""
    return decode_head(read_head(source_of(path)), find_encoding(path, encoding))


def decode(content: bytes, encoding: str | None, name: str) -> str:
    """Returns the text of bytes that are in memory, such as a member of an archive."""
    encoding = detect_encoding(content[:HEAD], encoding, name)
    text = unix_lines(content.decode(encoding, "bertjax-bad-byte").lstrip("\ufeff"))
    _check_decoded(text, 1, name, encoding, "--encoding")
    return text


def source_of(path: str) -> Source:
    """Returns the one file at `path`. A file in a bucket is copied to the local cache."""
    local = buckets.local_copy(files.any_path(path))
    if not local.exists():
        raise UserError(f"There is no file {path}. Check the path.")
    if not local.is_file():
        raise UserError(f"{path} is a folder, a pipe or a device. Give one file.")
    return Source(str(local), local.stat().st_size)


def find_encoding(path: str, given: str | None) -> str:
    """Returns a file's encoding, and logs it unless it is UTF-8. Refuses an empty file."""
    return _logged_encoding(read_head(source_of(path)), given, path)


@functools.lru_cache(maxsize=8)  # A reader opens its file several times, and one line is enough.
def _logged_encoding(head: bytes, given: str | None, path: str) -> str:
    encoding = detect_encoding(head, given, path)
    if len(head) < HEAD and not decode_head(head, encoding).strip():
        raise UserError(f"{path} is empty. Check that it was saved whole.")
    if encoding != "utf-8":
        log.info("Reading %s as %s.", path, encoding)
    return encoding


def detect_encoding(head: bytes, given: str | None, name: str, flag: str = "--encoding") -> str:
    """Returns the given encoding, or else the one that chardet finds in a file's first bytes.

    The given one does not apply to a file that has a byte-order mark or is plainly UTF-8, since one
    flag serves a whole folder. Token stores hash the result, so it is Python's canonical name.
    """
    if len(head) >= HEAD:  # Half a UTF-8 character at the cut would pass for a code page's letter.
        head = head[:-3] + re.sub(rb"[\xc2-\xf4][\x80-\xbf]*\Z", b"", head[-3:])
    guess = chardet.detect(
        head, encoding_era=chardet.EncodingEra.MODERN_WEB, no_match_encoding=None
    )
    found = codecs.lookup(guess["encoding"]).name.removesuffix("-sig") if guess["encoding"] else ""
    if given is not None:
        given = _canonical(given, flag)
        return found if head and found in ("utf-8", "utf-16", "utf-32") else given
    # ASCII means UTF-8. The bytes decide, as chardet calls ASCII with a form feed Windows-1252.
    if head.isascii() and not found.startswith(("utf-16", "utf-32", "iso2022")):
        return "utf-8"
    if not found:
        raise UserError(
            f"{name} does not look like text. Check that it is the right file, or give its "
            f"encoding with {flag}."
        )
    if guess["confidence"] < chardet.MINIMUM_THRESHOLD:
        line = decode_head(head, "utf-8").partition(BAD_BYTE)[0].count("\n") + 1
        raise UserError(
            f"{name}, line {line:,}, is not valid utf-8 text, and the file's encoding is unclear. "
            f"Repair the line, or give {flag}, such as cp1252 for Western text from Windows."
        )
    return found


def _canonical(encoding: str, flag: str) -> str:
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise UserError(
            f"{flag} {encoding} is unknown. Give a name such as utf-8, cp1252 or gb18030."
        ) from None
    name = codecs.lookup(encoding).name
    return f"{name}-le" if name in ("utf-16", "utf-32") else name  # The file has no mark.


def decode_head(head: bytes, encoding: str) -> str:
    """Decodes a file's first bytes, which may end inside a character."""
    text = codecs.getincrementaldecoder(encoding)("bertjax-bad-byte").decode(head)
    return unix_lines(text.lstrip("\ufeff"))


def text_blocks(
    source: Source,
    encoding: str,
    progress: Progress = lambda done: None,
    flag: str = "--encoding",
    strict: bool = True,
) -> Iterator[str]:
    """Yields a file's text in bounded blocks, with LF line ends and no byte-order mark.

    Bytes that do not decode are an error that names `flag` or, unless `strict`, become BAD_BYTE.
    """
    decoder = codecs.getincrementaldecoder(encoding)("bertjax-bad-byte")
    lines = io.IncrementalNewlineDecoder(decoder, translate=True)
    line, last, unpacked = 1, "\n", 0
    with open_bytes(source) as (stream, stored):
        while True:
            try:
                content = stream.read(BLOCK)
            except DAMAGE as error:
                raise damaged(source, error, line - 1) from None
            limits.check_expansion(unpacked := unpacked + len(content), stored.tell(), source.name)
            block = lines.decode(content, final=not content)
            if "\ufeff" in block:  # Files joined end to end keep their marks, at line starts.
                block = re.sub("\n\ufeff+", "\n", last + block)[1:]
            if strict:
                _check_decoded(block, line, source.name, encoding, flag)
            progress(stored.tell())
            yield block
            if not content:
                return
            line, last = line + block.count("\n"), block[-1:] or last


def _check_decoded(text: str, first_line: int, name: str, encoding: str, flag: str) -> None:
    if (at := text.find(BAD_BYTE)) >= 0:
        line = first_line + text.count("\n", 0, at)
        raise UserError(f"{name}, line {line:,}, {_undecodable(encoding, flag)}")


def _undecodable(encoding: str, flag: str) -> str:
    return (
        f"is not valid {encoding} text. Give the file's encoding with {flag}, or repair the line."
    )


def split_lines(blocks: Iterable[str], name: str) -> Iterator[str]:
    """Yields the lines in blocks of text. Only LF ends a line, unlike in `str.splitlines`."""
    parts: list[str] = []
    number, held = 1, 0
    for block in blocks:
        first, *others = block.split("\n")
        limits.check_length(held := held + len(first), f"{name}, line {number:,},")
        parts.append(first)
        if others:
            line, parts = "".join(parts), [others.pop()]
            number, held = number + 1 + len(others), len(parts[0])
            yield line
            yield from others
    if held:
        yield "".join(parts)


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def has_surrogate(text: str) -> bool:
    """Whether the text holds half of a surrogate pair, which JSON can spell but UTF-8 cannot."""
    return not text.isascii() and bool(re.search("[\ud800-\udfff]", text))


class JsonLine(NamedTuple):
    number: int
    value: Any
    """The parsed value, or the line itself if it is not JSON."""
    problem: str | None = None
    """What is wrong with the line and the remedy, worded to follow the line's place."""


def parse_json_lines(lines: Iterable[tuple[int, str]]) -> Iterator[JsonLine]:
    """Parses each numbered line that is not blank. A broken line comes with its problem."""
    for number, line in lines:
        if not line.strip():
            continue
        try:
            yield JsonLine(number, limits.parse_json(line))
        except ValueError as error:
            cause = getattr(error, "msg", error)
            problem = f"is not valid JSON ({cause}): {line[:30]!r}. Give one whole object a line."
            yield JsonLine(number, line, problem)


def json_lines(lines: Iterable[tuple[int, str]], name: str) -> Iterator[tuple[int, Any]]:
    """Yields each JSON line's number and value, and raises at a broken line."""
    for number, value, problem in parse_json_lines(lines):
        if problem:
            raise UserError(f"{name}, line {number:,}, {problem}")
        yield number, value


@contextlib.contextmanager
def open_bytes(source: Source) -> Iterator[tuple[Any, BinaryIO]]:
    """Yields the decompressed stream, and the stored file under it."""
    with source.open() as stored, contextlib.closing(decompress(stored)) as stream:
        yield stream, stored


def decompress(stored: BinaryIO) -> Any:
    """Returns the decompressed stream. The file's content, not its name, picks the codec.

    xopen would trust a wrong `.gz`, miss pzstd's files, and take text that starts "BZh" for bzip2.
    """
    magic = stored.read(10)
    stored.seek(0)
    if magic.startswith(b"\x1f\x8b\x08"):
        return gzip.open(stored)
    if re.match(rb"BZh\d(1AY&SY|\x17rE8P\x90)", magic):
        return bz2.open(stored)
    if magic.startswith(b"\xfd7zXZ\x00"):
        return lzma.open(stored)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):
        import pyarrow

        return pyarrow.CompressedInputStream(stored, "zstd")
    return stored


def read_head(source: Source, size: int = HEAD) -> bytes:
    """Returns the first decompressed bytes. Later damage is left to the reader, to name a line."""
    head = b""
    with open_bytes(source) as (stream, _):
        try:
            while len(head) < size and (more := stream.read(min(size, 2**13))):
                head += more
        except DAMAGE as error:
            if not head:
                raise damaged(source, error, 0) from None
    return head


def read_whole(stream: Any, stored: BinaryIO, name: str) -> bytes:
    """Returns the rest of a stream from `open_bytes`, within the limit on expansion."""
    content = io.BytesIO()
    while content.write(stream.read(BLOCK)):
        limits.check_expansion(content.tell(), stored.tell(), name)
    return content.getvalue()


def has_byte_order_mark(head: bytes) -> bool:
    marks = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
    return head.startswith(marks)


def damaged(source: Source, error: Exception, line: int | None = None) -> UserError:
    where = "" if line is None else f", after line {line:,},"
    return UserError(
        f"{source.name}{where} is damaged or cut short ({error}). Copy or download it again."
    )
