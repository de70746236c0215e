"""What `explain` accepts, turned into named streams of text."""

import io
import json
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from trainkit.errors import BadInput
from trainkit.logs.sources_logs_decoding import BLOCK, text_blocks
from trainkit.units import MiB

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
