"""What TensorFlow's private API says about the kernels that it will run."""

from __future__ import annotations

from tensorflow.python.util import _pywrap_util_port


def has_onednn() -> bool:
    """Return whether CPU convolutions go to oneDNN, which depends on the processor and on ``TF_ENABLE_ONEDNN_OPTS``."""
    return _pywrap_util_port.IsMklEnabled()
