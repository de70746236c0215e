"""From a stream of bytes to blocks of text, whatever its compression and encoding."""

import io
import re
import zlib
from collections.abc import Iterator
from importlib import import_module
from itertools import chain, islice
from typing import Any, BinaryIO

from charset_normalizer import from_bytes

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
TAR_MAGIC_AT = 257
# Those that consoles write. A word or two can fit several equally well, and then the earlier one is taken.
_ENCODINGS = ["utf_8", "gb18030", "cp932", "euc_kr", "big5", "cp1252", "cp1251"]
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le"]  # these have NUL bytes
SAMPLED_LINES = 200
_CONTROL = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")
MOST_CONTROLS = 0.02  # of a text's characters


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
    _refuse_other_formats(head, name)
    texts = map(_decode, _cut_between_words(chain([head], blocks)))
    first = next(texts).removeprefix("\ufeff")
    # Runs of NUL don't count: a shared file system leaves them in logs that several hosts append to.
    body = first.replace("\0", "")
    if len(_CONTROL.findall(body)) > MOST_CONTROLS * len(body) + 1 or (0 < len(head) < BLOCK and first and not body):
        raise BadInput(f"{name} is a binary file, not a text log.")
    yield first
    yield from texts


def _decode(block: bytes) -> str:
    """Each block by itself, since a long log may be plain ASCII until its traceback names a folder."""
    # ASCII lines and progress bars are most of a log, and would drown the few words that tell encodings apart.
    worded = (line for line in block.splitlines(keepends=True) if not line.isascii() and b"%|" not in line)
    lines = dict.fromkeys(islice(worded, SAMPLED_LINES))
    sample, allowed = (block, _ENCODINGS + _WIDE_ENCODINGS) if b"\0" in block else (b"".join(lines), _ENCODINGS)
    matches = from_bytes(sample, cp_isolation=allowed, preemptive_behaviour=False)
    best = min(sorted(matches, key=lambda match: allowed.index(match.encoding)), default=None)
    return block.decode(best.encoding if best else "utf_8", "replace")


def _cut_between_words(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """So that no character is cut in two. An even length keeps UTF-16 in step."""
    held = next(blocks)
    for block in blocks:
        cut = (max(held.rfind(b"\n"), held.rfind(b" ")) + 1) // 2 * 2 or len(held) // 2 * 2
        yield held[:cut]
        held = held[cut:] + block
    yield held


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


def _refuse_other_formats(head: bytes, name: str) -> None:
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise BadInput(f"{name} is not a text log. It is {what}.")
    if head.startswith(b"ustar", TAR_MAGIC_AT):
        raise BadInput(f"{name} is not a text log. It is a tar archive: unpack it and pass the folder.")
