"""What a forked job would cost if it had been started by itself."""

from dataclasses import replace

from trainkit.meters.samples import TreeSample


def standalone(sample: TreeSample) -> TreeSample:
    """Charges the main process for all of its anonymous memory, and each child for what it adds to that.

    PSS would split PyTorch's own pages with the warm server, so that merely forking a worker raised the total.
    """
    if sample.method != "pss" or not sample.processes or any(p.private_bytes is None for p in sample.processes):
        return sample
    main, *children = sample.processes
    whole = main.rss_bytes - (main.mapped_bytes or 0)
    # Pages that the main process has since rewritten or freed are shared among the children alone.
    by_pss = sum(process.own_bytes or 0 for process in sample.processes)
    unclaimed = max(0, by_pss - whole - sum(child.private_bytes or 0 for child in children))
    children = [replace(child, own_bytes=(child.private_bytes or 0) + unclaimed // len(children)) for child in children]
    return replace(sample, processes=[replace(main, own_bytes=whole), *children])
