"""Find the machine that ``device=`` names."""

from __future__ import annotations

import os

import tensorflow as tf

from gradcheckpoint.machine.model import GPU, Machine
from gradcheckpoint.tf import private_kernels

# With this switch, the remapper fuses a ReluGrad into the gradient of a batch norm on a GPU.
_CUDNN_SWITCH = "TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT"


def machine_for(device: str | None) -> Machine:
    """Return the machine for ``"cpu"`` or ``"gpu"``. For None, it is the one that this process runs on."""
    if device == "gpu" or (device is None and tf.config.list_physical_devices("GPU")):
        return GPU
    return Machine("CPU:0", private_kernels.has_onednn(), os.cpu_count() or 1, _CUDNN_SWITCH in os.environ)
