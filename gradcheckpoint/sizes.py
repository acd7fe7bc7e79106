"""Byte counts as people read them."""

from __future__ import annotations


def format_bytes(count: float) -> str:
    """Return ``count`` in the largest binary unit that it fills once rounded, such as ``"1.5 MiB"``."""
    if abs(round(count, 0)) < 1024:
        return f"{count:.0f} B"
    for unit, size in (("KiB", 2**10), ("MiB", 2**20), ("GiB", 2**30)):
        if abs(round(count / size, 1)) < 1024:
            return f"{count / size:.1f} {unit}"
    return f"{count / 2**40:.1f} TiB"
