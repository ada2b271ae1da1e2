"""From stored bytes to text: compression, encodings and line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from bertjax.errors import UserError
from bertjax.io import buckets, files, limits
from bertjax.io.sources import Source

Progress = Callable[[int], None]
"""Told how many of a source's stored bytes have been read."""

BLOCK = 2**16
FLAG = "--corpus.encoding"
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError)

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8": (codecs.BOM_UTF8,),
}
_USUAL_ENCODINGS = (
    "cp1252 cp1250 cp1251 cp1253 cp1254 cp1255 cp1256 cp874 koi8_r "
    "gb18030 big5 cp932 euc_jp cp949 utf_16_le utf_16_be"
)
_SURROGATE = re.compile("[\ud800-\udfff]")
# No valid text holds a lone surrogate, so one can mark the place of a bad byte.
BAD_BYTE = "\udfff"
codecs.register_error("bertjax-mark", lambda error: (BAD_BYTE, error.end))  # type: ignore[attr-defined]


@contextlib.contextmanager
def open_bytes(source: Source) -> Iterator[tuple[Any, BinaryIO]]:
    """The decompressed stream, and the stored file under it. Content, not name, picks the codec."""
    with source.open() as stored, contextlib.closing(decompress(stored)) as stream:
        yield stream, stored


def decompress(stored: BinaryIO) -> Any:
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


def damaged(source: Source, error: Exception, line: int | None = None) -> UserError:
    where = "" if line is None else f", after line {line:,},"
    return UserError(
        f"{source.name}{where} is damaged or cut short ({error}). Copy or download it again."
    )


def read_head(source: Source, size: int) -> bytes:
    """The first decompressed bytes. Damage is left for the reader, which knows the line."""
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
    """All that is left of the pair that `open_bytes` gives."""
    content = io.BytesIO()
    while content.write(stream.read(BLOCK)):
        limits.check_expansion(content.tell(), stored.tell(), name)
    return content.getvalue()


def marked_encoding(head: bytes) -> str | None:
    return next((name for name, marks in _MARKS.items() if head.startswith(marks)), None)


def choose_encoding(head: bytes, given: str | None, flag: str = FLAG) -> str:
    """What a byte-order mark says, or else the given encoding, or else UTF-8."""
    if given is None:
        return marked_encoding(head) or "utf-8"
    try:
        "".encode(given)
    except LookupError:
        raise UserError(
            f"{flag} {given} is unknown. Give a name such as utf-8, cp1252 or gb18030."
        ) from None
    # Other encodings are almost never valid UTF-8, and folders often mix the two.
    as_utf8 = decode_head(head, "utf-8")
    if not as_utf8.isascii() and BAD_BYTE not in as_utf8:
        return "utf-8"
    name = codecs.lookup(given).name
    return marked_encoding(head) or (f"{name}-le" if name in ("utf-16", "utf-32") else name)


def decode_head(head: bytes, encoding: str) -> str:
    text = codecs.getincrementaldecoder(encoding)("bertjax-mark").decode(head)
    return unix_lines(text.lstrip("\ufeff"))


def has_surrogate(text: str) -> bool:
    """JSON can escape half of a pair, which is no text."""
    return not text.isascii() and bool(_SURROGATE.search(text))


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def text_blocks(
    source: Source, encoding: str, progress: Progress, flag: str = FLAG, strict: bool = True
) -> Iterator[str]:
    """A file's text in bounded blocks, with LF line ends and no byte-order mark.

    Unless `strict`, bytes that do not decode become BAD_BYTE.
    """
    decoder = codecs.getincrementaldecoder(encoding)("bertjax-mark")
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
            if strict and (at := block.find(BAD_BYTE)) >= 0:
                raise not_encoded(source, encoding, content, line + block.count("\n", 0, at), flag)
            progress(stored.tell())
            yield block
            if not content:
                return
            line, last = line + block.count("\n"), block[-1:] or last


def split_lines(blocks: Iterable[str], name: str) -> Iterator[str]:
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


def not_encoded(
    source: Source, encoding: str, content: bytes, line: int, flag: str = FLAG
) -> UserError:
    """A guess is only offered, since related code pages decode each other without an error."""
    import charset_normalizer

    guess = charset_normalizer.from_bytes(content, cp_isolation=_USUAL_ENCODINGS.split()).best()
    hint = f"it may be {guess.encoding}" if guess else "such as cp1252"
    return UserError(
        f"{source.name}, line {line:,}, is not valid {encoding} text. Give its encoding with "
        f"{flag} ({hint}), or repair the line."
    )


# MERGED: The values in a file with JSON on each line.


def json_lines(lines: Iterable[tuple[int, str]], name: str) -> Iterator[tuple[int, Any]]:
    """Each with its line's number. Blank lines are skipped, and a broken one is an error."""
    for number, line in lines:
        if not line.strip():
            continue
        try:
            value = limits.parse_json(line)
        except ValueError as error:
            cause = "it opens an array" if line.strip() == "[" else getattr(error, "msg", error)
            raise UserError(
                f"{name}, line {number:,}, is not JSON ({cause}). JSONL has one whole object on "
                "each line: repair the line, or convert the file."
            ) from None
        yield number, value


# MERGED: A file as a stream of inputs, one for each line.

FIELDS = ("text", "prompt")
LINES_FLAG = "--encoding"


