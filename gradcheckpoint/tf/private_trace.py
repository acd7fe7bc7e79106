"""TensorFlow's private API for following a ``tf.function`` as it is traced. Each call is the same from 2.13 to 2.22."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_context, polymorphic_function

from gradcheckpoint.tf import patches, private_backward

F = TypeVar("F", bound=Callable[[Any], None])

make_decorator = tf.__internal__.decorator.make_decorator


def is_being_traced(graph: tf.Graph) -> bool:
    """Return whether ``graph`` is a function that will get automatic control dependencies when its trace ends."""
    return graph.building_function and getattr(graph, "experimental_acd_manager", None) is not None


class _ControlOutputs(list):
    """Filling this list is the last thing that a trace does to its graph before the function is defined."""

    def __init__(self, graph: Any, callback: Callable[[Any], None]) -> None:
        super().__init__(graph.control_outputs)
        self._graph, self.callback = graph, callback

    def extend(self, ops: Iterable[tf.Operation]) -> None:
        self._graph.control_outputs = [*self, *ops]
        try:
            self.callback(self._graph)
        except Exception as error:
            error.ag_pass_through = True  # type: ignore[attr-defined]  # or AutoGraph changes its type
            raise


def when_traced(graph: tf.Graph, callback: F) -> F:
    """Call ``callback(graph)`` once the graph has its automatic control dependencies, and can still be edited.

    A graph keeps only the first callback that it is given, and that callback is returned.
    """
    if not isinstance(graph.control_outputs, _ControlOutputs):
        graph.control_outputs = _ControlOutputs(graph, callback)
    return graph.control_outputs.callback  # type: ignore[return-value]


def causes_retrace(variable: Any) -> bool:
    """Return whether ``variable``, made just now, has its initializer in a trace that TensorFlow will then discard."""
    return tf.inside_function() and isinstance(variable, polymorphic_function.UnliftedInitializerVariable)


class Patches:
    """Process-wide patches that are in place while any thread is inside ``applied``.

    They are not per thread, because the replicas of a strategy are traced on threads of their own.
    """

    def __init__(self, on_gradients: Callable[[Sequence[Any], Sequence[Any]], None], cache_key: Callable[[], Any]):
        """``on_gradients`` is given the targets and the results of each ``tape.gradient`` and ``tf.gradients``.

        A ``tf.function`` that is called while ``cache_key()`` is not None uses only traces made under that key.
        """
        self._on_gradients, self._cache_key = on_gradients, cache_key
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()
        self._thread = threading.local()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._patch()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _patch(self) -> None:
        self._undo.enter_context(private_backward.wrapping_gradients(self._noted))
        self._undo.enter_context(patches.everywhere(function_context, "make_function_context", self._context))

    def _noted(self, differentiate: Callable[[], Any], ys: Any, xs: Any, *, of_body: bool, **facts: Any) -> Any:
        if getattr(self._thread, "busy", False):  # a gradient function takes gradients of its own
            return differentiate()
        self._thread.busy = True
        try:
            results = differentiate()
        finally:
            self._thread.busy = False
        self._on_gradients([] if of_body else tf.nest.flatten(ys), results)
        return results

    def _context(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        context, key = original(*arguments, **keywords), self._cache_key()
        return context if key is None else context._replace(context=(context.context, key))
