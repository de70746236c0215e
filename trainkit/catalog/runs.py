"""Ways in which any run can end, whatever the verb."""

from trainkit.catalog.entry import Entry

ENTRIES = [
    Entry(
        id="user-error",
        title="The code raised an exception of its own",
        symptom="An exception that matches none of the failures that trainkit knows.",
        cause="trainkit offers no cause. It shows the exception, and the innermost line of your code under it.",
        confirm="Call the same code directly on one batch. If it raises there too, DDP and workers play no part.",
        fix="Correct the line shown, and run again.",
        cost="",
        bad_advice="",
    ),
    Entry(
        id="process-died",
        title="A process ended without an exception",
        symptom="A rank is killed by a signal, or exits before its function returns.",
        cause="SIGSEGV and SIGABRT come from native code. SIGKILL comes from outside, most often from the "
        "out-of-memory killer. SIGBUS often means that shared memory or a mapped file ran short. "
        "An exit status comes from `os._exit` or from a library that calls `exit`.",
        confirm="The stack shows the Python line that was running. For SIGKILL, read `dmesg` or the scheduler's log.",
        fix="Run that line alone with the same input. If it calls an extension, check that the extension was "
        "built for the installed torch.",
        cost="",
        bad_advice="`try` and `except` catch none of these.",
    ),
    Entry(
        id="timeout",
        title="The run reached its time limit",
        symptom="Some ranks are still running when `timeout` expires.",
        cause="The job hangs or is slow. Ranks that wait in a collective while a peer is elsewhere suggest a hang.",
        confirm="Compare the ranks' stacks, and run again with a longer `timeout`. A hang shows the same lines.",
        fix="Make every rank reach the same collectives in the same order, or raise `timeout` if it is only slow.",
        cost="",
        bad_advice="A longer process-group timeout only makes a hang take longer to fail.",
        lesson="02_marked_ready_twice",
    ),
    Entry(
        id="stuck",
        title="The job makes no progress",
        symptom="No step is taken for much longer than usual, and the job neither ends nor fails.",
        cause="It waits for a lock, a queue, a worker or a server that never answers, or it is in a loop with no end. "
        "A long upload or evaluation looks the same until it is over.",
        confirm="Watch for longer. A job that is stuck shows the same line every time.",
        fix="Find what the line shown is waiting for. If it is a DataLoader, try `num_workers=0`.",
        cost="",
        bad_advice="",
    ),
    Entry(
        id="memory-limit",
        title="The run reached its memory limit",
        symptom="trainkit ends the job, and the curve up to that point is kept.",
        cause="The ranks and their workers together held more host memory than `memory_limit`.",
        confirm="A curve that climbs steadily is a leak or a filling cache. `tk.watch` tells which, and names it.",
        fix="Release what is being kept, or raise `memory_limit` if the job needs that much.",
        cost="A limit above the machine's lets the out-of-memory killer choose what dies, the kernel included.",
        bad_advice="`gc.collect()` frees nothing that is still referenced.",
        lesson="04_dataloader_leak",
    ),
    Entry(
        id="sandbox-refused-write",
        title="trainkit stopped a write outside the job's copy",
        symptom="Under trainkit only, native code or a shell says `Permission denied`, or cannot find a new folder.",
        cause="A trial runs in a temporary copy of its folder, and the kernel refuses writes anywhere else. "
        "trainkit redirects Python's writes, but not those of native code or of other programs. "
        "Large files are linked and not copied, so native code cannot change them in place either.",
        confirm="The same job runs without trainkit.",
        fix="Give the job a new output folder, as a relative path or as an argument of its command.",
        cost="",
        bad_advice="Changing the folder's permissions has no effect.",
    ),
    Entry(
        id="sandbox-refused-network",
        title="trainkit stopped a connection",
        symptom="Under trainkit only, the job fails with `trainkit refused this connection`.",
        cause="A trial may download before training begins, and may send nothing. From the first backward pass on, "
        "it cannot reach any server.",
        confirm="The same job runs without trainkit.",
        fix="If the job streams its data, pass `--allow-network`. If this is an upload, turn it off for the test.",
        cost="With `--allow-network`, anything that the job uploads is really sent, once for each trial.",
        bad_advice="",
    ),
    Entry(
        id="bad-input",
        title="An argument could not be used",
        symptom="The run ends early with a message about what it was given.",
        cause="Some arguments can be judged only in the child process, such as what a factory returns.",
        confirm="",
        fix="Change the argument that the message names. Nothing was learned about the training code.",
        cost="",
        bad_advice="",
    ),
    Entry(
        id="internal-error",
        title="trainkit could not complete the run",
        symptom="A traceback inside trainkit, or a job that could not be started or supervised.",
        cause="A defect in trainkit, or its supervising process was killed.",
        confirm="",
        fix="Run it again. If it repeats, save the report as Markdown and attach it to a bug report.",
        cost="",
        bad_advice="",
    ),
]
