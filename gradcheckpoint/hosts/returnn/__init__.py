"""RETURNN. At the top of a config:

from gradcheckpoint.hosts.returnn import install

install()  # or install(memory="auto")
"""

from __future__ import annotations

from typing import Any

from gradcheckpoint.front.options import parse_options
from gradcheckpoint.hosts.returnn import marks, native, steps
from gradcheckpoint.report import Report

__all__ = ["install"]


def install(
    *,
    memory: Any = None,
    scopes: Any = None,
    shapes: Any = None,
    keep: Any = None,
    device: Any = None,
    chunk: bool = True,
) -> list[Report]:
    """Make RETURNN's checkpoint scopes ours, and rewrite every training step that it builds from now on.

    The options are those of ``rewrite``. Without ``memory``, the config's ``gradient_checkpoint`` is used. Sizes come
    from the config's limits on a batch, and ``shapes``, which may be keyed by the keys of ``extern_data``, replaces
    them. A later call replaces the options. Returns a list that gains a report for each step.
    """
    steps.current = steps.Installation(parse_options(memory, scopes, shapes, keep, device, chunk))
    native.add_rows()
    for owner, name, replacement in (*marks.PATCHES, *steps.PATCHES):
        setattr(owner, name, replacement)
    return steps.current.reports
