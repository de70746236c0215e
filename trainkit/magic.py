"""`%%trainkit [check|watch|fit]`: runs a verb on the cell's source, which the kernel itself never executes."""

from typing import Any

import trainkit
from trainkit.errors import BadInput
from trainkit.flags import JOB_VERBS, parser_for
from trainkit.run.commands import split_words
from trainkit.run.source import Source


def register(shell: Any) -> None:
    def trainkit_magic(line: str, cell: str) -> Any:
        """Run `check`, `watch` or `fit` on this cell's code, in background processes. With no verb, run all three.

        `%%trainkit VERB --help` lists the options. `--as NAME` keeps the run in a variable.
        """
        try:
            words = split_words(line)
        except ValueError as error:
            raise BadInput(f"Cannot read the options {line!r}: {error}") from None
        verb, *arguments = words if words and not words[0].startswith("-") else ["diagnose", *words]
        if verb not in JOB_VERBS:
            raise BadInput(f"%%trainkit takes one of {', '.join(JOB_VERBS)}, not {verb!r}")
        parser = parser_for(verb, "%%trainkit")
        parser.add_argument("--as", dest="variable", metavar="NAME", help="keep the run in this variable")
        if {"-h", "--help"} & set(arguments):
            return parser.print_help()
        options = vars(parser.parse_args(arguments))
        variable = options.pop("variable", None)
        if variable is not None and not variable.isidentifier():
            raise BadInput(f"--as needs a variable name, not {variable!r}")
        # The blank line stands for the magic's own, so that line numbers are those in the editor.
        source = Source("\n" + cell, _cell_name(shell)).inheriting(shell.user_ns)
        run = getattr(trainkit, verb)(source, **options)
        run.source = run.source or source
        if variable:
            shell.user_ns[variable] = run
        return run

    shell.register_magic_function(trainkit_magic, "cell", "trainkit")


def _cell_name(shell: Any) -> str:
    # `execution_count` runs one ahead during a cell in some IPython releases. The history does not.
    return f"Cell In[{len(shell.history_manager.input_hist_raw) - 1}]"
