"""`tk.explain`: from a log to a report."""

import os
from collections.abc import Sequence
from typing import IO, Any

from trainkit.errors import BadInput
from trainkit.messages.logs.sources import Log, logs_from
from trainkit.messages.logs.speakers import passages
from trainkit.messages.logs.windows import CORE, windows
from trainkit.messages.rules.evidence import Evidence
from trainkit.messages.rules.ranking import conclude
from trainkit.messages.rules.versions import parse_version
from trainkit.report import Report
from trainkit.units import plural
from trainkit.verbs.explain.reporting import build_report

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
    reader = _Reader()
    for log in logs_from(source, reader.notes):
        reader.read(log)
    if not reader.has_text:
        raise BadInput(reader.why_nothing_was_read())
    if reader.skipped:
        reader.notes.append(f"{plural(len(reader.skipped), 'file')} could not be read as text. {reader.skipped[0]}")
    version = torch_version or reader.evidence.torch_version
    return build_report(conclude(reader.evidence, version), version, reader.notes)


class _Reader:
    def __init__(self) -> None:
        self.evidence = Evidence()
        self.notes: list[str] = []
        self.skipped: list[str] = []
        self.has_text = False
        self._names: list[str] = []
        self._position = 0

    def read(self, log: Log) -> None:
        self._names.append(log.name)
        try:
            for window in windows(log.blocks):
                self.has_text = self.has_text or bool(window.core.strip("\ufeff\0 \t\r\n"))
                for passage in passages(window, log.name, log.rank, self._position):
                    self.evidence.read(passage)
                self._position += 2 * CORE  # more than a window has lines
        except BadInput as error:
            if not log.is_optional:
                raise
            self.skipped.append(str(error))

    def why_nothing_was_read(self) -> str:
        if self.skipped:
            return f"The folder holds no text log. {self.skipped[0]}"
        if len(self._names) > 1:
            return f"All {len(self._names):,} files are empty."
        return f"{''.join(self._names) or 'The log'} is empty."
