"""A file's or a cell's code, to be run in child processes. Its globals never need to be pickled."""

import ast
import builtins
import codecs
import dis
import os
import re
import symtable
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import decode_source
from multiprocessing import reduction
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from trainkit.errors import BadInput
from trainkit.inject import edits, frames
from trainkit.inject.sandbox import guard
from trainkit.run.cells import Cell, cells_of, skipped_lines
from trainkit.units import MiB, format_bytes, listed

LARGEST_FILE, LARGEST_NOTEBOOK = 10 * MiB, 200 * MiB
PLAIN_DUMP = reduction.dump  # a rank replaces it, for the sake of a cell's classes
# In a rank, the functions of earlier cells share their globals with the cell that runs, as they do in the notebook.
_NOTEBOOK = ModuleType("__main__")
_TRAINS = re.compile(r"\.backward$|init_process_group$|trainer.*\.(fit|train)$", re.IGNORECASE)
_MAY_TRAIN = re.compile(
    r"\.(fit|step)$|Trainer$|(^|\.)(train(?!ing_step)\w+|run|launch|spawn)$|^train$|trainer\.train$"
)
_UPDATES_WEIGHTS = re.compile(r"(?i)optim|\blr\b|learning_rate|-=|\.(sub|add)_\(|distributed")
_STARTS_RANKS = re.compile(r"spawn\(|start_processes|Process\(|notebook_launcher")
# os.environ["LOCAL_RANK"]; init_process_group("nccl"), but not with world_size=1
_READS_TORCHRUNS = re.compile(r"environ\[.(\w*RANK|WORLD_SIZE).\]$|init_process_group\((?!.*world_size=1\b)")


