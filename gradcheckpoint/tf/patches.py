"""Wrap a function of TensorFlow for a while. Several wrappers of one function may come and go in any order."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

# A wrapper is given the wrapped function, and then the arguments of the call.
Wrapper = Callable[..., Any]


class _Patch:
    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._was_own = name in getattr(owner, "__dict__", ())  # A graph does not show its own.
        self._original = self._outermost = getattr(owner, name)
        self.wrappers: list[Wrapper] = []

        def patched(*arguments: Any, **keywords: Any) -> Any:
            return self._outermost(*arguments, **keywords)

        patched.autograph_info__ = None  # type: ignore[attr-defined]  # AutoGraph leaves it alone.
        setattr(owner, name, patched)

    def update(self) -> None:
        self._outermost = functools.reduce(lambda inner, w: functools.partial(w, inner), self.wrappers, self._original)
        if self.wrappers:
            return
        if self._was_own:
            setattr(self._owner, self._name, self._original)
        else:
            delattr(self._owner, self._name)


_lock = threading.Lock()
_patches: dict[tuple[int, str], _Patch] = {}


@contextlib.contextmanager
def everywhere(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    """Send the calls of ``owner.name`` on all threads through ``wrapper``. The latest wrapper is called first."""
    key = id(owner), name
    with _lock:
        patch = _patches[key] = _patches.get(key) or _Patch(owner, name)
        patch.wrappers.append(wrapper)
        patch.update()
    try:
        yield
    finally:
        with _lock:
            patch.wrappers.remove(wrapper)
            patch.update()
            if not patch.wrappers:
                del _patches[key]


def here(owner: Any, name: str, wrapper: Wrapper) -> contextlib.AbstractContextManager[None]:
    """Send only this thread's calls of ``owner.name`` through ``wrapper``."""
    thread = threading.get_ident()

    def on_this_thread(proceed: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(proceed, *arguments, **keywords)
        return proceed(*arguments, **keywords)

    return everywhere(owner, name, on_this_thread)
