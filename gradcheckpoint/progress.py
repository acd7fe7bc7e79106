"""A sign of life during a long search."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 2.0


@contextlib.contextmanager
def progress(label: str) -> Iterator[Callable[[], None]]:
    """Yield a function to call at each stage. After two seconds it shows a line, if standard error is a terminal."""
    start = time.monotonic()
    stages = width = 0

    def tick() -> None:
        nonlocal stages, width
        stages += 1
        elapsed = time.monotonic() - start
        if elapsed > _QUIET_SECONDS and sys.stderr.isatty():
            line = f"gradcheckpoint: {label}, stage {stages}, {elapsed:.0f} s"
            width = len(line)
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        yield tick
    finally:
        if width:
            print("\r" + " " * width, end="\r", file=sys.stderr, flush=True)
