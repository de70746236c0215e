"""A throw-away copy of the user's files, made of real folders and files. It runs on Python 3.7.

A copy starts at the file system's root, so `/home/me/train.py` is at `ROOT/home/me/train.py` and `../data` leads where
it should. Whatever has not been copied is a link to the original, and is copied when Python is about to change it.
All of its state is on disk, so the processes of a job share it. A program's arguments are changed to name it.
"""

from __future__ import annotations

import errno
import heapq
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import NamedTuple

from trainkit.inject import user_paths

LARGEST_CHANGED_FILE = 2**30
REFUSED = "trainkit refused this write"
_MOST_LINKS_FOLLOWED = 40
_MOST_LINKED_ENTRIES = 5000
_HIDDEN_SHARE = 1 / 200
_ENVIRONMENT_FILES = ("pyvenv.cfg", "conda-meta")
_NEVER_COPIED = re.compile(r"\.git|__pycache__|node_modules|trainkit-\w{8}")  # the last is a run's own folder
_SCRIPTS = (".py", ".sh")
_PATH_IN_SHELL_TEXT = re.compile(r"""(?<![^\s="'>])/[^\s"'`$;&|<>:,()*?]+""")  # mkdir -p "/data/out" > /tmp/log


class Allowance(NamedTuple):
    """How much of a folder is copied in advance. The rest is linked."""

    entries: int
    entries_in_one_folder: int
    total_bytes: int
    file_bytes: int


USUAL = Allowance(3000, 1000, 128 << 20, 16 << 20)
WITHOUT_KERNEL_RULES = Allowance(20_000, 5000, 1 << 30, 256 << 20)  # a native write through a link is not refused


