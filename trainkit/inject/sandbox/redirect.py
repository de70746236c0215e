"""Sends Python's file functions to the trial's copy when they are given a path outside it. It runs on Python 3.7."""

from __future__ import annotations

import builtins
import errno
import io
import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from importlib import import_module
from typing import Any

from trainkit.inject import user_paths
from trainkit.inject.patches import Patcher, after_import
from trainkit.inject.sandbox import copies
from trainkit.inject.sandbox.copies import Copy
from trainkit.inject.sandbox.settings import tell

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SEEN, _MADE = "=", "+"  # in the list of redirected paths: any path, and a folder that the job called `mkdir` for
_STANDARD_LIBRARY = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
_MOST_PATHS_TOLD = 1000
_thread = threading.local()


@contextmanager
def suspended() -> Iterator[None]:
    """trainkit's own file operations are on real paths."""
    before, _thread.is_suspended = getattr(_thread, "is_suspended", False), True
    try:
        yield
    finally:
        _thread.is_suspended = before


class RedirectedPaths:
    """The absolute paths whose current version is in a copy. They are listed in a file, which all processes follow."""

    def __init__(self, copy: Copy) -> None:
        self.made: set[str] = set()
        self._file, self._size = f"{copy.root}.redirected", 0
        self.all: set[str] = set()
        self._parents: set[str] = set()

    def add(self, path: str, is_made: bool = False) -> bool:
        """False if it was covered already."""
        self.refresh()
        if is_under(path, self.made if is_made else self.all):
            return False
        with open(self._file, "ab") as file:
            file.write(os.fsencode(f"{_MADE if is_made else _SEEN}{path}\0"))
        self.refresh()
        return True

    def __contains__(self, path: str) -> bool:
        return path in self._parents or is_under(path, self.all)

    def refresh(self) -> None:
        with suppress(OSError):
            if os.stat(self._file).st_size > self._size:
                with open(self._file, "rb") as file:
                    file.seek(self._size)
                    for line in file.read().split(b"\0")[:-1]:
                        self._size += len(line) + 1
                        path = os.fsdecode(line[1:])
                        self.all.add(path)
                        self._parents.add(os.path.dirname(path))
                        self.made |= {path} if line.startswith(_MADE.encode()) else set()


def is_under(path: str, folders: set[str]) -> bool:
    while folders and path and path not in folders:
        path = path.rpartition(os.sep)[0]
    return path in folders


