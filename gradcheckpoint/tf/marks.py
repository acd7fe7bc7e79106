"""The private attributes that the engine leaves on ops, and the user's line that made an op.

The attributes hold ``"<format version>:<text>"``, and survive in a saved graph.
"""

from __future__ import annotations

import os

import tensorflow as tf

from gradcheckpoint.errors import ConfigError
from gradcheckpoint.tf import private

SCOPE = "_gradcheckpoint_scope"  # the scope's name and "#<number>"; empty under exclude_scope()
COPY_OF = "_gradcheckpoint_copy_of"  # the name of the op that this one recomputes
SPLITS = "_gradcheckpoint_splits"  # the names of the ops that a loop over pieces has replaced, with spaces between
_VERSION = "1"

_LIBRARIES = tuple(
    f"{os.sep}{name}{os.sep}" for name in ("site-packages", "dist-packages", f"lib{os.sep}python3", "tensorflow")
)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def encode(text: str) -> str:
    """Return the attribute value that holds ``text``."""
    return f"{_VERSION}:{text}"


def read(op: tf.Operation, attribute: str) -> str | None:
    """Return the text of one of the attributes, or None if ``op`` lacks it."""
    value = private.text_attr(op, attribute)
    if value is None:
        return None
    version, _, text = value.partition(":")
    if version != _VERSION:
        raise ConfigError(f"{op.name} was marked by a newer gradcheckpoint (format {version!r:.20}); upgrade to use it")
    return text


def source_line(op: tf.Operation) -> str | None:
    """Return ``"file:line"`` of the innermost call outside installed libraries that made ``op``."""
    frames = [frame for frame in op.traceback or () if not frame.filename.startswith((_PACKAGE, "<frozen"))]
    own = [frame for frame in frames if not any(part in frame.filename for part in _LIBRARIES)]
    own = [frame for frame in own if os.path.basename(frame.filename) != "contextlib.py"] or frames
    return f"{own[-1].filename}:{own[-1].lineno}" if own else None


def describe(op: tf.Operation) -> str:
    """Return an op's name, type and source line, for an error message."""
    line = source_line(op)
    return f"{op.name} ({op.type}, made at {line})" if line else f"{op.name} ({op.type})"