class Copy:
    def __init__(self, root: str, allowance: Allowance = USUAL) -> None:
        self.root, self.allowance = root, allowance
        self._run_folder = os.path.dirname(os.path.dirname(root))

    def place_of(self, path: str) -> str:
        """Where an absolute path is in this copy."""
        drive, rest = os.path.splitdrive(user_paths.in_text(path))
        return self.root + (os.sep + drive.strip(":\\") if drive else "") + rest

    def original_of(self, link: str) -> str | None:
        """What a link in this copy stands for, or None for anything else, such as the user's own links."""
        try:
            target = os.readlink(link)
        except (OSError, ValueError):
            return None
        return target if os.path.isabs(target) and user_paths.STORE not in target else None

    def add(self, folder: str) -> str:
        """Copy a folder as far as the allowance goes, and return its place.

        A folder passes its share of the allowance on to its subfolders in equal parts. Code and outputs are therefore
        reached first, and the thousand folders of a dataset are never opened.
        """
        entries_left, bytes_left = self.allowance.entries, self.allowance.total_bytes
        pending = [(-1.0, os.path.realpath(folder))]
        seen: set[str] = set()
        while pending and entries_left > 0:
            share, real = heapq.heappop(pending)
            is_top = not seen
            entries = [] if real in seen else self._entries_to_copy(real, self.allowance.entries_in_one_folder)
            seen.add(real)
            if entries is None:
                continue
            place, subfolders = self.writable(real), []
            entries_left -= len(entries) + 1
            for entry in entries:
                with suppress(OSError):  # it cannot be read, or it has just been deleted
                    link = os.path.join(place, entry.name)
                    if entry.is_dir():
                        subfolders.append(entry)
                    elif entry.is_file() and entry.stat().st_size <= min(bytes_left, self.allowance.file_bytes):
                        bytes_left -= entry.stat().st_size
                        if entry.is_symlink():
                            self.writable(entry.path)
                        elif self.original_of(link):
                            _copy_over(link, entry.path)
            for entry in subfolders if is_top else ():
                # A shell can add a file to a folder of many logs, though none of them is copied.
                is_plain = not (entry.name.startswith(".") or _NEVER_COPIED.fullmatch(entry.name))
                if is_plain and self._entries_to_copy(entry.path, _MOST_LINKED_ENTRIES) is not None:
                    self.writable(entry.path)
            for entry in subfolders:
                part = share / len(subfolders) * (_HIDDEN_SHARE if entry.name.startswith(".") else 1)
                if -part * self.allowance.entries >= 1 and not _NEVER_COPIED.fullmatch(entry.name):
                    heapq.heappush(pending, (part, os.path.realpath(entry.path) if entry.is_symlink() else entry.path))
        return self.place_of(folder)

    def _entries_to_copy(self, folder: str, most: int) -> list[os.DirEntry[str]] | None:
        with suppress(OSError), os.scandir(folder) as listing:
            entries = list(islice(listing, most + 1))
            is_environment = any(entry.name in _ENVIRONMENT_FILES for entry in entries) and folder != os.getcwd()
            if len(entries) <= most and not (is_environment or is_system(folder)):
                return entries
        return None

    def writable(self, path: str, follow: bool = True, keep: bool = True) -> str:
        """The place of an absolute path, once no link on the way to it leads back to the user's files.

        Without `follow`, the last part may stay a link, as when it is to be renamed. Without `keep`, the file is about
        to be overwritten, so its contents are not copied.
        """
        top = self.place_of(os.path.splitdrive(user_paths.in_text(path))[0] + os.sep)
        if not os.path.isdir(top):
            self._replace_link(top.rstrip(os.sep), user_paths.in_text(top), keep=True)
        current, pending, followed = self.root, _parts(self.place_of(path)[len(self.root) :]), 0
        while pending:
            name = pending.pop(0)
            if name == os.pardir:
                current = current if current == self.root else os.path.dirname(current)
                continue
            place = os.path.join(current, name)
            self._link_if_unlisted(place)
            original = self.original_of(place) if pending or follow else None
            if original:
                is_device = os.path.exists(original) and not (os.path.isdir(original) or os.path.isfile(original))
                if is_device or original == self._run_folder:
                    return os.path.join(original, *pending)
                self._replace_link(place, original, keep)
            elif (pending or follow) and os.path.islink(place):
                followed += 1
                if followed > _MOST_LINKS_FOLLOWED:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                target = os.readlink(place)
                if os.path.isabs(target):
                    current, target = self.root, self.place_of(target)[len(self.root) :]
                pending[:0] = _parts(target)
                continue
            current = place
        if follow and os.path.isfile(current) and os.stat(current).st_nlink > 1:  # a hard link
            _copy_over(current, current, keep)
        return current

    def _link_if_unlisted(self, place: str) -> None:
        """On a cluster, `/home` may not be listable, or may mount a folder only when it is asked for."""
        original = user_paths.in_text(place)
        if os.path.lexists(place) or not os.path.lexists(original):
            return
        if os.path.ismount(original) or not os.access(os.path.dirname(original), os.R_OK):
            with suppress(OSError):
                self._link(original, place, os.path.isdir(original))

    def _replace_link(self, link: str, original: str, keep: bool) -> None:
        with self._locked():
            if os.path.lexists(link) and not self.original_of(link):
                return  # another process has just done it
            if not os.path.isdir(original):
                return _copy_over(link, original, keep)
            draft = tempfile.mkdtemp(dir=os.path.dirname(self.root))
            with suppress(PermissionError), os.scandir(original) as entries:
                for entry in entries:
                    self._link(entry.path, draft + os.sep + entry.name, entry.is_dir(), entry.is_symlink())
            os.chmod(draft, 0o755)
            os.makedirs(os.path.dirname(link), exist_ok=True)
            with suppress(FileNotFoundError):
                os.unlink(link)
            move(draft, link)

    def _link(self, original: str, link: str, is_folder: bool, is_link: bool = False) -> None:
        target = os.readlink(original) if is_link else original
        try:
            os.symlink(self.place_of(target) if is_link and os.path.isabs(target) else target, link, is_folder)
        except OSError:
            if sys.platform != "win32":
                raise
            import _winapi  # symbolic links need a privilege there

            with suppress(OSError):
                if is_folder:
                    _winapi.CreateJunction(original, link)
                elif os.path.getsize(original) <= self.allowance.file_bytes:
                    shutil.copy2(original, link)
                else:
                    os.link(original, link)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with open(f"{self.root}.lock", "w") as lock:
            if sys.platform != "win32":
                import fcntl

                with suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def is_system(path: str) -> bool:
    """Devices and the kernel's own files are never copied or redirected."""
    return (path + "/").startswith(("/dev/", "/proc/", "/sys/")) and not (path + "/").startswith("/dev/shm/")


