"""Words a conclusion as a report."""

from trainkit.messages.reading import LogReader
from trainkit.messages.rules.ranking import Conclusion
from trainkit.report import Report
from trainkit.report.exhibits import Exhibit, Listing, Note, Table
from trainkit.units import plural
from trainkit.verbs.explain import unrecognised

MOST_OTHERS = 5


def build_report(conclusion: Conclusion, reader: LogReader, notes: list[str]) -> Report:
    findings = conclusion.findings
    report = Report("explain", "inconclusive", "", "recorded", findings)
    error = None if findings else conclusion.first_exception
    if conclusion.causes:
        report.verdict = "faulty"
        report.summary = (
            f"{len(findings)} findings, the root cause first." if findings[1:] else "The failure is recognised."
        )
    elif error and not (reader.earlier and error.first.was_survived):
        unrecognised.describe(error, conclusion, report)
    elif reader.earlier:
        report.summary = "The last run in the log shows no failure. Earlier runs did fail, as listed below."
    elif conclusion.severity is not None:
        report.verdict, report.summary = "faulty", f"The log shows no crash, only {plural(len(findings), 'warning')}."
    elif findings:
        report.summary = "The text shows no failure. Its two memory figures count different things."
    elif "few-words" in conclusion.context.clues and (symptom := unrecognised.symptom_in(reader.words)):
        report.summary, report.findings = "This is a symptom and no log, so here is where to look.", [symptom]
    elif "traceback" in conclusion.context.clues:
        report.summary = "Not recognised. A traceback begins, but is cut off before its exception."
        report.exhibits.append(Note(unrecognised.NO_EXCEPTION))
    else:
        report.summary = "Not recognised. The text holds no exception and no known message."
        report.exhibits.append(Note(unrecognised.NO_EXCEPTION))
    report.exhibits += _other_errors(conclusion, shown=error.first.message if error else "")
    if reader.earlier:
        report.facts["earlier_failures"] = [found.causes[0].id if found.causes else None for found in reader.earlier]
        rows = [_earlier_row(found) for found in reader.earlier]
        report.exhibits.append(
            Table("Earlier failures, which did not end the last run", ["Line", "Failure"], rows, None)
        )
    if reader.was_outlived and len(reader.names) == 1:
        report.verdict = "inconclusive"
        report.summary = "The failure below was survived, or is an earlier run's: the log goes on, and shows no other."
    elif reader.goes_on_at and len(reader.names) == 1:
        report.summary += f" Output follows from line {reader.goes_on_at:,}: a later run, or what was still buffered."
    if reader.torch_version:
        report.facts["torch_version"] = reader.torch_version
        notes = [*notes, f"The advice is for torch {reader.torch_version}."] if findings else notes
    report.exhibits += [Note(note) for note in notes]
    if findings and (missing := [key for key, value in findings[0].facts.items() if value is None]):
        report.unknown = dict.fromkeys(missing, "the message does not give it")
    return report


def _other_errors(conclusion: Conclusion, shown: str) -> list[Exhibit]:
    others = {error.first.message[:300]: error.first for error in conclusion.unexplained}
    others.pop(shown[:300], None)
    titles = {True: "Printed outside Python, and may hold the cause", False: "Other exceptions in the log"}
    groups = {title: [text for text in others if others[text].is_native == native] for native, title in titles.items()}
    return [Listing("\n".join(texts[-MOST_OTHERS:]), title) for title, texts in groups.items() if texts]


def _earlier_row(found: Conclusion) -> list[str]:
    if found.causes or not (error := found.first_exception):
        cause = found.causes[0]
        return [f"{found.line:,}", f"`{cause.id}`: {cause.headline}"]
    return [f"{error.first.place.line:,}", error.first.first_line]
