"""Turns the input of `explain` (text, files, a folder, a notebook or an exception) into named streams of text."""

import codecs
import io
import json
import math
import os
import re
import sys
import traceback
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from charset_normalizer import from_bytes

from trainkit.errors import BadInput
from trainkit.units import MiB

BLOCK = 1 << 18
_COMPRESSED = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\xfd7zXZ": "lzma"}
_NOT_TEXT = {
    b"\x89PNG": "an image. Paste the error as text",
    b"\xff\xd8\xff": "an image. Paste the error as text",
    b"%PDF": "a PDF. Paste the error as text",
    b"PK\x03\x04": "a zip archive or a saved model. Unpack the logs first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
}
TAR_MAGIC_AT = 257
# The encodings that consoles write. Any bytes are valid cp437, so charset-normalizer always has an answer.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "gb18030", "cp932", "euc_kr", "big5", "cp1252", "cp1251", "cp437"]
_CONTROL = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")
MOST_CONTROLS = 0.02  # of a text's characters

MOST_FILES = 10_000
LONGEST_PATH = 1000
LARGEST_NOTEBOOK = 20 * MiB  # a larger one is streamed as plain text
_LOG_SUFFIX = r"\.(?:log|txt|out|err|ipynb|jsonl?|gz|bz2|xz|[oe]\d+)"
_NOT_LOGS = {".py", ".pyc", ".sh", ".yaml", ".yml", ".toml", ".md", ".rst", ".html", ".csv", ".cpp", ".cu", ".h"}
# `rank3.log`, `workerlog.3`, torchrun's `attempt_0/3/stderr.log`
_RANK_IN_PATH = re.compile(
    r"(?:rank|worker|workerlog)[_.-]?(\d{1,6})(?!\d)|(?:^|/)(\d{1,6})/(?:stderr|stdout|error)\.", re.I
)


@dataclass
class Log:
    name: str  # empty for pasted text
    blocks: Iterable[str]
    rank: int | None = None  # from the file's name
    is_optional: bool = False  # found in a folder, so it may turn out not to be a log


def logs_from(source: object, notes: list[str]) -> Iterator[Log]:
    if source is None:
        source = _last_exception()
    if isinstance(source, BaseException):
        yield Log("", _sliced("".join(traceback.format_exception(source))))
    elif isinstance(source, os.PathLike) or (isinstance(source, str) and _is_path(source)):
        yield from _at_path(Path(os.path.expanduser(os.fsdecode(source).strip("\r\n"))), notes)
    elif isinstance(source, str):
        yield Log("", _outputs_if_notebook(_sliced(source)))
    elif isinstance(source, bytes | bytearray):
        yield from logs_from(io.BytesIO(source), notes)
    elif isinstance(source, io.TextIOBase):
        yield Log("", _outputs_if_notebook(iter(lambda: source.read(BLOCK), "")))
    elif hasattr(source, "read"):
        yield Log("", _outputs_if_notebook(text_blocks(source, "The input", notes)))  # type: ignore[arg-type]
    elif isinstance(source, list | tuple) and all(isinstance(item, os.PathLike | str) for item in source):
        if not all(isinstance(item, os.PathLike) or _is_path(item) for item in source):
            yield Log("", _sliced("\n".join(str(line).rstrip("\n") for line in source)))  # as from readlines()
            return
        for item in source:
            for log in logs_from(item, notes):
                log.name = str(item) if Path(item).name == log.name else log.name
                yield log
    else:
        raise BadInput(f"explain takes text, a path, a list of paths or an exception, not {type(source).__name__}")


def _last_exception() -> BaseException:
    error = getattr(sys, "last_exc", None) or getattr(sys, "last_value", None) or sys.exc_info()[1]
    if error is None:
        raise BadInput("No exception has been raised here yet. Pass the log's text or its path.")
    return sys.exc_info()[1] or error


def _is_path(text: str) -> bool:
    """A string is a path if it exists, or if it could be nothing else, so that a typo is not read as a log."""
    text = text.strip("\r\n")
    if not text.strip() or "\n" in text or "\0" in text or len(text) > LONGEST_PATH:
        return False
    if os.path.exists(os.path.expanduser(text)):
        return True
    # `my job.out`, `logs/81234`, `C:\runs\a`. A sentence in Chinese has no spaces either, and may have a slash.
    is_one_word = re.fullmatch(r"(?:[A-Za-z]:)?[^\s:]*[/\\][^\s:]*", text) and (text.isascii() or text[0] in "/~.")
    return bool(is_one_word or re.fullmatch(rf"(?:[A-Za-z]:)?[^:]*{_LOG_SUFFIX}", text))


