"""The `trainkit` command."""

import errno
import os
import re
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import trainkit
from trainkit.errors import BadInput
from trainkit.flags import JOB_VERBS, VERBS, Parser, parser_for
from trainkit.report import Report, storage

EXIT_STATUS = {"healthy": 0, "faulty": 1, "bad-input": 2, "inconclusive": 3}
_MOST_INTERRUPTS = 3  # one more gives up on the report


def main(argv: Sequence[str] | None = None) -> int:
    verb, *arguments = list(sys.argv[1:] if argv is None else argv) or [""]
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a legacy console cannot print every character of a log
            stream.reconfigure(errors="backslashreplace")
    try:
        if verb in ("-h", "--help", "--version"):
            _print(f"trainkit {trainkit.__version__}" if verb == "--version" else _usage())
            return 0
        if verb == "lab":
            from trainkit import lab

            return lab.main(arguments)
        if verb not in VERBS:
            raise BadInput((f"there is no command {verb!r}" if verb else "give a command") + f"\n\n{_usage()}")
        return _run(verb, arguments)
    except BadInput as error:
        _complain(error)
        return EXIT_STATUS["bad-input"]
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _complain(error: Exception) -> None:
    from trainkit.views.outline import printable

    with suppress(OSError):
        print(f"trainkit: {printable(error)}", file=sys.stderr)


def _usage() -> str:
    commands = {name: verb.description for name, verb in VERBS.items()} | {"lab": "open the lessons in JupyterLab"}
    lines = "\n".join(f"  {verb:8} {description}" for verb, description in commands.items())
    statuses = "0 healthy, 1 faulty, 2 bad input, 3 inconclusive"
    real_job = "`watch -- COMMAND` exits with the command's own status, unless trainkit ended the command."
    return f"usage: trainkit COMMAND [--help]\n\n{lines}\n\nExit status: {statuses}.\n{real_job}"


def _parser(verb: str) -> Parser:
    parser = parser_for(verb, "trainkit")
    _, name, description, count = VERBS[verb]
    parser.add_argument("operand", metavar=name, nargs=count, default=None, help=description)
    parser.add_argument("--json", action="store_true", help="print the report as JSON, and nothing else")
    parser.add_argument("--save", action="append", metavar="PATH", help="also write a .json, .html or .md file")
    parser.add_argument("--verbose", action="store_true", help="also print the evidence and the other fixes")
    if verb in JOB_VERBS:
        parser.add_argument("--patch", metavar="FILE", help="write the tested fix to a new file, for `git apply`")
    return parser


def _run(verb: str, arguments: list[str]) -> int:
    command = {}
    if verb in JOB_VERBS and "--" in arguments:
        split = arguments.index("--")
        arguments, command = arguments[:split], {"command": arguments[split + 1 :]}
    options: dict[str, Any] = vars(_parser(verb).parse_args(arguments)) | command
    script_arguments = tuple(options.pop("command", ())) if options["operand"] else ()
    if verb == "watch" and "command" in options:
        _undo_locale_coercion()
    as_json, is_verbose, patch = (options.pop(name, None) for name in ("json", "verbose", "patch"))
    if patch and (os.path.lexists(patch) or not Path(patch).parent.is_dir()):
        raise BadInput(f"Cannot write the patch to {patch}: it must be a new file in a folder that exists")
    names = options["operand"] if isinstance(options["operand"], list) else [options["operand"] or ""]
    inputs = [0 if name == "-" else os.path.expanduser(name) for name in names]  # 0: standard input's descriptor
    destinations = [storage.require_destination(path, inputs) for path in options.pop("save", [])]
    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # where a watched job's output goes
        result = getattr(trainkit, verb)(*_operands(verb, options.pop("operand"), script_arguments), **options)
    report = result if isinstance(result, Report) else _wait(result)
    job = None if isinstance(result, Report) else result.session.real_job
    deliver = partial(
        _deliver, verb, report, "json" if as_json else "long" if is_verbose else "short", destinations, patch
    )
    if job is None or job.exit_status is None:
        return deliver()
    try:
        deliver()
    except Exception as error:  # losing the report must not make a scheduler think that the job failed
        _complain(error)
    if job.record.ending == "stopped" and job.record.ranks[0].exit_code == -signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell leaves its loop only if the command died of Ctrl-C
        signal.raise_signal(signal.SIGINT)
    return job.exit_status


