"""``Machine``: all that a plan assumes about the runtime. No other stage asks the process that it runs in."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """A runtime, as far as it changes what a step allocates or which edits are safe."""

    device: str  # where the ops that have no placement run
    has_onednn: bool  # without oneDNN, the gradient of a convolution on a CPU lays out image patches in a buffer
    threads: int  # of the CPU; that buffer holds more images if there are many
    may_fuse_batch_norm: bool  # whether cuDNN may fuse a float32 ReluGrad with the gradient of a batch norm
    cache_bytes: int = 64 * 2**20  # of the CPU's last cache, which that buffer fills for a 3-D convolution
    compiles: bool = False  # whether XLA compiles the whole step
    folded_bytes: int = 10 * 2**20  # TensorFlow folds a constant expression up to this size, and keeps it between steps
    piece_bytes: int = 2 * 2**20  # The largest tensor of a piece is no smaller, or the device would idle between ops.

    @property
    def has_gpu(self) -> bool:
        return self.device.startswith("GPU")


# A plan for a GPU is the same wherever it is made. So it assumes of the host whatever takes the most memory or care.
GPU = Machine("GPU:0", has_onednn=False, threads=1024, may_fuse_batch_norm=True, piece_bytes=8 * 2**20)