def read_inputs(path: str, encoding: str | None = None) -> Iterator[str]:
    """Plain text or JSONL. A blank line of text counts, so that result N belongs to line N."""
    local = buckets.local_copy(files.any_path(path))
    source = Source(str(local), 0)
    if kind := source.foreign_kind or {".parquet": "a table"}.get(source.suffix):
        raise UserError(f"{path} is {kind}. Give plain text with one input a line, or JSONL.")
    if files.is_remote(local) or not local.is_file():
        raise UserError(f"{path} is not a file. Give one file, with one input a line.")
    if not (head := read_head(source, BLOCK)):
        raise UserError(f"{path} is empty. Give a file with one input a line.")
    lines = split_lines(_source_blocks(source, head, encoding), path)
    if source.suffix not in (".jsonl", ".ndjson", ".json"):
        return lines
    records = json_lines(enumerate(lines, 1), path)
    return (_text_of(record, f"{path}, line {n:,},") for n, record in records)


def _source_blocks(source: Source, head: bytes, encoding: str | None) -> Iterator[str]:
    chosen = choose_encoding(head, encoding, LINES_FLAG)
    for block in text_blocks(source, chosen, lambda done: None, LINES_FLAG):
        if "\0" in block:
            raise UserError(
                f"{source.name} holds NUL characters. Remove them or, if it is UTF-16, give "
                f"{LINES_FLAG} utf-16-le."
            )
        yield block


def _text_of(record: Any, place: str) -> str:
    if isinstance(record, dict):
        record = next((record[name] for name in FIELDS if name in record), None)
    if not isinstance(record, str):
        raise UserError(f'{place} has no text. Give one object a line, with "text" or "prompt".')
    return record


# MERGED: A user's text file as numbered lines, however it is compressed or encoded.

logger = logging.getLogger(__name__)

_DOCUMENTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-", b"ARROW1", b"SQLite format")
# Runs of such bytes mean another script; š, ž, ð, ý and þ are common letters of other code pages.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d\x9a\x9e\xf0\xfd\xfe]")


def source_of(path: str) -> Source:
    local = buckets.local_copy(files.any_path(path))
    if not local.exists():
        raise UserError(f"There is no file {path}. Check the path.")
    if not local.is_file():
        raise UserError(f"{path} is a folder, a pipe or a device. Give one file.")
    return Source(str(local), local.stat().st_size)


def numbered_lines(path: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Without line ends or a byte-order mark, and numbered from 1."""
    return decoded_lines(path, find_encoding(path, encoding), strict=True)


def read_text(path: str, encoding: str | None = None) -> str:
    return "".join(_blocks(path, find_encoding(path, encoding), strict=True))


def decoded_lines(path: str, encoding: str, strict: bool = False) -> Iterator[tuple[int, str]]:
    """Unless `strict`, bytes that do not decode are left marked, for `mended`."""
    return enumerate(split_lines(_blocks(path, encoding, strict), path), 1)


def mended(text: str, encoding: str) -> tuple[str, str | None]:
    """The text with U+FFFD for any bytes that did not decode, and then the problem."""
    if BAD_BYTE not in text:
        return text, None
    problem = (
        f"is not valid {encoding} text. Give its encoding with {LINES_FLAG}, or repair the line."
    )
    return text.replace(BAD_BYTE, "\ufffd"), problem


def head_text(path: str, encoding: str | None) -> str:
    """The start of a file, well enough decoded to tell its format."""
    head = read_head(source_of(path), BLOCK)
    return decode_head(head, choose_encoding(head, encoding, LINES_FLAG))


def find_encoding(path: str, given: str | None) -> str:
    """Also refuses what is empty or not text."""
    source = source_of(path)
    head = read_head(source, BLOCK)
    if head.startswith(_DOCUMENTS):
        raise UserError(f"{path} is a workbook, archive or other binary file. Save it as CSV.")
    encoding = choose_encoding(head, given, LINES_FLAG)
    text = decode_head(head, encoding)
    if len(head) < BLOCK and not text.strip():
        raise UserError(f"{path} is empty. Check that it was saved whole.")
    if text.count("\0") > len(text) / 8:
        raise UserError(
            f"{path} is not {encoding} text. If it is UTF-16, give {LINES_FLAG} utf-16-le."
        )
    if given is None and not marked_encoding(head):
        return _unmarked_encoding(source)
    if encoding != "utf-8":
        logger.info("Reading %s as %s.", path, encoding)
    return encoding


def _unmarked_encoding(source: Source) -> str:
    valid, invalid, size, first, number = 0, [], 0, 0, 0
    for number, line in decoded_lines(source.name, "latin-1"):
        if line.isascii():
            continue
        raw = line.encode("latin-1")
        try:
            raw.decode()
            valid += 1
        except UnicodeDecodeError:
            invalid.append(raw)
            first = first or number
        if (size := size + len(raw)) > BLOCK:
            break
    sample = b"\n".join(invalid)
    if valid >= len(invalid):
        return "utf-8"
    if not valid and _is_western(sample):
        logger.warning(
            "%s is not UTF-8 (see line %d), and is read as Windows-1252. If it is not, give %s.",
            *(source.name, first, LINES_FLAG),
        )
        return "cp1252"
    if len(invalid) > max(1, number / 10):
        raise not_encoded(source, "utf-8", sample, first, LINES_FLAG)
    return "utf-8"  # A few damaged lines, which are reported one by one.


def _is_western(sample: bytes) -> bool:
    """Whether no other usual code page makes better sense of it."""
    import charset_normalizer

    if _NOT_WESTERN.search(sample):
        return False
    rivals = ["cp1252", "cp1250", "cp1254", "cp1257"]
    matches = charset_normalizer.from_bytes(sample, cp_isolation=rivals, threshold=0.5)
    western = next((m for m in matches if "cp1252" in m.could_be_from_charset), None)
    return western is not None and all(
        western.chaos <= match.chaos + 0.01 and western.coherence >= match.coherence - 0.02
        for match in matches
    )


def _blocks(path: str, encoding: str, strict: bool) -> Iterator[str]:
    return text_blocks(source_of(path), encoding, lambda done: None, LINES_FLAG, strict)