def move(source: str, destination: str) -> None:
    """`os.replace`, also under the first version of Landlock, which refuses it between two folders."""
    try:
        os.replace(source, destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with suppress(OSError):
            (os.rmdir if os.path.isdir(destination) and not os.path.islink(destination) else os.unlink)(destination)
        shutil.move(source, destination)


def _copy_over(place: str, original: str, keep: bool = True) -> None:
    if not os.path.exists(original):
        return os.unlink(place)
    if keep and os.path.getsize(original) > LARGEST_CHANGED_FILE:
        raise PermissionError(errno.EACCES, f"{REFUSED}, since it would have to copy over 1 GiB", original)
    draft = os.path.join(os.path.dirname(place), f".trainkit-{os.getpid()}")
    shutil.copyfile(original if keep else os.devnull, draft)
    status = os.stat(original)
    os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))  # `make` and Python's bytecode go by it
    os.chmod(draft, status.st_mode & 0o777)
    os.replace(draft, place)


def _parts(path: str) -> list[str]:
    return [part for part in path.replace(os.sep, "/").split("/") if part not in ("", os.curdir)]


def path_in(word: str) -> str:
    """What may be a path in `PATH`, `--output=PATH` or `trainer.root=PATH`."""
    return word if os.path.isabs(word) or os.path.lexists(word) else word.partition("=")[2] or word


def is_movable(path: str) -> bool:
    """False for a relative path, for text such as `/api/v1`, for a device, and for an installed program."""
    drive, rest = os.path.splitdrive(path)
    top = drive + os.sep + rest.replace(os.sep, "/").lstrip("/").partition("/")[0]
    if not os.path.isabs(path) or user_paths.STORE in path or is_system(path) or os.pathsep + os.sep in rest:
        return False
    is_program = os.path.isfile(path) and os.access(path, os.X_OK) and not path.endswith(_SCRIPTS)
    return os.path.isdir(top) and os.path.dirname(top) != top and not (is_program and "bin" in path.split(os.sep))


def folder_named_by(word: str) -> str | None:
    """The folder that a command's word asks to be copied: the folder itself, or the one around a script."""
    path = path_in(word)
    if os.path.isabs(path) and not is_movable(path):
        return None
    if os.path.isfile(path) and path.endswith(_SCRIPTS):
        return os.path.dirname(os.path.abspath(path))
    return os.path.abspath(path) if os.path.isdir(path) else None


def moved_arguments(words: Sequence[str], move: Callable[[str], str]) -> list[str]:
    """With `move(path)` for each absolute path, also in the text that a shell is given after `-c`."""
    result = []
    for before, word in zip(["", *words], words):  # noqa: B905
        path = path_in(word)
        if re.fullmatch(r"-[a-z]*c", before) and words[0].endswith("sh"):
            result.append(moved_in_text(word, move))
        else:
            result.append(word[: len(word) - len(path)] + move(path) if is_movable(path) else word)
    return result


def moved_in_text(text: str, move: Callable[[str], str]) -> str:
    return _PATH_IN_SHELL_TEXT.sub(lambda found: move(found[0]) if is_movable(found[0]) else found[0], text)
