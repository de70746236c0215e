"""Turns a fix's edited sources into a unified diff that `git apply` accepts."""

import codecs
import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from trainkit.report import Fix, Report

SKIPPED = "# skipped: "  # starts the comment that holds a notebook's `!` or `%` line
_NOTEBOOK_CELL = re.compile(r"(.+\.ipynb), cell (\d+)")


def with_patch(fix: Fix, before: Mapping[str, str], after: Mapping[str, str]) -> Fix:
    """Both mappings hold whole texts, by a file's path or a cell's name."""
    edited = {name: text for name, text in after.items() if text != before[name]}
    if not edited:
        return fix
    old, new = ({name: _as_written(name, text) for name, text in each.items()} for each in (before, edited))
    shown = "".join(_diff(name, old[name].splitlines(True), text.splitlines(True), 1) for name, text in new.items())
    patch = "".join(_diff(name, was, now, 3) for name, was, now in _as_stored(old, new))
    cells = {name: text.strip("\n") for name, text in new.items() if name.startswith("Cell In[")}
    return replace(fix, edit=shown, facts=fix.facts | {"patch": patch} | ({"cells": cells} if cells else {}))


def tested_fix(report: Report) -> Fix | None:
    """The first fix that has a patch and was seen to work."""
    fixes = (fix for finding in report.findings for fix in finding.fixes)
    return next((fix for fix in fixes if fix.outcome == "works" and "patch" in fix.facts), None)


def _as_written(name: str, text: str) -> str:
    """A cell's text with its `!` and `%` lines back in place."""
    if os.path.isfile(name):
        return text
    text = re.sub(f"(?m)^( *)(.+)  {SKIPPED}%time$", r"\1%time \2", text)
    return re.sub(f"(?m)^([ \t]*)(.+?  )?{SKIPPED}", r"\1", text)


def _as_stored(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each file's lines as they are on the disk, and as they are to be."""
    notebooks: dict[str, dict[int, str]] = {}
    for name, text in new.items():
        if cell := _NOTEBOOK_CELL.fullmatch(name):
            notebooks.setdefault(cell[1], {})[int(cell[2]) - 1] = text
        elif os.path.isfile(name):
            yield name, *_in_the_files_style(name, old[name], text)
        else:
            yield name, old[name].splitlines(True), text.splitlines(True)
    for name, cells in notebooks.items():
        notebook = json.loads(Path(name).read_bytes())
        before = Path(name).read_text("utf-8-sig")
        for index, text in cells.items():
            notebook["cells"][index]["source"] = text.rstrip("\n").splitlines(True)
        yield name, *_in_the_files_style(name, before, json.dumps(notebook, indent=1, ensure_ascii=False) + "\n")


def _in_the_files_style(path: str, old: str, new: str) -> tuple[list[str], list[str]]:
    """Lines that do not change keep their bytes. New ones get the file's line ending."""
    data = Path(path).read_bytes()
    stored = [line.decode(errors="surrogateescape") for line in data.splitlines(True)]
    ending, edited = "\r\n" if b"\r\n" in data else "\n", []
    was, now = (text.rstrip("\n").split("\n") for text in (old, new))
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, was, now, False).get_opcodes():
        edited += stored[start:end] if tag == "equal" else [line + ending for line in now[new_start:new_end]]
    edited += stored[len(was) :]
    edited[:-1] = [line if line.endswith("\n") else line + ending for line in edited[:-1]]
    if data.startswith(codecs.BOM_UTF8):
        edited = ["\ufeff" * (index == 0) + line.removeprefix("\ufeff") for index, line in enumerate(edited)]
    return stored, edited


def _diff(name: str, old: list[str], new: list[str], context: int) -> str:
    path = Path(os.path.relpath(name)).as_posix() if os.path.isabs(name) else name
    lines = difflib.unified_diff(old, new, f"a/{path}", f"b/{path}", n=context)
    return "".join(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines)
