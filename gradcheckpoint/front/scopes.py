"""``scope`` and ``exclude_scope``: mark the ops that are recomputed."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from gradcheckpoint.edit.replay import replaying
from gradcheckpoint.errors import CheckpointWarning, ConfigError
from gradcheckpoint.quoting import show
from gradcheckpoint.tf import hooks, marks, private

_warned_of_eager = False


def scope(name: Any = None, *, replay_random: bool = True) -> Any:
    """Recompute the ops made inside for the backward pass, instead of keeping their results.

    Use it as ``with scope():``, or as a decorator, where each call is a scope of its own. It only marks ops:
    ``gradients``, ``rewrite`` or ``installed`` does the work.

    Args:
        name: What reports and warnings call the scope. By default, the current name scope.
        replay_random: Replace stateful random ops by stateless ones with the same distribution, so that they can be
            recomputed too. If false, the smallest tensor after each draw is kept.
    """
    if callable(name):
        return _scope(None, replay_random)(name)
    if name is not None and not isinstance(name, str):
        raise ConfigError(f"a scope's name must be a string; got {show(name)}")
    return _scope(name, replay_random)


def resumed_scope(name: str) -> Any:
    """All blocks of one ``name`` in a graph are one scope. For hosts; not public."""
    return _scope(name, True, number=0)


@contextlib.contextmanager
def _scope(name: str | None, replay_random: bool, number: int | None = None) -> Iterator[None]:
    global _warned_of_eager
    if tf.executing_eagerly():
        if not _warned_of_eager:
            _warned_of_eager = True
            message = "scope() has no effect on code that runs eagerly; use gradcheckpoint.recompute_grad there"
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        yield
        return
    hooks.check_scopes()
    graph = tf.compat.v1.get_default_graph()
    # The number of ops so far tells scopes of one name apart, and is the same each time the program runs.
    mark = f"{name or graph.get_name_scope() or 'scope'}#{graph.version if number is None else number}"
    with private.attr_scope(graph, marks.SCOPE, marks.encode(mark)), replaying(replay_random):
        yield


@contextlib.contextmanager
def exclude_scope() -> Iterator[None]:
    """Keep the results of the ops made inside, whatever scope, pattern or budget would recompute them.

    A ``scope()`` inside turns recomputation on again.
    """
    if tf.executing_eagerly():
        yield
        return
    hooks.check_scopes()
    with private.attr_scope(tf.compat.v1.get_default_graph(), marks.SCOPE, marks.encode("")), replaying(False):
        yield
