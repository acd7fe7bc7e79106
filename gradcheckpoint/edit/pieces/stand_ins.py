"""Inputs from which the op of a target gives a result that was computed in pieces.

The caller fetches a target from its own op, so that op must stay, though its inputs are never made. A reduction is
given the result with axes of size 1, and a product is given the result and an identity matrix.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import tensorflow as tf

from gradcheckpoint.edit.pieces.arithmetic import product, vector
from gradcheckpoint.edit.pieces.sizes import entries
from gradcheckpoint.ir.graph import Node
from gradcheckpoint.ir.pieces import Site
from gradcheckpoint.ops.axes import Dim, Label, Labels
from gradcheckpoint.tf import private
from gradcheckpoint.tf.host import on_host


def inputs_for(site: Site, result: tf.Tensor) -> list[tf.Tensor]:
    """Return a tensor for each input of ``site`` that is no operand."""
    # An op that is gated on the identity matrix must wait for the result too.
    with tf.control_dependencies([tf.identity(result).op]):
        return _inputs_for(site, result)


def _inputs_for(site: Site, result: tf.Tensor) -> list[tf.Tensor]:
    labels, data = site.axes.outputs[0], [own for own in site.axes.inputs if own is not None]
    with on_host(result):
        sizes = dict(zip(labels, entries(tf.shape(result, tf.int64), len(labels))))
        sizes.update((label, size) for label, size in zip(labels, site.dims[site.node.outputs[0]]) if size is not None)
    if site.node.type == "Conv2DBackpropFilter":  # There is one image for each output channel, as large as the filter.
        inputs = [tf.transpose(result, [3, 0, 1, 2]), tf.eye(sizes[labels[-1]], dtype=result.dtype)[:, None, None]]
    elif len(data) == 1:
        inputs = [_laid_out(result, labels, data[0], sizes)]
    else:
        inputs = _factors(site, result, data, sizes)
    # TensorFlow takes a new input only if its shape could be that of the old one.
    given = (tensor for tensor, own in zip(site.inputs, site.axes.inputs) if own is not None)
    return [tf.compat.v1.placeholder_with_default(tf.cast(new, old.dtype), None) for new, old in zip(inputs, given)]


def attributes(node: Node) -> dict[str, Any]:
    """Return the attributes that the op of a target needs for those inputs."""
    if node.type != "Conv2DBackpropFilter":
        return {}
    value, ones = private.AttrValue, private.AttrValue.ListValue(i=[1] * 4)
    texts = {"padding": value(s=b"VALID"), "data_format": value(s=b"NHWC")}
    return {**texts, "strides": value(list=ones), "dilations": value(list=ones), "explicit_paddings": value(list={})}


def _factors(site: Site, result: tf.Tensor, data: Sequence[Labels], sizes: dict[Label, Dim]) -> list[tf.Tensor]:
    labels, planned = site.axes.outputs[0], dict(zip(site.axes.outputs[0], site.node.outputs[0].shape))
    own = [[label for label in labels if label in mine and label not in other] for mine, other in (data, data[::-1])]
    side = min((0, 1), key=lambda side: prod(planned[label] for label in own[side]))  # which gets the identity
    summed = next(label for label in data[0] if label in data[1] and label not in labels)
    shared, others = [label for label in labels if label in data[0] and label in data[1]], own[1 - side]
    with on_host(result):
        sizes = {**sizes, summed: product(sizes[label] for label in own[side])}
        batch = vector([sizes[label] for label in (*shared, summed, summed)])
    identity = tf.broadcast_to(tf.eye(sizes[summed], dtype=result.dtype), batch)
    moved = tf.transpose(result, [labels.index(label) for label in (*own[side], *shared, *others)])
    factors = [
        _laid_out(identity, [*shared, summed, *own[side]], data[side], sizes),
        _laid_out(moved, [summed, *shared, *others], data[1 - side], sizes),
    ]
    return factors[::-1] if side else factors


def _laid_out(tensor: tf.Tensor, order: Labels, wanted: Labels, sizes: dict[Label, Dim]) -> tf.Tensor:
    """Return ``tensor``, whose elements lie as ``order`` says, with the axes ``wanted``. A new axis has the size 1."""
    present = [label for label in order if label in wanted]
    present += [label for label in wanted if label not in order]
    with on_host(tensor):
        shape = vector([sizes[label] if label in order else 1 for label in present])
    return tf.transpose(tf.reshape(tensor, shape), [present.index(label) for label in wanted])
