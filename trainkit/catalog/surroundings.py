"""Failures of what surrounds the training code: the launch, the network, the scheduler and the machine."""

from trainkit.catalog.entry import Entry

ENTRIES = [
    Entry(
        "process-group-setup",
        title="The process group does not start",
        symptom="`RANK expected, but not set`, `Default process group has not been initialized`, `Address already in "
        "use`, `invalid device ordinal`, or a timeout in the rendezvous.",
        cause="The way the job was started does not match the script: no launcher, more ranks than GPUs, a port that "
        "is taken, or an address that some node cannot reach.",
        confirm="Print `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` in every process before the group starts.",
        fix="Start it with torchrun, one rank for each GPU, on a free port that every node can reach.",
        cost="None.",
        bad_advice="Setting `RANK=0` and `WORLD_SIZE=1` in the script makes every process train alone.",
    ),
    Entry(
        "nccl-setup",
        title="NCCL cannot start or cannot reach a peer",
        symptom="`NCCL error ... unhandled system error` or `invalid usage`, or a timeout in the first collectives.",
        cause="NCCL opens its connections in the first collective. Two ranks share a GPU, the driver does not match, "
        "it chose an interface that leads nowhere, or direct copies between the GPUs hang.",
        confirm="Read the line after `Last error:`, or the first `NCCL WARN` under `NCCL_DEBUG=INFO`. A script with "
        "one `all_reduce` and no model fails alike.",
        fix="Call `torch.cuda.set_device(LOCAL_RANK)` first. On one node try `NCCL_P2P_DISABLE=1`; across nodes set "
        "`NCCL_SOCKET_IFNAME`.",
        cost="A transport that is turned off is replaced by a slower one.",
        bad_advice="A longer timeout only waits longer, and the batch size and `find_unused_parameters` play no part.",
    ),
    Entry(
        "stopped-from-outside",
        title="Something outside ends the job",
        symptom="`CANCELLED ... DUE TO TIME LIMIT`, `SignalException: ... got signal: 15`, or `KeyboardInterrupt`.",
        cause="A scheduler, a closed terminal, a stopped container or a person sent a signal. The traceback shows only "
        "where the job happened to be.",
        confirm="`sacct -j JOB` or `kubectl describe pod` gives the reason. Compare the time of the last step with "
        "that of the signal, to tell whether the job was hanging.",
        fix="Ask for more time, or save checkpoints and resume. Start long jobs in `tmux`.",
        cost="The time that checkpoints take to write.",
        bad_advice="Changing the line in the traceback does nothing. `nohup` does not shield torchrun from SIGHUP.",
    ),
    Entry(
        "file-error",
        title="A file cannot be read or written",
        symptom="`No space left on device`, `Disk quota exceeded`, `PytorchStreamWriter failed`, `File ... cannot be "
        "opened`, `failed reading zip archive`, or a path that is missing.",
        cause="The disk or the quota is full, the path is wrong from where the job runs, or an earlier save was cut "
        "short.",
        confirm="On the job's node, run `ls -l` on the path, and `df -h`, `df -i` and `quota -s` on its folder.",
        fix="Make room or correct the path. Save from one rank, to a temporary name, and then rename it.",
        cost="Room for one more checkpoint while it is written.",
        bad_advice="Another torch version or serialisation format does not mend a file that is incomplete.",
    ),
    Entry(
        "machine-limit",
        title="The machine refuses another thread, process or second of CPU time",
        symptom="`can't start new thread`, `Thread creation failed`, `Resource temporarily unavailable` at a fork, or "
        "`CPU time limit exceeded`.",
        cause="The user or the container has reached its limit on processes, which counts threads too. Every rank and "
        "worker starts thread pools of its own. CPU time is limited by `ulimit -t`, often on login nodes.",
        confirm="Compare `ps -L -u $USER | wc -l` with `ulimit -u` and with the cgroup's `pids.max`.",
        fix="Raise the limit, or lower `num_workers` and `OMP_NUM_THREADS`. If the count climbs, `tk.watch` names the "
        "threads or workers that pile up.",
        cost="Fewer threads may load data more slowly.",
        bad_advice="The line in the traceback is only the one that happened to ask last.",
    ),
]
