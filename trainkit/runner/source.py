"""A file's or a cell's code, to be run in child processes. Its globals never need to be pickled."""

import ast
import codecs
import os
import symtable
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from trainkit.errors import BadInput
from trainkit.job import edits, sandbox
from trainkit.observers import frames
from trainkit.units import MiB, format_bytes

LARGEST_FILE = 10 * MiB


@dataclass(frozen=True)
class Source:
    """Code that defines `make_model` and the like. `inherited` holds what a cell takes from earlier cells."""

    text: str
    filename: str = "<source>"
    inherited: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            compile(self.text, self.filename, "exec", dont_inherit=True)
        except SyntaxError as error:
            where = f"{self.filename}, line {error.lineno}" if error.lineno else self.filename
            raise BadInput(f"{where} is not valid Python: {error.msg}") from None
        except (ValueError, RecursionError, MemoryError) as error:
            raise BadInput(f"{self.filename} is not valid Python: {error}") from None

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Source":
        try:
            with open(path, "rb") as file:
                data = file.read(LARGEST_FILE + 1)
        except OSError as error:
            raise BadInput(f"Cannot read {path}: {error.strerror}") from None
        if len(data) > LARGEST_FILE:
            raise BadInput(f"{path} is over the limit of {format_bytes(LARGEST_FILE)} for a source file")
        if Path(path).suffix == ".ipynb":
            raise BadInput(f"{path} is a notebook. Put %%trainkit at the top of its cell, or export it as a .py file.")
        return cls(_decode(data, path), os.path.abspath(path))

    @property
    def folder(self) -> str | None:
        """Where a file's own modules are. A cell has no folder."""
        return os.path.dirname(self.filename) if os.path.isfile(self.filename) else None

    def inheriting(self, namespace: Mapping[str, Any]) -> "Source":
        """With the variables of `namespace` that this code reads and does not itself create."""
        table = symtable.symtable(self.text, self.filename, "exec")
        needed = (set(_globals_read(table)) - _bound_names(table)) | self._read_before_bound()
        needed = {name for name in needed if name in namespace and not name.startswith("__")}
        return replace(self, inherited={name: namespace[name] for name in sorted(needed)})

    def defines(self, name: str) -> bool:
        """Whether running this may define `name`, judged without running it."""
        nodes = ast.walk(ast.parse(self.text))
        imports_all = any(isinstance(node, ast.alias) and node.name == "*" for node in nodes)
        return imports_all or name in self.inherited or self.binds(name)

    def binds(self, name: str) -> bool:
        """Whether its own text gives `name` a value."""
        return name in _bound_names(symtable.symtable(self.text, self.filename, "exec"))

    def require(self, *names: str) -> None:
        if missing := [f"{name}()" for name in names if not self.defines(name)]:
            raise BadInput(f"{self.filename} must define {' and '.join(missing)}, or be a script that trains")

    def load(self) -> dict[str, Any]:
        """Run the code in this process, as importing it would, and return its globals."""
        module = sys.modules[frames.SOURCE_MODULE] = ModuleType(frames.SOURCE_MODULE)
        vars(module).update(self.inherited, __source__=self)
        if self.folder is not None:
            sys.argv = sandbox.in_copy([self.filename])
            module.__file__ = sys.argv[0]
            sys.path.insert(0, os.path.dirname(sys.argv[0]))
        self.run_in(vars(module))
        return vars(module)

    def run_in(self, namespace: dict[str, Any]) -> None:
        text = edits.text_of(self.filename) or self.text
        frames.remember_source(self.filename, self.filename, text.split("\n"))
        exec(compile(text, self.filename, "exec", dont_inherit=True), namespace)

    def _read_before_bound(self) -> set[str]:
        """Names such as `model` in `model = wrap(model)`."""
        early: set[str] = set()
        bound: set[str] = set()
        for statement in ast.parse(self.text).body:
            if isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr):
                table = symtable.symtable(ast.unparse(statement), self.filename, "exec")
                early |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced()} - bound
            bound |= _bound_names(symtable.symtable(ast.unparse(statement), self.filename, "exec"))
        return early


def _decode(data: bytes, path: object) -> str:
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # PowerShell's redirection
            return data.decode("utf-16").replace("\r\n", "\n")
        return data.decode() if b"\0" in data else decode_source(data)  # `compile` has the better words for a NUL
    except (SyntaxError, UnicodeError):
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8, or add a `# coding:` line.") from None


def _bound_names(table: symtable.SymbolTable) -> set[str]:
    return {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()}


def _globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_global() and (symbol.is_referenced() or symbol.is_declared_global()):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals_read(child)
