"""What the processes of a trial know about its sandbox. It runs on Python 3.7."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from trainkit.inject import journal
from trainkit.inject.sandbox import copies, kernel_rules
from trainkit.inject.sandbox.copies import Copy

VARIABLE = "TRAINKIT_SANDBOX"


class Sharing(str, Enum):
    """Which copy a rank works in."""

    ONE_COPY = "one copy"  # the job was written for several ranks
    UNTIL_JOINED = "until joined"  # it may be a one-process script: each has its own until it joins a process group
    OWN_COPIES = "own copies"  # it is a one-process script


class TrialEvent(str, Enum):
    """What one process of a trial has to know of the others."""

    TRAINING = "training"
    LISTENING = "listening"  # on this port
    DOWNLOAD = "download"  # of this many bytes


def tell(**protection: object) -> None:
    """For the report: some fields of the trial's `Protection`."""
    journal.tell("sandbox", protection)


class Sandbox(NamedTuple):
    folder: str  # the trial's own, for its records and temporary files
    store: str  # the run's, for the copies, the caches and the downloads
    project: str  # the user's working folder
    sharing: Sharing = Sharing.ONE_COPY
    allow_network: bool = False
    copy_number: int = 0
    is_enforced: bool = False  # the kernel was seen to refuse a write outside it

    @classmethod
    def of_this_process(cls) -> Sandbox:
        sandbox = cls(*json.loads(os.environ[VARIABLE]))
        return sandbox._replace(sharing=Sharing(sandbox.sharing))

    def variables(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self)}

    @property
    def copy(self) -> Copy:
        allowance = copies.USUAL if kernel_rules.mechanism() else copies.WITHOUT_KERNEL_RULES
        return Copy(os.path.join(self.store, f"copy-{self.copy_number}"), allowance)

    def record(self, event: TrialEvent, detail: object = "") -> None:
        with suppress(OSError), open(self._file(event), "a", encoding="utf-8") as file:
            file.write(f"{detail}\n")

    def recorded(self, event: TrialEvent) -> list[str]:
        with suppress(OSError), open(self._file(event), encoding="utf-8") as file:
            return list(dict.fromkeys(file.read().splitlines()))
        return []

    def _file(self, event: TrialEvent) -> str:
        return os.path.join(self.folder, f"sandbox-{event.value}")
