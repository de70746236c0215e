"""What `explain` accepts, turned into named streams of text.

From a stream of bytes to blocks of text, whatever its compression and encoding.
"""

import io
import json
import os
import re
import sys
import traceback
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from charset_normalizer import from_bytes

from trainkit.errors import BadInput
from trainkit.units import MiB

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
    # `my job.out`, `logs/81234`, `C:\runs\a`
    return bool(re.fullmatch(rf"(?:[A-Za-z]:)?(?:[^:]*{_LOG_SUFFIX}|[^\s:]*[/\\][^\s:]*)", text))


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
            raise BadInput(f"{path} holds more than {MOST_FILES:,} files. Pass the folder of one run's logs.")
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
        raise BadInput(f"{path} does not exist.") from None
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
