"""A view of the file system in which every change lands in a scratch folder. It runs on Python 3.7.

All that it knows is on disk, so a job's processes share one view.
"""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
from functools import lru_cache

LARGEST_COPY = 2**30
_SYSTEM = ("/dev/", "/proc/", "/sys/")


class Overlay:
    def __init__(self, folder: str, exempt: list[str]) -> None:
        """Paths under `exempt` are changed for real."""
        self._changed, self._deleted = (os.path.join(os.path.realpath(folder), name) for name in ("new", "deleted"))
        self._exempt = tuple(os.path.join(os.path.realpath(path), "") for path in exempt)
        self._real_folder = lru_cache(maxsize=4096)(os.path.realpath)

    def locate(self, path: str) -> str | None:
        """The one absolute name of `path`, or None if it is not guarded."""
        path = os.path.abspath(path)
        if path.startswith(_SYSTEM) and not path.startswith("/dev/shm/"):
            return None
        folder, name = os.path.split(path)
        path = os.path.join(self._real_folder(folder), name)
        if path.startswith(self._changed + os.sep):  # the job has changed into a folder that it made
            rest = path[len(self._changed) :]
            return rest if os.name == "posix" else f"{rest[1]}:{rest[2:]}"
        return None if os.path.join(path, "").startswith(self._exempt) else path

    def is_scratch(self, path: str) -> bool:
        """Whether changing `path` for real harms nothing."""
        path = os.path.realpath(path)
        return path.startswith(self._changed + os.sep) or self.locate(path) is None

    def readable(self, path: str) -> str:
        """Where the job's current version of `path` is. A folder that was there before stays itself."""
        twin = self._twin(path)
        if self._is_deleted(path):
            return twin
        if os.path.lexists(twin):
            return path if os.path.isdir(path) else twin
        if os.path.islink(path) and os.path.lexists(self._twin(os.path.realpath(path))):
            return self.readable(os.path.realpath(path))
        return path

    def writable(self, path: str, keep: bool = True) -> str:
        """Where to write instead. With `keep`, that starts as a copy of what is there."""
        source, twin = self.readable(path), self._twin(path)
        if os.path.exists(source) and not (os.path.isfile(source) or os.path.isdir(source)):
            return source  # a pipe or a device
        self._make_parent(path)
        if os.path.isdir(source):
            os.makedirs(twin, exist_ok=True)
        elif keep and os.path.exists(source) and (source != twin or os.path.islink(twin)):
            if os.path.getsize(source) > LARGEST_COPY:
                raise PermissionError(
                    errno.EACCES, "trainkit's file guard copies no file over 1 GiB to change it", path
                )
            partial = f"{twin}.{os.getpid()}"
            shutil.copyfile(source, partial)
            os.replace(partial, twin)
        elif os.path.islink(twin):
            os.unlink(twin)
        return twin

    def creatable(self, path: str) -> str:
        if os.path.lexists(self.readable(path)):
            raise _error(errno.EEXIST, path)
        self._make_parent(path)
        return self._twin(path)

    def entries(self, path: str) -> list[os.DirEntry[str]] | None:
        """What the folder holds now, or None if the job has changed nothing in it."""
        twin = self._twin(path)
        if not os.path.isdir(twin) and not self._is_deleted(path):
            return None
        found = {}
        if os.path.isdir(path) and not self._is_deleted(path):
            found = {entry.name: entry for entry in os.scandir(path) if not self._is_deleted(entry.path)}
        found.update((entry.name, entry) for entry in os.scandir(twin))
        return list(found.values())

    def remove(self, path: str) -> None:
        """A file, or a folder with all that it holds."""
        twin = self._twin(path)
        if not os.path.lexists(self.readable(path)):
            raise _error(errno.ENOENT, path)
        if os.path.isdir(twin) and not os.path.islink(twin):
            shutil.rmtree(twin)
        elif os.path.lexists(twin):
            os.unlink(twin)
        self._hide(path)

    def rename(self, old: str, new: str) -> None:
        source = self.readable(old)
        if not os.path.lexists(source):
            raise _error(errno.ENOENT, old)
        if old == new:
            return
        self._make_parent(new)
        self._hide(new)
        if source == self._twin(old):
            os.replace(source, self._twin(new))
            self._hide(old)
        else:
            self._link_tree(old, self._twin(new))
            self.remove(old)

    def _link_tree(self, path: str, destination: str) -> None:
        """Links stand for what was there before, so that moving a large checkpoint copies nothing."""
        source = self.readable(path)
        if os.path.isdir(source):
            os.makedirs(destination, exist_ok=True)
            entries = self.entries(path)
            for entry in os.scandir(source) if entries is None else entries:
                self._link_tree(os.path.join(path, entry.name), os.path.join(destination, entry.name))
        elif source == self._twin(path):
            os.replace(source, destination)
        else:
            if os.path.lexists(destination):
                os.unlink(destination)
            os.symlink(source, destination)

    def _twin(self, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        return os.path.join(self._changed, drive.replace(":", "").lstrip("\\"), rest.lstrip("\\/"))

    def _make_parent(self, path: str) -> None:
        folder = os.path.dirname(path)
        if not os.path.isdir(self.readable(folder)):
            raise _error(errno.ENOENT, path)
        os.makedirs(self._twin(folder), exist_ok=True)

    def _hide(self, path: str) -> None:
        if os.path.lexists(path):
            os.makedirs(self._twin(os.path.dirname(path)), exist_ok=True)
            os.makedirs(self._marker(path), exist_ok=True)

    def _is_deleted(self, path: str) -> bool:
        if not os.path.isdir(self._deleted):
            return False
        while path != os.path.dirname(path):
            if os.path.exists(self._marker(path)):
                return True
            path = os.path.dirname(path)
        return False

    def _marker(self, path: str) -> str:
        return os.path.join(self._deleted, hashlib.sha256(os.fsencode(path)).hexdigest())


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
