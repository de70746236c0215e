"""Has the kernel refuse writes outside some folders, with no privilege. It runs on Python 3.7.

Linux does it with Landlock. macOS does it with a sandbox profile, applied by the call that `sandbox-exec` makes.
The rules hold for the calling thread and for all that it starts later, and cannot be lifted.
"""

from __future__ import annotations

import ctypes
import json
import os
import struct
import sys
from contextlib import suppress
from functools import lru_cache

SHARED_MEMORY = "/dev/shm"  # DataLoader workers and NCCL make files there from native code

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_GET_VERSION, _PATH_BENEATH, _PR_SET_NO_NEW_PRIVS = 1, 1, 38
_WRITE_FILE, _REMOVE_OR_MAKE, _MOVE_BETWEEN_FOLDERS, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000
_CONNECT_TCP = 0x2


def mechanism() -> str:
    """The name of what this system offers, or nothing."""
    if os.environ.get("TRAINKIT_NO_KERNEL_RULES"):
        return ""
    return "the macOS sandbox" if sys.platform == "darwin" else "Landlock" if _landlock_version() > 0 else ""


def refuse_writes_outside(folders: list[str], files: list[str]) -> None:
    """`files`, devices and `/proc` can still be written, as CUDA requires. Raises OSError if the kernel declines."""
    if sys.platform == "darwin":
        allowed = " ".join(f"(subpath {json.dumps(path, ensure_ascii=False)})" for path in [*folders, "/dev"])
        profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {allowed})"
        if _libc().sandbox_init(os.fsencode(profile), ctypes.c_uint64(0), ctypes.byref(ctypes.c_char_p())):
            raise OSError("sandbox_init failed")
        return
    version = _landlock_version()
    in_place = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    changes = in_place | _REMOVE_OR_MAKE | (_MOVE_BETWEEN_FOLDERS if version >= 2 else 0)
    rules = {**dict.fromkeys(["/dev", "/proc", *files], in_place), **dict.fromkeys([*folders, SHARED_MEMORY], changes)}
    _restrict(struct.pack("Q", changes), rules)


def refuse_tcp() -> None:
    """For a program that is about to be started. It needs Linux 6.7, and does nothing elsewhere."""
    if mechanism() and _landlock_version() >= 4:
        # Any set of rules refuses moves between folders unless it allows them.
        _restrict(struct.pack("QQ", _MOVE_BETWEEN_FOLDERS, _CONNECT_TCP), {"/": _MOVE_BETWEEN_FOLDERS})


def _restrict(handled: bytes, allowed: dict[str, int]) -> None:
    ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
    try:
        for folder, rights in allowed.items():
            with suppress(FileNotFoundError):
                descriptor = os.open(folder, os.O_PATH)
                _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
                os.close(descriptor)
        _libc().prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        _call(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


@lru_cache(maxsize=1)
def _landlock_version() -> int:
    with suppress(OSError):
        if sys.platform == "linux":
            return _call(_CREATE_RULESET, 0, 0, _GET_VERSION)
    return 0


def _call(*arguments: int | bytes) -> int:
    result = _libc().syscall(*(each if isinstance(each, bytes) else ctypes.c_long(each) for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@lru_cache(maxsize=1)
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
