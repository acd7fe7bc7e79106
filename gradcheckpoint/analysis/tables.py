"""The analyses, in the order in which they run. A step's graph and the body of each loop go through the same ones."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from gradcheckpoint.analysis.buffers import with_buffers
from gradcheckpoint.analysis.keeps import find_keeps
from gradcheckpoint.analysis.needs import find_needs
from gradcheckpoint.analysis.scoped import find_scopes
from gradcheckpoint.analysis.view import View
from gradcheckpoint.ir.graph import Node, Tensor


@dataclass(frozen=True)
class Wishes:
    """What the caller has said about the graph."""

    patterns: Sequence[re.Pattern[str]] = ()  # from ``scopes=``
    asked: Collection[Tensor] = ()  # from ``keep=``
    fed: Collection[Tensor] = ()  # the tensors of ``asked`` that may be fed
    differentiated: Collection[Tensor] = ()
    is_loose_draw: Callable[[Node], bool] = lambda node: False  # see tf/pins.py


def with_tables(view: View, wishes: Wishes, parts: Sequence[Node] = ()) -> View:
    """Return ``view``, whose forward pass is known, with its other tables. ``parts`` lie in the calls of a body."""
    needs, conditions = find_needs(view.graph, wishes.fed)
    view = replace(view, scopes=find_scopes(view, wishes.patterns, parts), needs=needs, conditions=conditions)
    view = with_buffers(view, parts)
    return replace(view, kept=find_keeps(view, wishes.asked, wishes.differentiated))
