"""Keras. ``recompute`` works on every backend from Keras 3.6, and ``enable`` on TensorFlow, with Keras 2 too."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradcheckpoint.hosts.keras.layers import recompute
    from gradcheckpoint.hosts.keras.training import enable

__all__ = ["enable", "recompute"]

# Loaded on first use: enable needs TensorFlow, and recompute needs Keras 3.6.
_HOMES = {"enable": "training", "recompute": "layers"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
