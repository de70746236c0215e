"""A file's or a cell's code, to be run in child processes. Its globals never need to be pickled."""

import ast
import codecs
import os
import re
import symtable
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import decode_source
from multiprocessing import reduction
from pathlib import Path
from types import ModuleType
from typing import Any

from trainkit.errors import BadInput
from trainkit.inject import edits, frames
from trainkit.inject.sandbox import guard
from trainkit.units import MiB, format_bytes

LARGEST_FILE = 10 * MiB
PLAIN_DUMP = reduction.dump  # a rank replaces it, for the sake of a cell's classes
_TRAINS = re.compile(r"\.backward$|init_process_group$|trainer.*\.(fit|train)$", re.IGNORECASE)
_STARTS_RANKS = re.compile(r"spawn\(|start_processes|Process\(|notebook_launcher")
# os.environ["LOCAL_RANK"]; init_process_group("nccl"), but not with world_size=1
_READS_TORCHRUNS = re.compile(r"environ\[.(\w*RANK|WORLD_SIZE).\]$|init_process_group\((?!.*world_size=1\b)")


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

    def acts(self) -> bool:
        """Whether running it does more than define things."""
        body = ast.parse(self.text).body
        declarations = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)
        return any(not isinstance(node, declarations) and not _is_text(node) for node in body) or _keeps_a_result(body)

    def trains_on_import(self) -> bool:
        """Whether it has a training loop of its own, outside `if __name__ == "__main__"`."""
        body = ast.parse(self.text).body
        functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
        running = [node for node in body if not (isinstance(node, ast.FunctionDef | ast.ClassDef) or _is_guard(node))]
        for statement in running:
            for called in (ast.unparse(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)):
                if _TRAINS.search(called):
                    return True
                running += [functions.pop(called)] if called in functions else []
        return False

    def starts_ranks(self) -> bool:
        return bool(_STARTS_RANKS.search(self.text))

    def needs_torchrun(self) -> bool:
        """Whether it reads torchrun's variables without first asking whether they are there."""
        nodes = (node for node in _always_run(ast.parse(self.text)) if isinstance(node, ast.Call | ast.Subscript))
        reads = (ast.unparse(node) for node in nodes if not isinstance(getattr(node, "ctx", None), ast.Store))
        return not self.starts_ranks() and any(map(_READS_TORCHRUNS.search, reads))

    def load(self) -> dict[str, Any]:
        """Run the code in this process, as importing it would, and return its globals."""
        return self._run(frames.SOURCE_MODULE, (), __source__=self)

    def run_as_main(self, arguments: tuple[str, ...]) -> None:
        if self.folder is not None:
            reduction.dump = PLAIN_DUMP  # a spawned process imports the file, as it would alone
        self._run("__main__", arguments)

    def _run(self, name: str, arguments: tuple[str, ...], **variables: Any) -> dict[str, Any]:
        namespace = vars(module := ModuleType(name))
        sys.modules[name] = module
        namespace.update(self.inherited, **variables)
        sys.argv = guard.in_copy([self.filename, *arguments])
        if self.folder is not None:
            module.__file__ = sys.argv[0]
            sys.path.insert(0, os.path.dirname(sys.argv[0]))
        text = edits.text_of(self.filename) or self.text
        frames.remember_source(self.filename, self.filename, text.split("\n"))
        exec(compile(text, self.filename, "exec", dont_inherit=True), namespace)
        return namespace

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


def _keeps_a_result(body: list[ast.stmt]) -> bool:
    """`history = main()` and `result = trainer.fit(model)` look like declarations, and are the whole training."""
    own = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    if own & {"make_batch", "make_loader"}:
        return False
    values = (node.value for node in body if isinstance(node, ast.Assign | ast.AnnAssign))
    called = (ast.unparse(value.func) for value in values if isinstance(value, ast.Call))
    return any(name in own or name.rpartition(".")[2] in ("train", "fit", "run", "main") for name in called)


def _is_text(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _is_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)


def _always_run(node: ast.AST) -> Iterator[ast.AST]:
    """Its nodes, without those under a condition. `if __name__ == "__main__"` always holds."""
    if _is_guard(node) or not isinstance(node, ast.If | ast.IfExp | ast.Try):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _always_run(child)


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