@dataclass(frozen=True)
class Source:
    """Code that defines `make_model` and the like. `inherited` holds what a cell takes from earlier cells."""

    text: str
    filename: str = "<source>"
    inherited: Mapping[str, Any] = field(default_factory=dict)

    arguments: tuple[str, ...] = ()  # for `sys.argv`
    cells: tuple[Cell, ...] = ()  # of a whole notebook. They run one after another, and `text` is all of them

    def __post_init__(self) -> None:
        for name, text in self.parts:
            try:
                compile(text, name, "exec", dont_inherit=True)
            except SyntaxError as error:
                where = f"{name}, line {error.lineno}" if error.lineno else name
                raise BadInput(f"{where} is not valid Python: {error.msg}") from None
            except (ValueError, RecursionError, MemoryError) as error:
                raise BadInput(f"{name} is not valid Python: {error}") from None

    @property
    def parts(self) -> tuple[Cell, ...]:
        return self.cells or (Cell(self.filename, self.text),)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Source":
        is_notebook = Path(path).suffix.lower() == ".ipynb"
        limit = LARGEST_NOTEBOOK if is_notebook else LARGEST_FILE
        try:
            with open(path, "rb") as file:
                data = file.read(limit + 1)
        except OSError as error:
            raise BadInput(f"Cannot read {path}: {error.strerror}") from None
        if len(data) > limit:
            raise BadInput(f"{path} is over the limit of {format_bytes(limit)} for a source file")
        if not is_notebook:
            return cls(_decode(data, path), os.path.abspath(path))
        cells = cells_of(data, os.path.abspath(path))
        text = re.sub(r"(?m)^from __future__ .*", "", "\n".join(cell.text for cell in cells))
        return cls(text, os.path.abspath(path), cells=tuple(cells))

    @property
    def folder(self) -> str | None:
        """Where a file's own modules are. A cell has no folder."""
        return os.path.dirname(self.filename) if os.path.isfile(self.filename) else None

    def inheriting(self, namespace: Mapping[str, Any]) -> "Source":
        """With the variables of `namespace` that this code reads and does not itself create."""
        table = symtable.symtable(self.text, self.filename, "exec")
        needed = (set(_globals_read(table)) - _bound_names(table)) | self._read_before_bound()
        pending = list(needed)
        while pending:
            theirs = set(_globals_of(namespace.get(pending.pop()), namespace)) - needed - _bound_names(table)
            needed |= theirs
            pending += theirs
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
        declarations = (ast.Import, ast.ImportFrom, ast.Pass, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)
        only_declares = all(isinstance(node, declarations) or _is_text(node) for node in body)
        return not only_declares or self._keeps_a_result(body)

    def _keeps_a_result(self, body: list[ast.stmt]) -> bool:
        """`history = main()` and `result = trainer.fit(model)` look like declarations, and are the whole training."""
        own = {node.name for node in body if isinstance(node, ast.FunctionDef)}
        if own & {"make_batch", "make_loader"}:
            return False
        own |= {name for name, value in self.inherited.items() if isinstance(value, FunctionType)}
        values = (node.value for node in body if isinstance(node, ast.Assign | ast.AnnAssign))
        called = (ast.unparse(value.func) for value in values if isinstance(value, ast.Call))
        return any(name in own or name.rpartition(".")[2] in ("train", "fit", "run", "main") for name in called)

    def is_model_alone(self) -> bool:
        """Whether it has no training of its own: it only defines things, or defines a model and tries it out."""
        tree = ast.parse(self.text)
        if any(map(self.binds, ("make_batch", "make_loader"))):
            return False
        has_model = any(isinstance(node, ast.FunctionDef) and node.name == "forward" for node in ast.walk(tree))
        has_model |= any(hasattr(value, "named_parameters") for value in self.inherited.values())
        inside_layers = {n for c in tree.body if isinstance(c, ast.ClassDef) and c.bases for n in ast.walk(c)}
        calls = [ast.unparse(n.func) for n in ast.walk(tree) if isinstance(n, ast.Call) and n not in inside_layers]
        trains = any(isinstance(v, FunctionType) and v.__module__ == "__main__" for v in self.inherited.values())
        trains |= any(map(_MAY_TRAIN.search, calls))
        # A demo may call backward only to look at the gradients.
        trains |= any(call.endswith(".backward") for call in calls) and bool(_UPDATES_WEIGHTS.search(self.text))
        return not self.acts() or (has_model and not trains)

    def notes(self) -> list[str]:
        """What a report has to say about how this code was run."""
        notes = []
        if self.inherited:
            notes.append(f"It takes {listed(list(self.inherited), 8)} from earlier cells.")
        if skipped := skipped_lines(self.text):
            notes.append(f"These lines were not run, and nothing was installed: {listed(skipped, 4)}.")
        return notes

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
        return self.run(frames.SOURCE_MODULE, __source__=self)

    def run_as_main(self) -> None:
        if self.folder is not None and not self.cells:
            reduction.dump = PLAIN_DUMP  # a spawned process imports the file, as it would alone
        self.run("__main__")

    def run(
        self, name: str, change: Callable[[ast.Module], ast.Module] | None = None, **variables: Any
    ) -> dict[str, Any]:
        """Run the code as the module `name`, after `change` has rewritten it, and return its globals."""
        namespace = vars(module := _NOTEBOOK if self.inherited else ModuleType(name))
        module.__name__ = name
        sys.modules[name] = module
        sys.argv = guard.in_copy([self.filename, *self.arguments])
        if self.folder is not None:
            sys.path.insert(0, os.path.dirname(sys.argv[0]))
        if self.folder is not None and not self.cells:
            module.__file__ = sys.argv[0]
            if re.search(r"(?m)^from \.", self.text):
                module.__package__ = _enter_package(Path(sys.argv[0]).parent)
        else:
            # A builtin, because multiprocessing would try to run a module's `__file__` in each spawned worker.
            vars(builtins).update(__file__=os.path.abspath("cell.py"), display=lambda *shown, **_: print(*shown))
        namespace.update(self.inherited, **variables)
        for label, written in self.parts:
            text = edits.text_of(label) or written
            frames.remember_source(label, label, text.split("\n"))
            exec(compile(change(ast.parse(text)) if change else text, label, "exec", dont_inherit=True), namespace)
        return namespace

    def _read_before_bound(self) -> set[str]:
        """Names such as `model` in `model = wrap(model)`, and `step` in `step += 1`."""
        first_is_read: dict[str, bool] = {}
        for name, is_read in _uses_in_order(ast.parse(self.text)):
            first_is_read.setdefault(name, is_read)
        return {name for name, is_read in first_is_read.items() if is_read}


def notebook_globals() -> dict[str, Any]:
    return vars(_NOTEBOOK)


def _globals_of(value: Any, namespace: Mapping[str, Any]) -> Iterator[str]:
    """The variables of `namespace` that a function reads, or the methods of a class or an object."""
    members = vars(value if isinstance(value, type) else type(value)).values()
    functions = (each for each in (value, *members) if isinstance(each, FunctionType))
    for function in (each for each in functions if each.__globals__ is namespace):
        for code in edits.nested_code(function.__code__):
            yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")


def _uses_in_order(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Each name that the top-level code reads or binds, and whether it is read."""
    if isinstance(node, ast.Name):
        yield node.id, isinstance(node.ctx, ast.Load)
    elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.alias):
        yield (getattr(node, "asname", None) or node.name).partition(".")[0], False
    elif not isinstance(node, ast.Lambda):
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield node.target.id, True
        first = [getattr(node, name, None) for name in ("value", "iter")] + getattr(node, "generators", [])
        for child in sorted(ast.iter_child_nodes(node), key=lambda child: child not in first):
            yield from _uses_in_order(child)


def _enter_package(folder: Path) -> str:
    """The name of the package that `folder` is, which becomes importable."""
    top = folder
    while (top.parent / "__init__.py").exists():
        top = top.parent
    sys.path.append(str(top.parent))
    return ".".join(folder.relative_to(top.parent).parts)


def _is_text(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant | ast.Name)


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