class Redirect:
    def __init__(self, copy: Copy, caches: Copy, own_folders: list[str]) -> None:
        """Paths in `own_folders` are trainkit's, and are left as they are."""
        self._caches, self._own = caches, {*own_folders}
        self._patcher = Patcher()
        self._replaced: dict[int, Any] = {}
        self._follows_joins = False
        self.use(copy)

    def use(self, copy: Copy) -> None:
        self.copy, self.paths = copy, RedirectedPaths(copy)

    def install(self) -> None:
        reading, changing = self._mapping(self.readable), self._mapping(self.writable)
        arounds: dict[str, Any] = {
            **dict.fromkeys(("access", "readlink", "listdir", "statvfs", "listxattr", "getxattr"), reading),
            **dict.fromkeys(("truncate", "chmod", "chown", "utime", "setxattr", "removexattr", "rmdir"), changing),
            **dict.fromkeys(("remove", "unlink", "mkfifo"), self._mapping(partial(self.writable, follow=False))),
            **dict.fromkeys(("rename", "replace"), self._rename),
            **dict.fromkeys(("stat", "lstat"), self._stat),
            **dict.fromkeys(("link", "symlink"), self._link),
            "chdir": self._mapping(self.folder),
            "mkdir": self._mkdir,
            "open": self._os_open,
            "scandir": self._scandir,
        }
        for name, around in arounds.items():
            self._wrap(os, name, around)
        self._wrap(shutil, "rmtree", self._rmtree)
        self._wrap(io, "open", self._open)
        self._patcher.replace(builtins, "open", io.open)
        for module in ("pathlib", "glob", "tarfile", "bz2"):  # these keep the functions under names of their own
            self._rebind(sys.modules.get(module))
        self._wrap(os.path, "relpath", _relative_path)
        after_import("pathlib", lambda pathlib: self._patcher.wrap(pathlib.PurePath, "relative_to", _relative_to))
        after_import("torch", self._wrap_torch)
        after_import("safetensors", self._wrap_safetensors)

    def refuse_other_writes(self) -> None:
        """Where the kernel will not, for what Python opens without the functions above, such as `io.FileIO`."""

        def check(event: str, args: tuple[Any, ...]) -> None:
            path = self._locate(args[0]) if event == "open" and args[2] & _WRITING else None
            if path:
                with suspended():
                    real = os.path.realpath(path)
                    is_users = not (is_under(real, self._own) or copies.is_system(real))
                    if is_users and (os.path.isfile(real) or not os.path.exists(real)):
                        raise PermissionError(errno.EACCES, copies.REFUSED, args[0])

        getattr(sys, "addaudithook", id)(check)

    def readable(self, path: str) -> str:
        if user_paths.STORE in path:
            return path
        self.paths.refresh()
        return self.copy.place_of(path) if os.path.normpath(path) in self.paths else path

    def writable(self, path: str, follow: bool = True, keep: bool = True) -> str:
        follow = follow or path.endswith((os.sep, os.sep + os.curdir))  # the kernel follows `link/` in any case
        place = self._copy_of(path).writable(path, follow, keep)
        if user_paths.STORE not in path and user_paths.STORE in place:
            for name in {os.path.normpath(path), user_paths.in_text(place)}:
                if self.paths.add(name) and len(self.paths.all) < _MOST_PATHS_TOLD:
                    tell(redirected_files=(name,))
        return place + os.sep if path.endswith(os.sep) else place

    def for_program(self, path: str) -> str:
        """For another program's argument. A path that does not exist yet is one that the program is going to write."""
        if self._is_own(path):
            return path
        return self.readable(path) if os.path.lexists(path) else self.writable(path)

    def folder(self, path: str) -> str:
        """For a folder that the job will work in. Its files are copied, so that native code can change them too."""
        copy = self._copy_of(path)
        original = copy.original_of(copy.writable(path, follow=False))
        if original and os.path.isdir(original):
            copy.add(original)
        return self.writable(path)

    def _copy_of(self, path: str) -> Copy:
        return self._caches if path.startswith(self._caches.root + os.sep) else self.copy

    def _locate(self, path: Any, dir_fd: int | None = None) -> str | None:
        """The absolute path, or None if it is not to be redirected."""
        if getattr(_thread, "is_suspended", False) or not isinstance(path, (str, bytes, os.PathLike)):
            return None
        name = os.fsdecode(path)
        if not name or "\0" in name:
            return None
        if not os.path.isabs(name):
            with suspended():
                name = os.path.join(os.getcwd() if dir_fd is None else os.path.realpath(f"/dev/fd/{dir_fd}"), name)
        return None if self._is_own(name) or copies.is_system(name) else name

    def _is_own(self, path: str) -> bool:
        return is_under(path, self._own) and user_paths.in_text(path) == path

    def mapped(self, where: Callable[[str], str], path: Any, dir_fd: int | None = None) -> Any:
        located = self._locate(path, dir_fd)
        if located is None:
            return path
        with suspended():
            place = where(located)
        if place == located:
            # A Path in a redirected folder names the copy only while the redirect is on, so keep what it said just now.
            is_joined = isinstance(path, os.PathLike) and user_paths.STORE in os.fsdecode(path)
            return located if is_joined else path
        return os.fsencode(place) if isinstance(path, bytes) else place

    def _mapping(self, where: Callable[[str], str], position: int = 0, keyword: str = "path") -> Callable[..., Any]:
        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            given = list(args)
            if len(given) > position:
                given[position] = self.mapped(where, given[position], kwargs.get("dir_fd"))
            elif keyword in kwargs:
                kwargs[keyword] = self.mapped(where, kwargs[keyword], kwargs.get("dir_fd"))
            return original(*given, **kwargs)

        return around

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        if hasattr(owner, name):
            original = getattr(owner, name)
            self._replaced[id(original)] = wrapper = _Unbound(around, original)
            self._patcher.replace_everywhere(owner, name, wrapper)
            for abilities in (os.supports_follow_symlinks, os.supports_fd, os.supports_dir_fd):
                if original in abilities:
                    abilities.add(wrapper)

    def _rebind(self, module: Any) -> None:
        classes = [each for each in getattr(module, "__dict__", {}).values() if isinstance(each, type)]
        for owner in [module, *(each for each in classes if each.__module__ == module.__name__)] if module else ():
            for name, value in list(vars(owner).items()):
                wrapper = self._replaced.get(id(value.__func__ if isinstance(value, staticmethod) else value))
                if wrapper:
                    self._patcher.replace(owner, name, wrapper)

    def _wrap_torch(self, torch: Any) -> None:
        overwriting = partial(self.writable, keep=False)
        native = getattr(torch, "_C", None)
        self._wrap(native, "PyTorchFileWriter", self._mapping(overwriting))
        self._wrap(getattr(torch, "jit", None), "load", self._mapping(self.readable, 0, "f"))
        self._wrap(getattr(torch, "UntypedStorage", None), "from_file", self._mapping(self.readable, 0, "filename"))
        for name in ("ScriptModule", "ScriptFunction"):
            self._patcher.wrap(getattr(native, name, None), "save", self._mapping(overwriting, 1, "filename"))
        # For `init_method="file:///tmp/rendezvous"`.
        rendezvous = sys.modules.get("torch.distributed.rendezvous")
        if hasattr(rendezvous, "FileStore"):
            store = _Unbound(self._mapping(self.writable), vars(rendezvous)["FileStore"])
            self._patcher.replace(rendezvous, "FileStore", store)

    def _wrap_safetensors(self, module: Any) -> None:
        self._wrap(module, "serialize_file", self._mapping(partial(self.writable, keep=False), 1, "filename"))
        self._wrap(module, "safe_open", self._mapping(self.readable, 0, "filename"))

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        flags = os.O_EXCL if "x" in mode else os.O_TRUNC if "w" in mode else os.O_RDWR if {*mode} & {*"a+"} else 0
        return original(self.mapped(self._for_flags(flags), file), mode, *args, **kwargs)

    def _os_open(self, original: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        return original(self.mapped(self._for_flags(flags), path, kwargs.get("dir_fd")), flags, *args, **kwargs)

    def _for_flags(self, flags: int) -> Callable[[str], str]:
        if not flags & (_WRITING | os.O_EXCL):
            return self.readable
        return partial(self.writable, follow=not flags & os.O_EXCL, keep=not flags & os.O_TRUNC)

    def _mkdir(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        def announce(located: str) -> str:
            place = self.folder(located)
            if user_paths.STORE not in located and user_paths.STORE in place:
                if self.paths.add(os.path.normpath(located), is_made=True):
                    tell(redirected_folders=(os.path.normpath(located),))
                self._follow_joins()
            return place

        original(self.mapped(announce, path, kwargs.get("dir_fd")), *args, **kwargs)

    def _follow_joins(self) -> None:
        """A library builds a path in its output folder with `join` or pathlib, and may hand it to native code."""

        def around(original: Callable[..., Any], *parts: Any) -> Any:
            path, caller = original(*parts), sys._getframe(2).f_code
            if type(path) is not str or not is_under(path, self.paths.made) or self._locate(path) is None:
                return path
            if "-packages" in caller.co_filename or caller.co_name in ("fsencode", "fsdecode"):
                return self.copy.place_of(path)
            with suspended():  # the user's own code may parse the paths of its data, so those keep their form
                is_kept = caller.co_filename.startswith(_STANDARD_LIBRARY) or os.path.lexists(path)
            return path if is_kept else self.copy.place_of(path)

        if not self._follows_joins:
            self._follows_joins = True
            self._wrap(os.path, "join", around)
            self._patcher.wrap(import_module("pathlib").PurePath, "__fspath__", around)

    def _rename(self, original: Callable[..., Any], src: Any, dst: Any, **folders: Any) -> None:
        where = partial(self.writable, follow=False)
        old, new = (
            self.mapped(where, src, folders.get("src_dir_fd")),
            self.mapped(where, dst, folders.get("dst_dir_fd")),
        )
        try:
            original(old, new, **folders)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.ENOTDIR) or self._locate(src) is None:
                raise
            old, new = os.fsdecode(old), os.fsdecode(self.mapped(self.writable, dst) if os.path.isdir(dst) else new)
            with suspended():
                copies.move(old, new)

    def _link(self, original: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if original.__name__ == "link":
            src = self.mapped(self.writable, src, kwargs.get("src_dir_fd"))
        elif os.path.isabs(src):
            src = self.mapped(lambda path: self._copy_of(path).place_of(path), src)
        folder = kwargs.get("dir_fd", kwargs.get("dst_dir_fd"))
        original(src, self.mapped(partial(self.writable, follow=False), dst, folder), *args, **kwargs)

    def _rmtree(self, original: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        place = self.mapped(partial(self.writable, follow=False), path, kwargs.get("dir_fd"))
        is_redirected = self._locate(path) is not None
        with suspended():  # links are removed as links, so a large folder costs nothing
            if is_redirected and self.copy.original_of(os.fsdecode(place).rstrip(os.sep)):
                return os.unlink(os.fsdecode(place).rstrip(os.sep))
            return original(place, *args, **kwargs)

    def _stat(self, original: Callable[..., Any], path: Any, **kwargs: Any) -> Any:
        """A link that stands for the user's file looks like that file, or `os.walk` would not enter linked data."""
        place = self.mapped(self.readable, path, kwargs.get("dir_fd"))
        status = original(place, **kwargs)
        target = stat.S_ISLNK(status.st_mode) and self._original_of(place, kwargs.get("dir_fd"))
        return original(target) if target else status

    def _original_of(self, path: Any, dir_fd: int | None = None) -> str | None:
        located = self._locate(path, dir_fd)
        with suspended():
            return self.copy.original_of(located) if located and user_paths.STORE in located else None

    def _scandir(self, original: Callable[..., Any], path: Any = None) -> Any:
        place = self.mapped(self.readable, path)
        listing = original(place)
        is_in_copy = user_paths.STORE in (self._locate("." if place is None else place) or "")
        given = None if place is path else os.fspath(path)
        return _Entries(listing, self._original_of, given) if is_in_copy else listing


def _relative_path(relpath: Callable[..., Any], path: Any, start: Any = None) -> Any:
    """One of the two may be in the copy, and the other written as the user knows it."""
    pair = [os.fspath(os.curdir if each is None else each) for each in (path, start)]
    if not all(each and isinstance(each, str) for each in pair):
        return relpath(path, start)
    return relpath(*(user_paths.in_text(os.path.abspath(each)) or os.sep for each in pair))


def _relative_to(relative_to: Callable[..., Any], path: Any, *others: Any, **options: Any) -> Any:
    path, *parts = (type(path)(user_paths.in_text(str(each))) for each in (path, *others))
    return relative_to(path, *parts, **options)


class _Unbound:
    """Like a built-in function, and unlike one in Python, it does not become a method when a class stores it."""

    def __init__(self, around: Callable[..., Any], original: Callable[..., Any]) -> None:
        update_wrapper(self, original, updated=())
        self._call = partial(around, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> Any:
        return getattr, (_Module(self.__module__), self.__name__)  # type: ignore[attr-defined]


class _Module(str):
    def __reduce__(self) -> Any:
        return import_module, (str(self),)


class _Entries:
    """What `os.scandir` returns for a folder in the copy. `given` is the caller's name for it, if that differs."""

    def __init__(self, listing: Any, original_of: Callable[[str], str | None], given: Any) -> None:
        self._listing, self._original_of, self._given, self.close = listing, original_of, given, listing.close

    def __next__(self) -> Any:
        entry = next(self._listing)
        stands_for_file = bool(entry.is_symlink() and self._original_of(entry.path))
        if self._given is None:
            return _ShownEntry(entry, entry.path, True) if stands_for_file else entry
        return _ShownEntry(entry, os.path.join(self._given, entry.name), stands_for_file)

    def __iter__(self) -> _Entries:
        return self

    __enter__ = __iter__

    def __exit__(self, *_: object) -> None:
        self.close()


class _ShownEntry:
    """A link that stands for the user's file is shown as that file."""

    def __init__(self, entry: os.DirEntry[str], path: str, stands_for_file: bool) -> None:
        self._entry, self.path, self._stands_for_file = entry, path, stands_for_file

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._entry, name)
        is_followed = self._stands_for_file and name in ("is_dir", "is_file", "stat")
        return (lambda follow_symlinks=True: found()) if is_followed else found

    def __fspath__(self) -> str:
        return self.path

    def is_symlink(self) -> bool:
        return not self._stands_for_file and self._entry.is_symlink()
