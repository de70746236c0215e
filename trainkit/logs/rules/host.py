"""Rules for the host's memory, shared memory and file descriptors."""

import re
from functools import partial

from trainkit.logs.rules.context import Context
from trainkit.logs.rules.excerpts import JUST_ABOVE, SENTENCE, Excerpt
from trainkit.logs.rules.rule import Judgement, Rule, Severity
from trainkit.logs.rules.simple import judge_as
from trainkit.logs.rules.tracebacks import ROOT_CAUSE_RANK
from trainkit.report import Finding, Fix
from trainkit.report.catalog import remedy

# What leads up to the shell's notice: nothing, `line 4: 812 `, `task 0: `, `[1]+ `, or progress such as `1.3it/s]`
_BEFORE_KILLED = re.compile(r"(?:^[\s*`]*|\b\d{2,8} +|tasks? [\d,-]{1,40}: |zsh: |\]\+? +|[\]%.\d]|/s| \()$")
# `Killed`, `Killed: 9` (macOS), `Killed   python train.py`, `killed   python` (zsh)
_KILLED = re.compile(
    r"Killed(?:: 9)?(?:[ \t*`)]*(?:\n|$)|\)? {2,}\S| (?:\S{0,80}/)?(?:python|torchrun|CUDA_))|killed {2,}\S"
)
# Someone had begun to end the job: `forcefully exiting via 9`, `task 3: Exited with exit code 1`, Ctrl-C
_ENDING = (
    r"forcefully (exiting via|terminating all other)|CANCELLED AT \d|KeyboardInterrupt"
    r"|tasks? [\d,-]{1,40}: (Exited with exit code (?!137)|Aborted|Segmentation fault|Bus error)"
)


def _memory_fixes() -> list[Fix]:
    return [remedy("find-the-growth"), remedy("need-less-host")]


def oom_killer(seen: Excerpt, context: Context) -> Judgement | None:
    if seen.after.find("^OOMKilled") and not re.match(r"OOMKilled(?!\W{0,4}false)", seen.after.raw):
        return None  # prose, or `docker inspect` saying that it was not
    detail = "The log confirms this. The job used up the host's RAM, or its share of it. This is not GPU memory."
    finding = Finding(
        "host-oom-kill", "The job was killed for using too much host memory", detail, fixes=_memory_fixes()
    )
    finding.facts["confirmed"] = True
    # Slurm counts the kills as the job ends, and a job may hold many runs.
    may_be_earlier = "failed-before" in context.clues and seen.after.find("^Detected")
    return Judgement(finding, Severity.SYMPTOM if may_be_earlier else Severity.ERROR)


def _killed(who: str) -> Finding:
    detail = (
        "SIGKILL without a Python error usually comes from the kernel's out-of-memory killer. A person or a "
        "scheduler can also send it. To be sure, run `dmesg -T | grep -i 'killed process'`, or read the scheduler's "
        "record of the job."
    )
    headline = f"{who} was killed, most likely because the host ran out of memory"
    return Finding("host-oom-kill", headline, detail, facts={"confirmed": False}, fixes=_memory_fixes())


def worker_killed(seen: Excerpt, context: Context) -> Judgement:
    in_cleanup = seen.before.find("Exception ignored in.{0,40}DataLoaderIter", within=-JUST_ABOVE)
    is_leaving = in_cleanup or "stopped-on-purpose" in context.clues
    return Judgement(_killed("A DataLoader worker"), Severity.SYMPTOM if is_leaving else Severity.ERROR)


def _is_cleanup(seen: Excerpt, context: Context) -> bool:
    return "stopped-on-purpose" in context.clues or bool(seen.before.find(_ENDING, within=-JUST_ABOVE))


def launcher_says_killed(seen: Excerpt, context: Context) -> Judgement | None:
    """Launchers report the first process to fail. One that raised would have exited with 1."""
    if "stopped-on-purpose" in context.clues:
        return None
    rank = seen.after.number(r"^.{0,20} local_rank: (\d{1,6})")
    # `process 2 terminated with`, `[rank: 2] Child process with PID 812 terminated with`
    if named := seen.before.find(r"(?:process|\[rank:) (\d{1,6})(\] Child process with PID \d+)?$", within=-SENTENCE):
        rank = int(named[1])
    return Judgement(_killed("A process"), yields_to=("host-oom-kill",), rank=rank)


def summary_says_killed(seen: Excerpt, context: Context) -> Judgement | None:
    """torchrun's table also lists the ranks that it killed itself, so only the root cause counts."""
    root = seen.before.find(ROOT_CAUSE_RANK + r": \d+\)$")
    if not root or "stopped-on-purpose" in context.clues:
        return None
    return Judgement(_killed("A process"), rank=int(root[1]))


def process_killed(seen: Excerpt, context: Context) -> Judgement | None:
    if _is_cleanup(seen, context) or seen.before.find(r"exitcode :? -9 \(pid", within=-SENTENCE):
        return None
    return Judgement(_killed("The process"), Severity.SYMPTOM, yields_to=("host-oom-kill",))


