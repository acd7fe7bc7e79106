"""Byte counts as people read them."""

from __future__ import annotations


def format_bytes(count: float) -> str:
    """Return ``count`` in the largest binary unit that it fills, such as ``"1.5 MiB"``."""
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