def _undo_locale_coercion() -> None:
    """In the C locale, Python sets `LC_CTYPE` for itself and its children. A real job must not inherit that."""
    with suppress(OSError):
        if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
            at_start = re.search(rb"(?:^|\0)LC_CTYPE=([^\0]*)", Path("/proc/self/environ").read_bytes())
            del os.environ["LC_CTYPE"]
            os.environ.update({"LC_CTYPE": os.fsdecode(at_start[1])} if at_start else {})


def _deliver(verb: str, report: Report, form: str, destinations: list[Path], patch: str | None) -> int:
    """Save and print the report, and return its verdict's exit status."""
    is_bad_input = any(finding.id == "bad-input" for finding in report.findings[:1])
    if is_bad_input and form != "json":
        raise BadInput(report.findings[0].headline)
    if not _is_torchrun_peer(verb):
        try:
            for destination in destinations:  # first, since the terminal may have gone
                report.save(destination)
            if patch:
                _save_patch(report, patch)
        finally:
            _print(storage.to_json(report) if form == "json" else _as_text(report, form == "long"))
    return EXIT_STATUS["bad-input" if is_bad_input else report.verdict]


def _as_text(report: Report, is_verbose: bool) -> str:
    from trainkit.views import text

    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return text.render(report, has_colour) if is_verbose else text.render_short(report, has_colour)


def _save_patch(report: Report, path: str) -> None:
    from trainkit.report.patches import tested_fix

    if (fix := tested_fix(report)) is None:
        return print(f"trainkit: no edit was tested and seen to work, so {path} was not written", file=sys.stderr)
    try:
        with open(path, "xb") as file:
            file.write(fix.facts["patch"].encode(errors="surrogateescape"))
    except OSError as error:
        raise BadInput(f"Cannot write the patch to {path}: {error.strerror}") from None


def _operands(verb: str, operand: Any, script_arguments: tuple[str, ...]) -> list[Any]:
    if operand is None:
        return []
    if verb in JOB_VERBS:
        return [replace(trainkit.Source.from_file(operand), arguments=script_arguments)]
    if verb == "explain":
        return [
            sys.stdin.buffer if operand == ["-"] else Path(*operand) if len(operand) == 1 else [*map(Path, operand)]
        ]
    return [Path(operand)]


def _wait(run: Any) -> Report:
    """Ctrl-C and SIGTERM stop the run, and still give what it has found. While a real job runs, they are the job's."""
    from trainkit.run import helpers

    job, interrupts = run.session.real_job, 0

    def receive(number: int, _frame: object) -> None:
        nonlocal interrupts
        if job and job.record.ending is None:
            return job.pass_on(number)
        interrupts += number == signal.SIGINT
        if interrupts > _MOST_INTERRUPTS:
            raise SystemExit((job and job.exit_status) or 128 + number)
        if number in helpers.ENDING_SIGNALS:
            run.session.stop()

    numbers = [number for number in helpers.JOB_SIGNALS if job or signal.Signals(number).name != "SIGQUIT"]
    is_main = threading.current_thread() is threading.main_thread()
    # One that is ignored stays so, as under nohup.
    before = {n: signal.signal(n, receive) for n in numbers if is_main and signal.getsignal(n) != signal.SIG_IGN}
    try:
        if job:
            return run.wait()
        from trainkit.views.text import wait

        return wait(run)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_torchrun_peer(verb: str) -> bool:
    return verb == "check" and "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0"


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno not in (errno.EPIPE, errno.EIO):  # `| head` has seen enough, or the terminal was closed
            raise BadInput(f"Cannot write to standard output: {error.strerror}") from None
