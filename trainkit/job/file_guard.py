"""Sends a job's file operations through an `Overlay`, and refuses those that get past it. It runs on Python 3.7."""

from __future__ import annotations

import builtins
import errno
import io
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

from trainkit.job import trackers
from trainkit.job.overlay import Overlay
from trainkit.observers.patches import Patcher, after_import

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Audit events that change a file, and which of their arguments name one.
_CHANGES = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.truncate", "os.chmod", "os.chown", "os.utime"), (0,)),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
}
# Native code that opens files by itself: the module, the callable, and the position and keyword of the path.
_NATIVE_WRITERS = [
    ("torch", "_C.PyTorchFileWriter", 0, ""),
    ("torch", "jit.RecursiveScriptModule.save", 1, "f"),
    ("safetensors", "serialize_file", 1, "filename"),
    ("cv2", "imwrite", 0, "filename"),
    ("pyarrow.parquet", "write_table", 1, "where"),
]
_NATIVE_READERS = [
    ("torch", "UntypedStorage.from_file", 0, "filename"),
    ("torch", "jit.load", 0, "f"),
    ("safetensors", "safe_open", 0, "filename"),
    ("cv2", "imread", 0, "filename"),
    ("pyarrow", "memory_map", 0, "path"),
]


class _Unbound:
    """Like a built-in function, and unlike one in Python, it does not become a method when a class stores it."""

    def __init__(self, around: Callable[..., Any], original: Callable[..., Any]) -> None:
        update_wrapper(self, original, updated=())
        self._call = partial(around, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


class FileGuard:
    installed: FileGuard | None = None

    def __init__(self, folder: str) -> None:
        """The job's changes go into `folder`, whose parent is trainkit's own."""
        self._overlay = Overlay(folder, [os.path.dirname(folder), *_download_caches()])
        self._temporary = os.path.join(folder, "tmp")
        self._thread = threading.local()
        self._patcher = Patcher()

    def install(self) -> None:
        os.makedirs(self._temporary, exist_ok=True)
        os.environ["TMPDIR"] = tempfile.tempdir = self._temporary
        sys.dont_write_bytecode = True
        overlay, overwritable = self._overlay, partial(self._overlay.writable, keep=False)
        reading, changing = self._mapping(overlay.readable), self._mapping(overlay.writable)
        arounds: dict[str, Any] = {
            **dict.fromkeys(("stat", "lstat", "access", "readlink", "chdir", "listxattr", "getxattr"), reading),
            **dict.fromkeys(("truncate", "chmod", "chown", "utime", "setxattr"), changing),
            **dict.fromkeys(("mkdir", "mkfifo"), self._mapping(overlay.creatable)),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._rename),
            **dict.fromkeys(("symlink", "link"), self._link),
            "open": self._os_open,
            "listdir": self._listdir,
            "scandir": self._scandir,
        }
        for name, around in arounds.items():
            self._wrap(os, name, around)
        self._wrap(shutil, "rmtree", self._rmtree)
        self._wrap(io, "open", self._open)
        self._patcher.replace(builtins, "open", io.open)
        for module, name in (("tarfile", "bltn_open"), ("bz2", "_builtin_open")):
            self._patcher.replace(sys.modules.get(module), name, io.open, optional=True)
        for table, where in ((_NATIVE_WRITERS, overwritable), (_NATIVE_READERS, overlay.readable)):
            for module, name, position, keyword in table:
                after_import(module, partial(self._wrap_native, name, self._mapping(where, position, keyword)))
        after_import("sqlite3", partial(self._wrap_native, "connect", self._mapping(overlay.writable, 0, "database")))
        after_import("h5py", lambda h5py: self._patcher.wrap(h5py.File, "__init__", self._open_hdf5))
        if hasattr(sys, "addaudithook"):
            sys.addaudithook(self._refuse_what_got_past)
        trackers.disable(self._patcher, self._temporary)
        FileGuard.installed = self

    def writable(self, path: str) -> str:
        """For a path that is handed to another program, or to native code."""
        return self._map(self._overlay.writable, path)

    def readable(self, path: str) -> str:
        return self._map(self._overlay.readable, path)

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        if hasattr(owner, name):
            original = getattr(owner, name)
            self._patcher.replace_everywhere(owner, name, _Unbound(around, original))
            for abilities in (os.supports_follow_symlinks, os.supports_fd, os.supports_dir_fd):
                if original in abilities:
                    abilities.add(getattr(owner, name))

    def _wrap_native(self, path: str, around: Callable[..., Any], owner: Any) -> None:
        *parents, name = path.split(".")
        for parent in parents:
            owner = getattr(owner, parent, None)
        if name == "save":  # the only method among them
            self._patcher.wrap(owner, name, around, optional=True)
        else:
            self._wrap(owner, name, around)

    @contextmanager
    def _unguarded(self) -> Iterator[None]:
        """The overlay's own operations are on real paths."""
        self._thread.is_inside = True
        try:
            yield
        finally:
            self._thread.is_inside = False

    def _locate(self, path: Any, dir_fd: int | None = None) -> str | None:
        if getattr(self._thread, "is_inside", False) or not isinstance(path, (str, bytes, os.PathLike)):
            return None
        name = os.fsdecode(path)
        if name in ("", ":memory:") or "\0" in name:
            return None
        with self._unguarded():
            return self._overlay.locate(name if dir_fd is None else os.path.join(_folder_of(dir_fd), name))

    def _map(self, where: Callable[[str], str], path: Any, dir_fd: int | None = None) -> Any:
        located = self._locate(path, dir_fd)
        if located is None:
            return path
        with self._unguarded():
            mapped = where(located)
        is_unchanged = mapped == located and (os.path.isabs(path) or os.path.abspath(os.fsdecode(path)) == located)
        return path if is_unchanged else mapped

    def _mapping(self, where: Callable[[str], str], position: int = 0, keyword: str = "path") -> Callable[..., Any]:
        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            given = list(args)
            if len(given) > position:
                given[position] = self._map(where, given[position], kwargs.get("dir_fd"))
            elif keyword in kwargs:
                kwargs[keyword] = self._map(where, kwargs[keyword], kwargs.get("dir_fd"))
            return original(*given, **kwargs)

        return around

    def _for_mode(self, mode: str) -> Callable[[str], str]:
        if "x" in mode:
            return self._overlay.creatable
        if not set(mode) & set("wa+"):
            return self._overlay.readable
        return partial(self._overlay.writable, keep="w" not in mode)

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return original(self._map(self._for_mode(mode), file), mode, *args, **kwargs)

    def _os_open(self, original: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        mode = "x" if flags & os.O_EXCL else "w" if flags & os.O_TRUNC else "a" if flags & _WRITING else "r"
        return original(self._map(self._for_mode(mode), path, kwargs.get("dir_fd")), flags, *args, **kwargs)

    def _open_hdf5(self, original: Callable[..., Any], file: Any, name: Any, mode: str = "r", *a: Any, **k: Any) -> Any:
        return original(file, self._map(self._for_mode(mode or "r"), name), mode, *a, **k)

    def _remove(self, original: Callable[..., Any], path: Any, *, dir_fd: int | None = None) -> None:
        located = self._locate(path, dir_fd)
        is_full = located is not None and os.path.isdir(located) and not os.path.islink(located) and os.listdir(located)
        if is_full:
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        if located is None:
            return original(path, dir_fd=dir_fd)
        with self._unguarded():
            self._overlay.remove(located)

    def _rmtree(self, original: Callable[..., Any], path: Any, ignore_errors: bool = False, *a: Any, **k: Any) -> None:
        located = self._locate(path, k.get("dir_fd"))
        if getattr(self._thread, "is_inside", False):
            return original(path, ignore_errors, *a, **k)
        with self._unguarded():
            if located is None:
                original(path, ignore_errors, *a, **k)
            elif not ignore_errors or os.path.lexists(self._overlay.readable(located)):
                self._overlay.remove(located)

    def _rename(self, original: Callable[..., Any], src: Any, dst: Any, **folders: Any) -> None:
        old, new = self._locate(src, folders.get("src_dir_fd")), self._locate(dst, folders.get("dst_dir_fd"))
        if old is not None and new is not None:
            with self._unguarded():
                return self._overlay.rename(old, new)
        destination = self._map(partial(self._overlay.writable, keep=False), dst, folders.get("dst_dir_fd"))
        original(self._map(self._overlay.writable, src), destination, **folders)
        if old is not None and os.path.lexists(src):  # only its copy has moved
            os.remove(src)

    def _link(self, original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        new = self._locate(dst, kwargs.get("dir_fd"))
        if new is None:
            return original(src, dst, *args, **kwargs)
        # A hard link would let a write reach the original, so both kinds become symbolic.
        target = os.path.join(os.path.dirname(new), src) if original.__name__ == "symlink" else src
        target, link = os.path.abspath(self.readable(target)), self._map(self._overlay.creatable, new)
        with self._unguarded():
            os.symlink(target, link)

    def _entries(self, path: Any) -> list[os.DirEntry[str]] | None:
        located = self._locate("." if path is None else path)
        if located is None or isinstance(path, bytes):
            return None
        with self._unguarded():
            return self._overlay.entries(located)

    def _listdir(self, original: Callable[..., Any], path: Any = None) -> Any:
        entries = self._entries(path)
        return original(self.readable(path)) if entries is None else [entry.name for entry in entries]

    def _scandir(self, original: Callable[..., Any], path: Any = None) -> Any:
        entries = self._entries(path)
        return original(self.readable(path)) if entries is None else _Listing(entries)

    def _refuse_what_got_past(self, event: str, args: tuple[Any, ...]) -> None:
        positions = (0,) if event == "open" and args[2] & _WRITING else _CHANGES.get(event)
        if not positions or getattr(self._thread, "is_inside", False):
            return
        with self._unguarded():
            for path in (args[position] for position in positions if not isinstance(args[position], int)):
                is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
                if not is_special and not self._overlay.is_scratch(os.fsdecode(path)):
                    raise PermissionError(errno.EACCES, "trainkit's file guard could not redirect this change", path)


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __iter__(self) -> _Listing:
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close


def _folder_of(descriptor: int) -> str:
    return os.path.realpath(f"/dev/fd/{descriptor}")


def _download_caches() -> list[str]:
    """Downloads and compiled kernels are kept, or every trial would fetch them again."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hub = os.environ.get("HF_HOME") or os.path.join(cache, "huggingface")
    torch_home = os.environ.get("TORCH_HOME") or os.path.join(cache, "torch")
    folders = [os.path.join(hub, name) for name in ("hub", "datasets", "modules", "xet")]
    folders += [os.path.join(torch_home, "hub"), os.path.join(cache, "torch_extensions")]
    return [*folders, os.path.expanduser("~/.triton")]
