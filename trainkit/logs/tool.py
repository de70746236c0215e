"""`tk.explain`: from a log to a report."""

import os
from collections.abc import Sequence
from typing import IO, Any

from trainkit.errors import BadInput
from trainkit.logs.reading import LogReader
from trainkit.logs.report import build_report
from trainkit.logs.rules.context import parse_version
from trainkit.logs.sources import logs_from
from trainkit.report import Report
from trainkit.units import plural

Path = str | os.PathLike[str]


def explain(
    source: Path | Sequence[Path] | bytes | IO[Any] | BaseException | None = None, *, torch_version: str | None = None
) -> Report:
    """Find the failures in a log, root cause first, without importing torch.

    `source` is the log's text, a file, a folder or list of files, an open file, or an exception. With none, it is
    the notebook's last exception. `torch_version`, such as "1.13", limits the advice to what that version has; by
    default it is read from an environment report in the log.
    """
    if torch_version is not None and not (isinstance(torch_version, str) and parse_version(torch_version)):
        raise BadInput(f'torch_version must be a string such as "2.1", not {torch_version!r:.80}')
    notes: list[str] = []
    reader = LogReader(torch_version)
    conclusion = reader.conclusion(logs_from(source, notes))
    if not reader.words:
        raise BadInput(_why_nothing_was_read(reader))
    if reader.skipped:
        notes.append(f"{plural(len(reader.skipped), 'file')} could not be read as text. {reader.skipped[0]}")
    return build_report(conclusion, reader, notes)


def _why_nothing_was_read(reader: LogReader) -> str:
    if reader.skipped:
        return f"The folder has no text log. {reader.skipped[0]}"
    if len(reader.names) > 1:
        return f"All {len(reader.names):,} files are empty."
    return f"{''.join(reader.names) or 'The log'} is empty."
