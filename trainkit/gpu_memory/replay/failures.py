"""Explains why an allocation failed, in the recording or in a replay on another GPU."""

import shlex
from dataclasses import replace

from trainkit.exhibits import Exhibit
from trainkit.gpu_memory.allocator import OutOfMemory, cause_alone
from trainkit.gpu_memory.gpus import ASSUMED_CONTEXT
from trainkit.gpu_memory.replay.growth import holders, in_use_at, locations
from trainkit.gpu_memory.replay.layout import segments_at
from trainkit.gpu_memory.replay.recording import Failure, Recording
from trainkit.gpu_memory.replay.replays import Alternative, capped, job_continued, room_at
from trainkit.gpu_memory.segments import Segment, bytes_in, segment_map
from trainkit.gpu_memory.settings import LARGEST_SMALL_BLOCK, parse_conf
from trainkit.logs.shortage import finding_id
from trainkit.report import Finding, Fix
from trainkit.report.catalog import remedy
from trainkit.units import GiB, format_bytes, plural

_UNEVEN_RATIO, _LEAST_IMBALANCE = 1.5, GiB  # the fullest device over the next, and the least that it holds
_SHARE_TO_EXPLAIN = 0.75  # of stranded memory
_NEED_LESS = replace(remedy("need-less"), id="use-less-memory")


def recorded_failure(recording: Recording, failure: Failure, alternatives: list[Alternative]) -> Finding:
    allocated, reserved = recording.allocated_at(failure.event), recording.reserved_at(failure.event)
    room, segments = room_at(recording, failure), segments_at(recording, failure.event)
    cause = cause_alone(OutOfMemory(failure.size, allocated, reserved, room), ASSUMED_CONTEXT)
    fragmented = cause == "fragmentation"
    request = format_bytes(failure.size)
    if fragmented:
        headline = f"A request for {request} failed with {format_bytes(reserved - allocated)} reserved but unusable"
    else:
        headline = f"A request for {request} failed with {format_bytes(allocated)} already in use"
    sentences = [_why(failure, segments, allocated, room, fragmented), _room(recording, failure, room)]
    if len(recording.failures) > 1:
        sentences.append(f"This is the last of {plural(len(recording.failures), 'failed request')} in the trace.")
    if job_continued(recording, failure):
        sentences.append(
            "The job caught the error and continued. cuDNN does this when it tries a workspace that is too large."
        )
    fixes = [] if fragmented else [_NEED_LESS]
    if alternatives and alternatives[0].gets_past_failure:
        sentences.append(
            "In a replay from an empty cache, this request succeeds even with the job's own options. So the trace "
            "cannot show which option would have prevented the failure."
        )
        if fragmented and not parse_conf(recording.conf).expandable:
            fixes.append(_conf_fix(alternatives[1].conf, "This usually helps. To test it, record from the start."))
    else:
        detail = "In the replay, the request then succeeds (modelled). The job may need more memory later."
        fixes += [_conf_fix(other.conf, detail) for other in alternatives if other.gets_past_failure][:2]
    in_use = in_use_at(recording, failure.event)
    found = holders(recording, _blocks_that_strand(recording, in_use, segments) if fragmented else in_use)
    names = [holder.name for holder in found[:3] if holder.stack]
    if names:
        which = "the blocks that split the free memory" if fragmented else "the most memory"
        sentences.append(f"The lines below allocated {which}.")
    exhibits: list[Exhibit] = [segment_map(segments, "Segments when the request failed", "recorded")]
    return Finding(
        finding_id(cause),
        headline,
        " ".join(sentences),
        names=names,
        locations=locations(recording.stacks[failure.stack], "the request that failed"),
        facts={
            "requested_bytes": failure.size,
            "allocated_bytes": allocated,
            "reserved_bytes": reserved,
            "free_bytes": failure.device_free,
            "event": failure.event + 1,
        },
        fixes=fixes or [_NEED_LESS],
        exhibits=exhibits,
    )


