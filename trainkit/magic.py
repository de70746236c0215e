"""`%%trainkit [TOOL]` runs a tool on the cell's code, in background processes. `%trainkit fix` inserts a tested fix."""

from functools import partial
from typing import Any, NoReturn

import trainkit
from trainkit.errors import BadInput
from trainkit.flags import JOB_VERBS, parser_for
from trainkit.report.patches import tested_fix
from trainkit.run.cells import as_python
from trainkit.run.commands import split_words
from trainkit.run.handle import Run
from trainkit.run.source import Source


def register(shell: Any) -> None:
    latest: list[Run] = []

    def trainkit_magic(line: str, cell: str | None = None) -> Any:
        """Run `check`, `watch` or `fit` on this cell's code, in background processes. With no tool, run all three.

        `%%trainkit TOOL --help` lists the options. `--as NAME` keeps the run in a variable, and the script's own
        arguments come after `--`. `%trainkit fix [NAME]` puts the corrected code into a new cell.
        """
        try:
            words = split_words(line)
        except ValueError as error:
            raise BadInput(f"Cannot read the options {line!r}: {error}") from None
        if cell is None:
            if words[:1] != ["fix"] or len(words) > 2:
                raise BadInput("Write `%%trainkit` above your code, or `%trainkit fix` after a run")
            return _insert_fix(shell, shell.user_ns.get(words[1]) if words[1:] else next(iter(latest), None))
        latest.clear()
        split = words.index("--") if "--" in words else len(words)
        words, script_arguments = [part for word in words[:split] for part in _split_as(word)], words[split + 1 :]
        variable = next((name for flag, name in zip(words, words[1:], strict=False) if flag == "--as"), None)
        if variable is not None and not variable.isidentifier():
            raise BadInput(f"--as needs a variable name, not {variable!r}")
        try:
            run = _start(shell, words, cell, tuple(script_arguments))
        except BadInput as error:
            if variable and isinstance(shell.user_ns.get(variable), Run):  # it must not go on showing the last job
                shell.user_ns[variable] = Run(partial(_refuse, error), verb="diagnose", warm=False)
            raise
        if run:
            latest.append(run)
            shell.user_ns.update({variable: run} if variable else {})
        return run

    shell.register_magic_function(trainkit_magic, "line_cell", "trainkit")


def _split_as(word: str) -> list[str]:
    return word.split("=", 1) if word.startswith("--as=") else [word]


def _refuse(error: BadInput, _: object) -> NoReturn:
    raise error


def _start(shell: Any, words: list[str], cell: str, script_arguments: tuple[str, ...]) -> Run | None:
    tool, *arguments = words if words and not words[0].startswith("-") else ["diagnose", *words]
    if tool not in JOB_VERBS:
        raise BadInput(f"%%trainkit takes one of {', '.join(JOB_VERBS)}, not {tool!r}")
    parser = parser_for(tool, "%%trainkit")
    parser.add_argument("--as", dest="variable", metavar="NAME", help="keep the run in this variable")
    if {"-h", "--help"} & set(arguments):
        parser.print_help()
        return None
    options = vars(parser.parse_args(arguments))
    options.pop("variable", None)
    # `execution_count` runs one ahead during a cell in some IPython releases. The history does not.
    name = f"Cell In[{len(shell.history_manager.input_hist_raw) - 1}]"
    # The blank line replaces the `%%trainkit` line, so that line numbers match the editor's.
    source = Source(as_python("\n" + cell), name, arguments=script_arguments).inheriting(shell.user_ns)
    run: Run = getattr(trainkit, tool)(source, **options)
    run.source = run.source or source
    return run


def _insert_fix(shell: Any, run: object) -> None:
    if not isinstance(run, Run):
        raise BadInput("There is no run to take a fix from. Run a `%%trainkit` cell first.")
    if (fix := tested_fix(run.wait())) is None:
        raise BadInput("That run has no tested edit. Its report says what to change.")
    if "cells" not in fix.facts:
        raise BadInput("That fix changes a file, not a cell. Apply the diff in the report to the file.")
    shell.set_next_input("\n\n\n".join(fix.facts["cells"].values()))