def _sliced(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))


def _at_path(path: Path, notes: list[str]) -> Iterator[Log]:
    if not os.path.isdir(path):
        yield Log(path.name, _read(path, notes), _rank_of(path.name))
        return
    files = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__"))]
        found = (Path(folder, name) for name in names if not name.startswith("."))
        files += [file for file in found if file.suffix not in _NOT_LOGS and file.is_file()]
        if len(files) > MOST_FILES:
            raise BadInput(f"{path} has more than {MOST_FILES:,} files. Pass the folder with the logs of one run.")
    if not files:
        raise BadInput(f"{path} is a folder with no logs in it.")
    for file in sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(file))):
        name = file.relative_to(path).as_posix()
        yield Log(name, _read(file, notes), _rank_of(name), is_optional=True)


def _rank_of(name: str) -> int | None:
    return int(match[1] or match[2]) if (match := _RANK_IN_PATH.search(name)) else None


def _read(path: Path, notes: list[str]) -> Iterator[str]:
    try:
        with path.open("rb") as stream:
            yield from _outputs_if_notebook(text_blocks(stream, str(path), notes))
    except FileNotFoundError:
        advice = "" if path.suffix else " To explain a text, send it to `trainkit explain -` through a pipe."
        raise BadInput(f"{path} does not exist.{advice}") from None
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None


def _outputs_if_notebook(blocks: Iterator[str]) -> Iterator[str]:
    """A notebook's saved outputs, without its code and prose. Anything else passes through."""
    held = [next(blocks, "")]
    if re.match(r'\s*\{\s*"(cells|metadata|nbformat)"\s*:', held[0]):
        size = len(held[0])
        while size <= LARGEST_NOTEBOOK and (block := next(blocks, None)) is not None:
            held.append(block)
            size += len(block)
        try:
            cells = json.loads("".join(held))["cells"]
            outputs = "\n".join(_output_text(output) for cell in cells for output in cell.get("outputs", ()))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass  # cut short, too large or no notebook after all
        else:
            if not outputs.strip():
                raise BadInput("The notebook has no saved outputs. Run it and save it first.")
            held = list(_sliced(outputs))
    yield from chain(held, blocks)


def _output_text(output: dict[str, Any]) -> str:
    if output.get("output_type") == "error":
        return "\n".join(output.get("traceback") or [f"{output.get('ename')}: {output.get('evalue')}"])
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))


def text_blocks(stream: BinaryIO, name: str, notes: list[str]) -> Iterator[str]:
    """The stream's text, in blocks. If a compressed file is damaged in the middle, `notes` gets a sentence about it."""
    blocks = _unpacked(stream, name, notes)
    head = next(blocks, b"")
    _refuse_other_formats(head, name)
    # A full block may end inside a character, so it is cut after a word, at an even length for UTF-16.
    start = head[: (head.rfind(b" ") + 1) // 2 * 2] if len(head) >= BLOCK else head
    encoding = from_bytes(start, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False)[0].encoding
    texts = codecs.iterdecode(chain([head], blocks), encoding.replace("ascii", "utf_8"), "replace")  # its superset
    first = next(texts, "").removeprefix("\ufeff")
    # Runs of NUL don't count: a shared file system leaves them in logs that several hosts append to.
    body = first.replace("\0", "")
    if len(_CONTROL.findall(body)) > MOST_CONTROLS * len(body) + 1 or (0 < len(head) < BLOCK and first and not body):
        raise BadInput(f"{name} is a binary file, not a text log.")
    yield first
    yield from texts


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
        # read1 returns what it has, so a job that was killed mid-write loses only its last lines.
        while piece := unpacked.read1(BLOCK):
            block += piece
            if len(block) >= BLOCK:
                yield block
                block, is_first = b"", False
    except (EOFError, OSError, zlib.error, getattr(library, "LZMAError", OSError)) as error:
        if is_first and not block:
            raise BadInput(f"{name} is a damaged {module} file: {error}") from None
        notes.append(f"{name} is cut short or damaged. trainkit read it up to that point.")
    yield block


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


def _refuse_other_formats(head: bytes, name: str) -> None:
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise BadInput(f"{name} is not a text log. It is {what}.")
    if head.startswith(b"ustar", TAR_MAGIC_AT):
        raise BadInput(f"{name} is not a text log. It is a tar archive. Unpack it and pass the folder.")
