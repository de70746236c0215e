"""Says in a report what protected the user's files, going by what the trials recorded."""

from collections.abc import Sequence

from trainkit.exhibits import Note
from trainkit.report import Report
from trainkit.run.records import Protection


def state_protection(report: Report, trials: Sequence[Protection]) -> None:
    """The least that any of a run's trials had."""
    enforced_by = min((trial.enforced_by for trial in trials), key=len)
    has_escaped, is_open = any(trial.has_escaped for trial in trials), any(trial.allows_network for trial in trials)
    servers = list(dict.fromkeys(server for trial in trials for server in trial.refused_servers))
    sentences = [f"The job ran in a temporary copy of its folder, and {enforced_by} blocked writes to your own files."]
    if not enforced_by:
        sentences = [
            "The job ran in a temporary copy of its folder. This system cannot block other writes, so native code and "
            "other programs could still change a file that they reach by an absolute path or through a link."
        ]
    if has_escaped:
        sentences.append("One of its Python processes ran without trainkit's hook, and was ended.")
    elif is_open:
        sentences.append("It was allowed to use the network.")
    if servers:
        sentences.append(f"It was not allowed to reach {', '.join(servers[:3])}.")
    note = Note(" ".join(sentences))
    report.exhibits = [*(exhibit for exhibit in report.exhibits if exhibit != note), note]
    report.facts["protection"] = {
        "files": enforced_by or "copy",
        "network": "open" if is_open or has_escaped else "downloads",
        "refused_servers": servers,
    }
