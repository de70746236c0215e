"""Turns a notebook's cells into plain Python with the same line numbers. Shell commands and magics are never run."""

import ast
import difflib
import json
import os
import re
from typing import NamedTuple

from trainkit.errors import BadInput
from trainkit.inject.edits import parses
from trainkit.report.patches import SKIPPED

_RUN_THEIR_BODY = ("time", "timeit", "capture", "prun", "trainkit")
_IPYTHON_CALL = "get_ipython()."


class Cell(NamedTuple):
    name: str
    text: str


def as_python(cell: str) -> str:
    lines = cell.replace("\r\n", "\n").split("\n")
    for index, line in enumerate(lines):
        if magic := re.match(r"\s*%%(\w+)", line):
            if magic[1] not in _RUN_THEIR_BODY:
                return "\n".join(f"pass  {SKIPPED}{each}" if each is line else f"# {each}" for each in lines)
            lines[index] = f"pass  {SKIPPED}{line}"
        elif line.strip():
            break
    text = "\n".join(lines)
    if parses(text):
        return text
    from IPython.core.inputtransformer2 import TransformerManager

    # The first line keeps IPython from dropping blank lines.
    transformed = TransformerManager().do_token_transforms(["pass\n", *(line + "\n" for line in lines)])[1:]
    transformed = [line.removesuffix("\n") for line in transformed]
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, lines, transformed, False).get_opcodes():
        calls = iter(transformed[new_start:new_end])
        continues = False
        for index in range(start, end) if tag == "replace" else ():
            line = lines[index]
            lines[index] = SKIPPED + line if continues else _without_ipython(line, next(calls, ""))
            continues = line.endswith("\\")
    return "\n".join(lines)


def _without_ipython(line: str, transformed: str) -> str:
    start, call, _ = transformed.partition(_IPYTHON_CALL)
    if not call:
        return line
    if timed := re.search(r"%time (.+)", line):
        return start + timed[1] + ("" if line.endswith("\\") else f"  {SKIPPED}%time")
    return f"{start}{'[]' if start.strip() else 'pass'}  {SKIPPED}{line.strip()}"  # `files = !ls` gives a list


def skipped_lines(text: str) -> list[str]:
    found = re.findall(f"  {SKIPPED}(.+)", text)
    return [line for line in found if not line.lstrip().lstrip("%").startswith(_RUN_THEIR_BODY)]


def cells_of(data: bytes, path: str) -> list[Cell]:
    """The code cells of a notebook file. They are numbered from the top, with the text cells counted too."""
    import nbformat

    try:
        cells = nbformat.convert(nbformat.reader.reads(json.dumps(json.loads(data))), 4).cells
        texts = {number: cell.source for number, cell in enumerate(cells, 1) if cell.cell_type == "code"}
    except Exception as error:
        raise BadInput(f"{os.path.basename(path)} is not a valid notebook: {error!s:.200}") from None
    found = [Cell(f"{path}, cell {number}", as_python(text)) for number, text in texts.items() if text.strip()]
    return [cell for cell in found if not _uses_trainkit(cell.text)]


def _uses_trainkit(text: str) -> bool:
    """A trial must not start trials of its own."""
    calls = (node.func for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)) if parses(text) else ()
    return any(re.match(r"(tk|trainkit)\.(?!device|mark|progress|record)", ast.unparse(call)) for call in calls)
