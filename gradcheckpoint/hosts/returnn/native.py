"""RETURNN's native ops, which it compiles when a network first uses them."""

from __future__ import annotations

from collections.abc import Iterable

from returnn import native_op
from returnn.tf.native_op import make_op

from gradcheckpoint.ops import facts
from gradcheckpoint.ops.facts import Kind

# For each LSTM, the positions of its weight matrices among its inputs.
_LSTMS = {"LstmGenericBase": (1,), "LstmLowMem": (1,), "NativeLstm2": (1,)}
# The Baum-Welch ops are left out, and so kept: a loss reads their results at once, so a copy would save nothing.
_LIGHT = ("Chunking", "UnChunking", "SubtensorBatchedIndex", "CrossEntropySoftmaxAndGradientZSparse")


def add_rows() -> None:
    """Tell the engine which native ops are pure, so that it may recompute them."""
    for type_, weights in _LSTMS.items():
        facts.add_row(type_, Kind.HEAVY, weights)
        facts.add_row(f"Grad{type_}", Kind.HEAVY, weights)
    for type_ in _LIGHT:
        facts.add_row(type_, Kind.LIGHT)


def load(types: Iterable[str]) -> None:
    """Compile and load those of ``types`` that are native ops. Each brings its gradient's op along."""
    add_rows()
    for type_ in types:
        described = getattr(native_op, type_, None)
        if isinstance(described, type) and issubclass(described, native_op.NativeOpGenBase):
            make_op(described)
