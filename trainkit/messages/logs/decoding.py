"""From a stream of bytes to blocks of text, whatever its compression and encoding."""

import codecs
import io
import zlib
from collections.abc import Iterator
from importlib import import_module
from typing import Any, BinaryIO

from trainkit.errors import BadInput

BLOCK = 1 << 18
_COMPRESSED = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\xfd7zXZ": "lzma"}
_NOT_TEXT = {
    b"\x89PNG": "an image: paste the error as text",
    b"\xff\xd8\xff": "an image: paste the error as text",
    b"%PDF": "a PDF: paste the error as text",
    b"PK\x03\x04": "a zip archive or a saved model: unpack the logs first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it first",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROLS = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])


class _Rejoined(io.RawIOBase):
    """A stream with the bytes that were read from its start put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def text_blocks(stream: BinaryIO, name: str, notes: list[str]) -> Iterator[str]:
    """The stream's text. Damage part of the way through is told in `notes`."""
    blocks = _unpacked(stream, name, notes)
    head = next(blocks, b"")
    decoder = codecs.getincrementaldecoder(_encoding(head, name))("replace")
    yield decoder.decode(head)
    yield from map(decoder.decode, blocks)
    yield decoder.decode(b"", final=True)


def _unpacked(stream: BinaryIO, name: str, notes: list[str]) -> Iterator[bytes]:
    head = stream.read(BLOCK)
    module = next((module for magic, module in _COMPRESSED.items() if head.startswith(magic)), None)
    if module is None:
        yield head
        yield from iter(lambda: stream.read(BLOCK), b"")
        return
    library = import_module(module)
    unpacked, block, is_first = library.open(_Rejoined(head, stream)), b"", True
    try:
        # read1 hands over what it has, so a job that was killed mid-write loses only its last lines.
        while piece := unpacked.read1(BLOCK):
            block += piece
            if len(block) >= BLOCK:
                yield block
                block, is_first = b"", False
    except (EOFError, OSError, zlib.error, getattr(library, "LZMAError", OSError)) as error:
        if is_first and not block:
            raise BadInput(f"{name} is a damaged {module} file: {error}") from None
        notes.append(f"{name} is cut short or damaged, so only its readable start was examined.")
    yield block


def _encoding(head: bytes, name: str) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise BadInput(f"{name} is not a text log. It is {what}.")
    if head[257:262] == b"ustar":
        raise BadInput(f"{name} is not a text log. It is a tar archive: unpack it and pass the folder.")
    even, odd = head[0:4096:2], head[1:4096:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > 0.6 * len(zeros) and letters.count(0) < 0.1 * len(letters):
            return encoding
    # Runs of NUL don't count: a shared file system leaves them in logs that several hosts append to.
    body = head.replace(b"\0", b"")
    if len(body) - len(body.translate(None, _CONTROLS)) > 0.02 * len(body) + 1 or (0 < len(head) < BLOCK and not body):
        raise BadInput(f"{name} is a binary file, not a text log.")
    as_utf8 = head.decode("utf-8", "replace")
    damaged = as_utf8.count("\ufffd")
    if 2 * damaged <= len(as_utf8) - len(as_utf8.encode("ascii", "ignore")):
        return "utf-8"
    try:
        codecs.getincrementaldecoder("gb18030")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    # An accented letter and the ASCII letter after it can pass for one GBK character; real GBK has pairs of high bytes.
    has_pairs = any(first > 127 and second > 127 for first, second in zip(head, head[1:], strict=False))
    return "gb18030" if has_pairs else "cp1252"