def shell_says_killed(seen: Excerpt, context: Context) -> Judgement | None:
    is_notice = _BEFORE_KILLED.search(seen.lead) and _KILLED.match(seen.after.raw)
    return process_killed(seen, context) if is_notice else None


def memory_error(seen: Excerpt, context: Context) -> Judgement | None:
    """Python's own, or NumPy's; not the end of a longer name such as OutOfMemoryError."""
    is_whole = re.search(r"(^|[\s.]|_Array)$", seen.lead)
    is_plain = re.match(r"MemoryError(: Unable to allocate|:? *(\n|$))", seen.after.raw)
    return judge_as("host refused", seen, context) if is_whole and is_plain else None


def no_space(seen: Excerpt, context: Context) -> Judgement | None:
    """A full disk says the same, so it counts only beside a shared-memory object."""
    is_shared = seen.before.find(r"/torch_\d|SemLock|/dev/shm|shared_memory\.py|shm\.(h|cc):|\(shm\)", within=-SENTENCE)
    is_shared = is_shared or seen.after.find(r"^No space left on device:? (/dev/shm|/psm_|/torch_\d)")
    return judge_as("shared memory", seen, context) if is_shared else None


def cannot_write(seen: Excerpt, context: Context) -> Judgement | None:
    # Markdown takes `</torch_1_2>` for a tag and drops it.
    lost_name = seen.before.find("RuntimeError:$") and re.match(r"unable to write to file *(\n|$|:)", seen.after.raw)
    # `unable to write to file </torch_1_2>: Permission denied (13)`
    other_reason = seen.after.find(r"^[^:]{0,80}: (?!No space)[a-z]{5,40}\(\d{1,3}\)")
    is_shared = lost_name or seen.after.find(r"^unable to (write to|resize) file /torch_\d")
    return judge_as("shared memory", seen, context) if is_shared and not other_reason else None


def too_many_files(seen: Excerpt, context: Context) -> Judgement | None:
    if re.search("inotify|fsnotify", seen.lead + seen.first_line):
        return None  # the same errno, from the limit on file watchers
    headline = "The process ran out of file descriptors"
    detail = "Each tensor from a DataLoader worker keeps one file open until the tensor is freed."
    fixes = [remedy("copy-batches"), remedy("raise-limit"), remedy("file-system-sharing")]
    finding = Finding("fd-exhausted", headline, detail, facts={"machine_limit": True}, fixes=fixes)
    sharing = r"reductions?\.py|resource_sharer|_share_fd|shared memory|/torch_|Communication with the workers"
    is_shared = seen.above.find(sharing) or seen.after.find(sharing, within=SENTENCE)
    if not is_shared:
        finding.detail = (
            "The log does not show which files are open. While the job runs, `ls -l /proc/PID/fd` lists them."
        )
        finding.fixes = [remedy("close-files"), *finding.fixes[:2]]
    return Judgement(finding, yields_to=() if is_shared else (finding.id,))


RULES = (
    Rule(r"Detected \d{1,6} oom-?kill event", oom_killer, is_notice=True),
    Rule(r"out of memory: Kill(ed)? process \d", oom_killer, is_notice=True),
    Rule(r"oom-kill(:constraint|er: gfp_mask)|OOMKilled", oom_killer, is_notice=True),
    Rule(r"task \d{1,6}: Out Of Memory", oom_killer, is_notice=True),
    Rule(r"Exceeded (job|step) memory limit|TERM_MEMLIMIT|job killed: v?mem \d", oom_killer, is_notice=True),
    Rule(r"exceeded memory limit \(\d+ \d+\), being killed", oom_killer, is_notice=True),
    Rule("session crashed after using all available RAM", oom_killer, is_notice=True),  # Colab
    Rule("notebook tried to allocate more memory than is available", oom_killer, is_notice=True),  # Kaggle
    Rule(r"killed due to (the node running low on memory|memory pressure)", oom_killer, is_notice=True),
    Rule("is killed by signal: Killed", worker_killed),
    Rule(r"exitcode :? -9 \(pid", summary_says_killed, is_notice=True),
    Rule(r"exitcode: -9\)|exits with return code =? -9(?!\d)", launcher_says_killed, is_notice=True),
    Rule(r"terminated with (signal SIGKILL|code -9(?!\d))", launcher_says_killed, is_notice=True),
    Rule(r"exit(ed with)? (code|status) [=:]? (-9|137)(?!\d)", process_killed),
    Rule(r"Signal(s\.SIGKILL: 9| 9 \((SIGKILL|Killed)\))", process_killed),
    Rule("Killed", shell_says_killed),
    Rule(r"(what\(\)|Error): std::bad_alloc", partial(judge_as, "host refused"), is_notice=True),
    Rule("MemoryError", memory_error, is_notice=True),
    Rule("No space left on device", no_space),
    Rule("unable to (write to|resize) file", cannot_write),
    Rule(r"Too many open files|\[Errno 24\](?!Too many open files)", too_many_files),
)
