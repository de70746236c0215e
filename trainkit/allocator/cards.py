"""What is assumed about a GPU that cannot be measured."""

from trainkit.units import GiB, MiB

# The CUDA context and library code, which nvidia-smi counts and PyTorch does not. It varies with card and release.
ASSUMED_CONTEXT = 512 * MiB
CARD_SIZES = tuple(size * GiB for size in (2, 4, 6, 8, 12, 16, 24, 32, 40, 48, 64, 80, 96, 140, 180))
