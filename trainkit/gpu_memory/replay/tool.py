"""`replay`: explain a GPU memory snapshot, and try it under other allocator options and card sizes."""

from os import PathLike

from trainkit.gpu_memory.gpus import parse_gpu
from trainkit.gpu_memory.replay.report import report_on
from trainkit.gpu_memory.replay.tool_replay_drive import choose_device, load_recordings
from trainkit.gpu_memory.settings import join_conf, parse_conf, split_conf
from trainkit.report import Report


def replay(
    snapshot_path: str | PathLike[str],
    *,
    conf: str | None = None,
    gpu: int | str | None = None,
    device: int | None = None,
) -> Report:
    """Open a file from `torch.cuda.memory._dump_snapshot`. Needs no GPU, and runs nothing that is in the file.

    `conf` takes the place of the job's `PYTORCH_CUDA_ALLOC_CONF`, and `gpu` is a card's name or size, as for `fit`.
    With either, the report's `peak_*_bytes` are modelled for that setting. `device` picks one of several
    in the file.
    """
    if conf is not None:
        parse_conf(conf)
        conf = join_conf(split_conf(conf))
    card = None if gpu is None else parse_gpu(gpu).memory
    recordings = load_recordings(snapshot_path)
    return report_on(recordings, choose_device(recordings, device), conf, card)
