"""Which file a user means, and writing a result without losing anything. Imports no TensorFlow."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import stat
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from gradcheckpoint.errors import ConfigError

MOST_BYTES = 2**31 - 1  # of a protocol buffer

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]
_LATEST = re.compile(rb'(?<!\w)model_checkpoint_path: *"(?:.*[/\\])?(.+)"')


def locate(name: str) -> Path:
    """Return the file for a path, a checkpoint's prefix or a model folder."""
    path = Path(name)
    if os.path.isdir(path):
        return _in_folder(path)
    if not os.path.lexists(path) and os.path.exists(f"{path}.meta"):
        return Path(f"{path}.meta")
    return path


def _in_folder(folder: Path) -> Path:
    # A folder may have been moved, so only the last part of the path in its `checkpoint` file counts.
    latest = _LATEST.search(read_bytes(folder / "checkpoint")) if os.path.isfile(folder / "checkpoint") else None
    if latest and os.path.exists(path := folder / f"{os.fsdecode(latest[1])}.meta"):
        return path
    metas = sorted(folder.glob("*.meta"))
    if len(metas) > 1:
        listed = ", ".join(path.name for path in metas[:5])
        raise ConfigError(f"{folder} has {len(metas)} MetaGraphs and no `checkpoint` file that picks one: {listed}")
    for path in (*metas, folder / "graph.pbtxt", folder / "saved_model.pb"):
        if os.path.exists(path):
            return path
    raise ConfigError(f"{folder} is not a model folder: it has no .meta file and no graph.pbtxt")


def read_input(path: Path) -> bytes:
    data = read_bytes(path)
    if not data or data.isspace():
        raise ConfigError(f"{path} is empty")
    return data


def read_bytes(path: Path) -> bytes:
    """Return the contents of a regular file that is within the size limit."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ConfigError(f"{path} is not a regular file")
        if status.st_size > MOST_BYTES:
            raise ConfigError(f"{path} has {status.st_size} bytes; the limit is 2 GiB")
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def check_output(path: Path, source: Path) -> None:
    """Refuse an output that cannot or must not be written, before any long work."""
    if os.path.exists(path) and os.path.exists(source) and path.samefile(source):
        raise ConfigError(f"{path} is the input, which is never overwritten; name another file")
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"cannot write {path}: it exists and is not a regular file")
    if not os.path.isdir(path.parent):
        raise ConfigError(f"cannot write {path}: there is no folder {path.parent}")


def write_atomically(path: Path, data: bytes) -> None:
    """Write ``path`` whole, or leave it as it was."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".gradcheckpoint-{uuid.uuid4().hex}.tmp")
    try:
        with _removed_at_the_end(partial):
            with open(partial, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def _removed_at_the_end(path: Path) -> Iterator[None]:
    """Remove ``path`` when the block ends, or before a signal ends the process, which would skip every ``finally``.

    Python runs a handler only between its own instructions. So the handlers are in place for this block alone, and
    elsewhere a signal still stops a long TensorFlow op at once.
    """

    def remove() -> None:
        if os.path.exists(path):
            os.unlink(path)

    def remove_and_stop(number: int, _: object) -> None:
        remove()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            for number in _STOP_SIGNALS:
                if signal.getsignal(number) == signal.SIG_DFL:  # Under nohup, SIGHUP must stay ignored.
                    stack.callback(signal.signal, number, signal.signal(number, remove_and_stop))
        stack.callback(remove)
        yield
