"""Saving a report to a file, and opening one."""

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from trainkit.errors import BadInput
from trainkit.report import Report, storage_format
from trainkit.units import MiB, format_bytes

LARGEST_REPORT = 256 * MiB
SUFFIXES = (".json", ".html", ".md")


def to_json(report: Report) -> str:
    return json.dumps(_masked(report).to_dict(), allow_nan=False)


def _masked(report: Report) -> Report:
    from trainkit.report.masking import mask  # here, since its patterns would slow every command's start

    return mask(report)


def require_destination(path: str | os.PathLike[str], inputs: Iterable[str | int] = ()) -> Path:
    """Check where a report will go, before a long run. It may replace none of `inputs`: paths, or descriptors."""
    target = _as_path(path)
    if target.suffix.lower() not in SUFFIXES:
        raise BadInput(f"Cannot save to {target}: the name must end in .json, .html or .md")
    if not target.parent.is_dir():
        raise BadInput(f"Cannot save to {target}: the folder {target.parent} does not exist")
    if target.is_dir():
        raise BadInput(f"Cannot save to {target}: it is a folder")
    if target.exists():
        if any(_is_part_of(target, source) for source in inputs):
            raise BadInput(f"Cannot save to {target}: the report would replace its own input. Choose another name.")
        if not os.access(target, os.W_OK):
            raise BadInput(f"Cannot save to {target}: it is read-only")
    try:
        draft = _draft_beside(target.resolve())
        draft.touch(exist_ok=False)
        draft.unlink()
    except OSError as error:
        raise BadInput(f"Cannot save to {target}: no file can be made in its folder ({error.strerror})") from None
    return target


def _is_part_of(target: Path, source: str | int) -> bool:
    """Whether it is that file under any name, or one of the logs that are read from that folder."""
    places = [target, *target.resolve().parents] if target.suffix.lower() == ".json" else [target]
    with suppress(OSError, ValueError):
        return any(os.path.samestat(place.stat(), os.stat(source)) for place in places)
    return False


def _draft_beside(target: Path) -> Path:
    return target.with_name(f".trainkit-{os.urandom(6).hex()}.tmp")


def save(report: Report, path: str | os.PathLike[str]) -> None:
    target = require_destination(path)
    suffix = target.suffix.lower()
    if suffix == ".json":
        text = to_json(report) + "\n"
        if len(text) > LARGEST_REPORT:
            raise BadInput(
                f"Cannot save to {target}: with its results, the report is over the limit of "
                f"{format_bytes(LARGEST_REPORT)} that `load` opens. Save `report.results` separately."
            )
    elif suffix == ".html":
        from trainkit.views.html import page

        text = page(report)
    else:
        from trainkit.report.masking_redaction import redact
        from trainkit.views import markdown

        text = markdown.render(redact(_masked(report)))
    try:
        _write_atomically(target.resolve(), text)
    except OSError as error:
        raise BadInput(f"Cannot save to {target}: {error.strerror}") from None


def load(path: str | os.PathLike[str]) -> Report:
    """Reopen a report that was saved as `.json`, with its curves."""
    source = _as_path(path)
    try:
        with source.open("rb") as file:
            is_too_large = os.fstat(file.fileno()).st_size > LARGEST_REPORT
            content = b"" if is_too_large else file.read(LARGEST_REPORT + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {source}: {error.strerror}") from None
    if is_too_large or len(content) > LARGEST_REPORT:
        raise BadInput(f"{source} is over the limit of {format_bytes(LARGEST_REPORT)} for a report")
    if not content.strip():
        raise BadInput(f"{source} is empty")
    try:
        data = json.loads(content, parse_constant=lambda _: None)  # given bytes, it detects a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        hint = "Only a report saved as .json reopens" if source.suffix in SUFFIXES[1:] else "It may be cut short"
        raise BadInput(f"{source} is not valid JSON ({error}). {hint}.") from None
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise BadInput(f'{source} is not a trainkit report: it has no "format" number')
    if version > storage_format.FORMAT:
        raise BadInput(
            f"{source} is in format {version}, which is newer than the format {storage_format.FORMAT} "
            "that this trainkit reads. Upgrade trainkit to open it."
        )
    try:
        return storage_format.from_dict(data)
    except storage_format.Damaged as error:
        raise BadInput(f"{source} is damaged: {error}") from None


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BadInput(f"path must be a file name, not {type(path).__name__}")
    return Path(path).expanduser()


def _write_atomically(target: Path, text: str) -> None:
    """A reader sees the old file or the new one, whatever happens to this process."""
    draft = _draft_beside(target)
    try:
        with draft.open("x", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