def modelled_failure(error: OutOfMemory, gpu: int, needed: int, alternatives: list[Alternative]) -> Finding:
    """`needed` is the most that the trace has allocated at once."""
    fitting = [other.conf for other in alternatives if other.on_gpu and other.on_gpu.error is None]
    cause = cause_alone(error, ASSUMED_CONTEXT, needed)
    detail = (
        f"In the replay, a request for {format_bytes(error.requested)} fails with {format_bytes(error.allocated)} in "
        f"use and {format_bytes(error.reserved - error.allocated)} reserved but unusable. The trace needs "
        f"{format_bytes(needed)} at its peak. PyTorch can use {format_bytes(error.limit)} of this GPU, if the CUDA "
        f"context takes {format_bytes(ASSUMED_CONTEXT)}."
    )
    return Finding(
        finding_id(cause),
        f"On a GPU with {format_bytes(gpu)}, this trace would run out of memory (modelled)",
        detail,
        facts={"modelled_requested_bytes": error.requested, "modelled_room_bytes": error.limit},
        fixes=[_conf_fix(conf, "The whole trace then fits on that GPU (modelled).") for conf in fitting[:2]]
        or [_NEED_LESS],
    )


def imbalance(recordings: list[Recording]) -> Fix | None:
    """A fix for a process with several GPUs, if one of them holds far more than the others."""
    *others, fullest = sorted(recordings, key=lambda recording: recording.peak_allocated)
    if not others or fullest.peak_allocated < max(_UNEVEN_RATIO * others[-1].peak_allocated, _LEAST_IMBALANCE):
        return None
    rest = ", ".join(f"{format_bytes(other.peak_allocated)} on device {other.device}" for other in others[::-1][:7])
    return Fix(
        "balance-devices",
        summary=(
            f"Balance the memory between the GPUs. Tensors peaked at {format_bytes(fullest.peak_allocated)} on device "
            f"{fullest.device}, compared with {rest}."
        ),
        detail=(
            "`DataParallel` keeps all outputs, the loss and the optimizer's state on one GPU. Compute the loss "
            "inside `forward`, or use DistributedDataParallel. If you split the model over several GPUs, move some "
            "layers."
        ),
    )


def _blocks_that_strand(recording: Recording, in_use: list[int], segments: list[Segment]) -> list[int]:
    """The blocks in the few segments that strand most of the unusable memory."""
    numbers = {recording.blocks.address[number]: number for number in in_use}
    found, left = [], bytes_in(segments, "stranded") * _SHARE_TO_EXPLAIN
    for segment in sorted(segments, key=lambda segment: -bytes_in([segment], "stranded")):
        found += [numbers[piece.address] for piece in segment.pieces if piece.state == "used"]
        if (left := left - bytes_in([segment], "stranded")) <= 0:
            break
    return found


def _why(failure: Failure, segments: list[Segment], allocated: int, room: int, fragmented: bool) -> str:
    if not fragmented:
        if allocated + failure.size > room:
            return f"The tensors and the request together need {format_bytes(allocated + failure.size)}."
        return "The GPU was full. Little memory was reserved but unused, so fragmentation is not the cause."
    free = [(segment, piece) for segment in segments for piece in segment.pieces if piece.state != "used"]
    small = failure.size <= LARGEST_SMALL_BLOCK
    own = [piece.size for segment, piece in free if (segment.stream, segment.small) == (failure.lane, small)]
    why = f"The free memory was split into {plural(len(free), 'piece')} between blocks in use."
    why += f" The largest piece that this request could use was {format_bytes(max(own))}." if own else ""
    if elsewhere := sum(piece.size for segment, piece in free if segment.stream != failure.lane):
        why += f" {format_bytes(elsewhere)} of the free memory belonged to other CUDA streams or private pools."
    return why


def _room(recording: Recording, failure: Failure, room: int) -> str:
    if capped(recording, failure):
        return (
            f"The GPU still had {format_bytes(failure.device_free)} free, so this process probably has a memory limit "
            f"(`set_per_process_memory_fraction`). The limit is at least {format_bytes(room)}."
        )
    return (
        f"About {format_bytes(room)} in total was available to PyTorch. If the GPU is much larger than that, other "
        "processes used the rest."
    )


def _conf_fix(conf: str, detail: str) -> Fix:
    if not conf:
        return Fix("default-allocator", summary="Unset `PYTORCH_CUDA_ALLOC_CONF`.", detail=detail)
    name = conf.rpartition(",")[2].partition(":")[0] if "expandable" not in conf else "expandable_segments"
    edit = f"export PYTORCH_CUDA_ALLOC_CONF={shlex.quote(conf)}"
    return Fix(name.replace("_", "-"), summary=f"Start the job with `{conf}`.", detail=detail, edit=edit)
