"""Keras 3. ``recompute`` works on the TensorFlow, JAX and PyTorch backends, and ``enable`` on TensorFlow."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradcheckpoint.hosts.keras.layers import recompute

if TYPE_CHECKING:
    from gradcheckpoint.hosts.keras.training import enable

__all__ = ["enable", "recompute"]


def __getattr__(name: str) -> Any:
    if name != "enable":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Loaded on first use, so that the other backends need no TensorFlow.
    from gradcheckpoint.hosts.keras.training import enable

    return enable
