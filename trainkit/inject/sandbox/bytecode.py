"""A trial writes no .pyc files, so the trials of a run share the modules that they compile in a folder of their own."""

from __future__ import annotations

import hashlib
import marshal
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from trainkit.inject.patches import Patcher


def keep_in(folder: Path) -> None:
    def compile_once(compile: Callable[..., Any], loader: Any, source: Any, path: Any, *args: Any, **more: Any) -> Any:
        if not isinstance(source, bytes) or args or more:
            return compile(loader, source, path, *args, **more)
        file = folder / hashlib.sha256(f"{sys.version}{sys.flags.optimize}{path!a}".encode() + source).hexdigest()
        with suppress(OSError):
            return marshal.loads(file.read_bytes())
        code, draft = compile(loader, source, path), file.with_suffix(f".{os.getpid()}")
        with suppress(OSError):
            folder.mkdir(exist_ok=True)
            draft.write_bytes(marshal.dumps(code))
            draft.replace(file)
        return code

    Patcher().wrap(SourceFileLoader, "source_to_code", compile_once)
