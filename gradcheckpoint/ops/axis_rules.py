"""The axis rule of each type of op that can run in pieces. An op without a rule is never split."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from math import prod
from typing import Optional

from gradcheckpoint.ops import slices
from gradcheckpoint.ops.axes import Axes, Call, Dim, Label, Labels, Size, Step, Total
from gradcheckpoint.ops.facts import Kind, kind_of

Rule = Callable[[Call], Optional[Axes]]
_RULES: dict[str, Rule] = {}
_PHILOX = ([1], [3])  # the algorithm by its number, and "auto_select", for which TensorFlow's kernels take it too
_TOTALS = {"Sum": Total.SUM, "Mean": Total.MEAN}


def axes_of(call: Call) -> Axes | None:
    """Return the labels of an op, or None if it has no rule or if its rule does not cover these operands."""
    rule = _RULES.get(call.type, _elementwise if kind_of(call.type) in (Kind.ELEMENTWISE, Kind.STEP) else None)
    return rule and rule(call)


def types_with_rules() -> set[str]:
    """Return the types that have a rule of their own. All elementwise ops share one more."""
    return set(_RULES)


def _rule(types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(types.split(), rule))
        return rule

    return register


def _numbered(shape: Sequence[int]) -> list[Label]:
    return list(range(len(shape)))


def _but(labels: Iterable[Label], excluded: Collection[Label]) -> list[Label]:
    return [label for label in labels if label not in excluded]


def _axis(call: Call, slot: int, rank: int) -> int | None:
    value = call.fixed(slot)
    return value[0] % rank if value and rank else None


def _one(step: Step) -> Dim:
    return 1


def _entry(slot: int, index: int, step: Step) -> Dim:
    return step.values(slot)[index]


def _given_by(slot: int, labels: Labels) -> dict[Label, Size]:
    """Return the sizes of an output whose shape is the operand in ``slot``."""
    return {label: partial(_entry, slot, index) for index, label in enumerate(labels)}


# Ops that work element by element.


@_rule("Identity IdentityN StopGradient PreventGradient Snapshot EnsureShape")
def _elementwise(call: Call) -> Axes:
    labels = _numbered(call.outputs[0])
    return Axes([labels[len(labels) - len(shape) :] for shape in call.inputs], [labels], labels)


@_rule("Bitcast")
def _bitcast(call: Call) -> Axes | None:
    return _elementwise(call) if call.inputs[0] == call.outputs[0] else None


@_rule("Select")
def _select(call: Call) -> Axes:
    labels = _numbered(call.outputs[0])
    return Axes([labels[: len(call.inputs[0])], labels, labels], [labels], labels)


def _channels(call: Call) -> int:
    is_first = call.type != "BiasAddV1" and call.attribute("data_format") == b"NCHW"
    return 1 if is_first else len(call.inputs[0]) - 1


@_rule("BiasAdd BiasAddV1")
def _bias(call: Call) -> Axes:
    labels = _numbered(call.outputs[0])
    return Axes([labels, [_channels(call)]], [labels], labels)


@_rule("Fill Zeros")
def _fill(call: Call) -> Axes:
    labels = _numbered(call.outputs[0])
    return Axes([None, []][: len(call.inputs)], [labels], labels, sizes=_given_by(0, labels), shape_slot=0)


@_rule("StatelessRandomUniform StatelessRandomUniformV2")
def _uniform(call: Call) -> Axes | None:
    labels = _numbered(call.outputs[0])
    if call.attribute("dtype").size > 4 or (call.type.endswith("V2") and call.fixed(3) not in _PHILOX):
        return None
    inputs: list[Labels | None] = [None, ["key"], ["counter"], None]
    return Axes(inputs[: len(call.inputs)], [labels], labels, sizes=_given_by(0, labels), shape_slot=0)


@_rule("BroadcastTo")
def _broadcast(call: Call) -> Axes:
    labels = _numbered(call.outputs[0])
    source = labels[len(labels) - len(call.inputs[0]) :]
    return Axes([source, None], [labels], labels, sizes=_given_by(1, labels), shape_slot=1)


@_rule("Tile")
def _tile(call: Call) -> Axes:
    def size(axis: int, step: Step) -> Dim:
        return step.dims(0)[axis] * step.values(1)[axis]

    labels = _numbered(call.outputs[0])
    return Axes([labels, None], [labels], labels, sizes={axis: partial(size, axis) for axis in range(len(labels))})


@_rule("MatrixBandPart")
def _band(call: Call) -> Axes:
    labels = _numbered(call.outputs[0])
    return Axes([labels, None, None], [labels], labels)


@_rule("OneHot")
def _one_hot(call: Call) -> Axes:
    labels = _numbered(call.inputs[0])
    axis = call.attribute("axis") % (len(labels) + 1)
    result = [*labels[:axis], "depth", *labels[axis:]]
    return Axes([labels, None, [], []], [result], labels, sizes=_given_by(1, ["depth"]))


# Reductions, and ops that need one axis whole.


@_rule("Sum Mean Max Min Prod All Any")
def _reduction(call: Call) -> Axes | None:
    labels, planned, total = _numbered(call.inputs[0]), call.planned(1), _TOTALS.get(call.type)
    if planned is None or not labels:
        return None
    reduced = {axis % len(labels) for axis in planned}
    free = labels if total else _but(labels, reduced)
    result: list[Label] = [("reduced", axis) if axis in reduced else axis for axis in labels]
    if call.fixed(1) is not None:
        result = result if call.attribute("keep_dims") else _but(labels, reduced)
        return Axes([labels, None], [result], free, total, {("reduced", axis): _one for axis in reduced})

    def size(axis: int, step: Step) -> Dim:
        dim = step.dims(0)[axis]
        return dim - step.listed(1, len(labels))[axis] * (dim - 1)

    sizes: dict[Label, Size] = {label: partial(size, axis) for axis, label in enumerate(result)}
    return Axes([labels, None], [result], free, total, sizes, keeps_dims=True)


@_rule("BiasAddGrad L2Loss")
def _plain_sum(call: Call) -> Axes:
    labels = _numbered(call.inputs[0])
    return Axes([labels], [[] if call.type == "L2Loss" else [_channels(call)]], labels, Total.SUM)


@_rule("ArgMax ArgMin Cumsum Cumprod CumulativeLogsumexp")
def _along_an_axis(call: Call) -> Axes | None:
    labels = _numbered(call.inputs[0])
    if (axis := _axis(call, 1, len(labels))) is None:
        return None
    others = _but(labels, [axis])
    return Axes([labels, None], [others if call.type.startswith("Arg") else labels], others)


@_rule("Softmax LogSoftmax")
def _softmax(call: Call) -> Axes:
    labels = _numbered(call.inputs[0])
    return Axes([labels], [labels], labels[:-1])


@_rule("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(call: Call) -> Axes:
    both = ["rows", "classes"]
    inputs = [both, both[:1]] if call.type.startswith("Sparse") else [both[2 - len(shape) :] for shape in call.inputs]
    return Axes(inputs, [both[:1], both], both[:1])


@_rule("InTopKV2")
def _in_top_k(call: Call) -> Axes:
    return Axes([["rows", "classes"], ["rows"], None], [["rows"]], ["rows"])


@_rule("TopKV2")
def _top_k(call: Call) -> Axes:
    labels = _numbered(call.inputs[0])
    return Axes([labels, None], [[*labels[:-1], "k"]] * 2, labels[:-1], sizes=_given_by(1, ["k"]))


# Products.


@_rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(call: Call) -> Axes:
    flags = ("transpose_a", "transpose_b") if call.type == "MatMul" else ("adj_x", "adj_y")
    batch = _numbered(call.outputs[0][:-2])
    inputs = [
        [*batch[len(batch) + 2 - len(shape) :], *(pair[::-1] if call.attribute(flag) else pair)]
        for shape, flag, pair in zip(call.inputs, flags, ("mk", "kn"))
    ]
    return Axes(inputs, [[*batch, "m", "n"]], [*batch, *"mkn"], Total.SUM)


@_rule("Einsum")
def _einsum(call: Call) -> Axes | None:
    def labelled(term: str, shape: Sequence[int]) -> list[Label]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before + after) - len(shape), 0), *after]

    terms = call.attribute("equation").decode().replace(" ", "").replace("->", ",").split(",")
    *inputs, result = every = list(map(labelled, terms, (*call.inputs, *call.outputs)))
    if any(len(set(labels)) < len(labels) for labels in every):
        return None
    return Axes(inputs, [result], {label for labels in inputs for label in labels}, Total.SUM)


def _windows(call: Call, window: Callable[[Step, int, int], Dim]) -> dict[Label, Size]:
    """Return the spatial sizes of a convolution's or a pooling's output. ``window`` gives the span along an axis."""
    rank, padding = len(call.inputs[0]), call.attribute("padding")
    first = 2 if call.attribute("data_format").startswith(b"NC") else 1

    def size(axis: int, step: Step) -> Dim:
        stride, dim = call.attribute("strides")[axis], step.dims(0)[axis]
        if padding == b"SAME":
            return (dim + (stride - 1)) // stride
        added = sum(call.attribute("explicit_paddings")[2 * axis : 2 * axis + 2]) if padding == b"EXPLICIT" else 0
        return step.maximum((dim - window(step, axis, axis - first) + (added + stride)) // stride, 0)

    return {("out", axis): partial(size, axis) for axis in range(first, first + rank - 2)}


def _images(name: str, shape: Sequence[int]) -> list[Label]:
    return ["batch", *((name, axis) for axis in range(1, len(shape)))]


def _filters(shape: Sequence[int]) -> list[Label]:
    return [("filter", axis) for axis in range(len(shape))]


@_rule("Conv2D Conv3D DepthwiseConv2dNative")
def _convolution(call: Call) -> Axes | None:
    def window(step: Step, axis: int, spatial: int) -> Dim:
        return (step.dims(1)[spatial] - 1) * call.attribute("dilations")[axis] + 1

    def channels(step: Step) -> Dim:
        return prod(step.dims(1)[-2:]) if call.type.startswith("Depthwise") else step.dims(1)[-1]

    images, filters = call.inputs
    if len(images) != len(filters):
        return None
    result = _images("out", images)
    sizes: dict[Label, Size] = {**dict.fromkeys(result[1:], channels), **_windows(call, window)}
    return Axes([_images("in", images), _filters(filters)], [result], ["batch"], sizes=sizes)


@_rule("MaxPool AvgPool MaxPool3D AvgPool3D")
def _pooling(call: Call) -> Axes | None:
    source, ksize = _images("in", call.inputs[0]), call.attribute("ksize")
    sizes = _windows(call, lambda step, axis, spatial: ksize[axis])
    result = [("out", axis) if ("out", axis) in sizes else label for axis, label in enumerate(source)]
    is_spatial = all(ksize[axis] == 1 for axis, label in enumerate(result) if label not in sizes)
    return Axes([source], [result], ["batch"], sizes=sizes) if is_spatial else None


@_rule("MaxPoolGrad MaxPool3DGrad")
def _max_pooling_gradient(call: Call) -> Axes:
    source, result = (_images(name, call.inputs[0]) for name in ("in", "out"))
    return Axes([source, result, result], [source], ["batch"])


@_rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput AvgPoolGrad AvgPool3DGrad")
def _image_gradient(call: Call) -> Axes | None:
    shape = call.outputs[0]
    if call.inputs[0] != (len(shape),):
        return None
    inputs = [None, *map(_filters, call.inputs[1:-1]), _images("out", shape)]
    return Axes(inputs, [_images("in", shape)], ["batch"], sizes=_given_by(0, _images("in", shape)), shape_slot=0)


@_rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def _filter_gradient(call: Call) -> Axes:
    shape = call.outputs[0]
    inputs = [_images("in", shape), None, _images("out", shape)]
    return Axes(inputs, [_filters(shape)], ["batch"], Total.SUM, _given_by(1, _filters(shape)))


# Ops that move elements.


@_rule("Reshape")
def _reshape(call: Call) -> Axes:
    def size(axis: int, step: Step) -> Dim:
        """A size of -1 stands for what is left. If another size is 0, TensorFlow leaves all zeros out of that."""
        given = step.values(1)
        has_zero = 1 - step.minimum(abs(prod(given)), 1)
        count = prod(step.maximum(dim, has_zero) for dim in step.dims(0))
        left = count // prod(step.maximum(dim, 1) for dim in given)
        return given[axis] - step.minimum(given[axis], 0) * (left + 1)

    result: list[Label] = [("out", axis) for axis in range(len(call.outputs[0]))]
    sizes: dict[Label, Size] = {label: partial(size, axis) for axis, label in enumerate(result)}
    return Axes([_numbered(call.inputs[0]), None], [result], (), sizes=sizes, shape_slot=1, is_reshape=True)


@_rule("ExpandDims")
def _expand(call: Call) -> Axes | None:
    labels = _numbered(call.inputs[0])
    if (axis := _axis(call, 1, len(labels) + 1)) is None:
        return None
    return Axes([labels, None], [[*labels[:axis], "new", *labels[axis:]]], labels, sizes={"new": _one})


@_rule("Squeeze")
def _squeeze(call: Call) -> Axes | None:
    labels = _numbered(call.inputs[0])
    result = _but(labels, [axis % len(labels) for axis in call.attribute("squeeze_dims")])
    return Axes([labels], [result], result) if result != labels else None


@_rule("Transpose")
def _transpose(call: Call) -> Axes | None:
    labels, order = _numbered(call.inputs[0]), call.fixed(1)
    return Axes([labels, None], [[axis % len(labels) for axis in order]], labels) if order else None


@_rule("ReverseV2")
def _reverse(call: Call) -> Axes | None:
    labels, listed = _numbered(call.inputs[0]), call.fixed(1)
    return Axes([labels, None], [labels], _but(labels, [axis % len(labels) for axis in listed])) if listed else None


@_rule("Pad PadV2")
def _pad(call: Call) -> Axes | None:
    labels, paddings = _numbered(call.inputs[0]), call.fixed(1)
    if paddings is None:
        return None
    added = [before + after for before, after in zip(paddings[::2], paddings[1::2])]
    sizes: dict[Label, Size] = {
        axis: partial(lambda axis, step: step.dims(0)[axis] + added[axis], axis)
        for axis in range(len(labels))
        if added[axis]
    }
    return Axes([labels, None, []][: len(call.inputs)], [labels], _but(labels, sizes), sizes=sizes)


@_rule("ConcatV2")
def _concat(call: Call) -> Axes | None:
    labels, count = _numbered(call.outputs[0]), len(call.inputs) - 1
    if (axis := _axis(call, count, len(labels))) is None:
        return None
    sizes: dict[Label, Size] = {axis: lambda step: sum(step.dims(slot)[axis] for slot in range(count))}
    return Axes([*[labels] * count, None], [labels], _but(labels, [axis]), sizes=sizes)


@_rule("Pack")
def _pack(call: Call) -> Axes:
    labels, count = _numbered(call.outputs[0]), len(call.inputs)
    axis = call.attribute("axis") % len(labels)
    others = _but(labels, [axis])
    return Axes([others] * count, [labels], others, sizes={axis: lambda step: count})


@_rule("Unpack")
def _unpack(call: Call) -> Axes:
    labels = _numbered(call.inputs[0])
    others = _but(labels, [call.attribute("axis") % len(labels)])
    return Axes([labels], [others] * len(call.outputs), others)


@_rule("Split SplitV")
def _split(call: Call) -> Axes | None:
    labels, count, is_even = _numbered(call.outputs[0]), len(call.outputs), call.type == "Split"
    if (axis := _axis(call, 0 if is_even else 2, len(labels))) is None:
        return None

    def size(part: int, step: Step) -> Dim:
        if is_even:
            return step.dims(1)[axis] // count
        given = step.values(1)  # One of them may be -1, for what is left.
        return given[part] - step.minimum(given[part], 0) * (step.dims(0)[axis] - sum(given))

    outputs = [[("part", part) if label == axis else label for label in labels] for part in range(count)]
    sizes: dict[Label, Size] = {("part", part): partial(size, part) for part in range(count)}
    return Axes([None, labels] if is_even else [labels, None, None], outputs, _but(labels, [axis]), sizes=sizes)


@_rule("Slice")
def _slice(call: Call) -> Axes:
    def size(axis: int, step: Step) -> Dim:
        given = step.values(2)[axis]  # It may be -1, for what is left.
        return given - step.minimum(given, 0) * (step.dims(0)[axis] - step.values(1)[axis] + 1)

    labels = _numbered(call.inputs[0])
    sizes: dict[Label, Size] = {axis: partial(size, axis) for axis in range(len(labels))}
    return Axes([labels, None, None], [labels], labels, sizes=sizes, shape_slot=2)


@_rule("StridedSlice")
def _strided_slice(call: Call) -> Axes | None:
    if (found := slices.strided(call, len(call.inputs[0]))) is None:
        return None
    return Axes([_numbered(call.inputs[0]), None, None, None], [found.labels], found.untouched, sizes=found.sizes)


@_rule("StridedSliceGrad")
def _strided_slice_gradient(call: Call) -> Axes | None:
    labels = _numbered(call.outputs[0])
    if (found := slices.strided(call, len(labels))) is None:
        return None
    return Axes([*[None] * 4, found.labels], [labels], found.untouched, sizes=_given_by(0, labels), shape_slot=0)


# Ops with indices.


@_rule("GatherV2")
def _gather(call: Call) -> Axes | None:
    source, count = _numbered(call.inputs[0]), len(call.inputs[1])
    batch = call.attribute("batch_dims")
    batch += count * (batch < 0)
    if (axis := _axis(call, 2, len(source))) is None:
        return None
    picks: list[Label] = [("pick", index) for index in range(batch, count)]
    result = [*source[:axis], *picks, *source[axis + 1 :]]
    indexed: dict[Label, tuple[int, int | None]] = {0: (1, None)} if axis == 0 else {}
    return Axes([source, [*source[:batch], *picks], None], [result], [*result, *indexed], Total.SUM, indexed=indexed)


def _with_tuples(whole: Sequence[int], indices: Sequence[int]) -> tuple[list[Label], list[Label], list[Label]]:
    """Return the labels of a tensor, of tuples that name parts of it, and of those parts."""
    labels, picks = _numbered(whole), [("pick", index) for index in range(len(indices) - 1)]
    return labels, [*picks, "tuple"], [*picks, *labels[indices[-1] :]]


@_rule("GatherNd")
def _gather_nd(call: Call) -> Axes:
    source, indices, result = _with_tuples(*call.inputs)
    indexed: dict[Label, tuple[int, int | None]] = {axis: (1, axis) for axis in range(call.inputs[1][-1])}
    return Axes([source, indices], [result], [*result, *indexed], Total.SUM, indexed=indexed)


@_rule("ScatterNd")
def _scatter_nd(call: Call) -> Axes | None:
    if len(call.inputs[0]) < 2:
        return None
    result, indices, parts = _with_tuples(call.outputs[0], call.inputs[0])
    indexed: dict[Label, tuple[int, int | None]] = {axis: (0, axis) for axis in range(call.inputs[0][-1])}
    return Axes([indices, parts, None], [result], [*parts, *indexed], Total.SUM, _given_by(2, result), 2, indexed)


@_rule("UnsortedSegmentSum")
def _segment_sum(call: Call) -> Axes:
    labels, count = _numbered(call.inputs[0]), len(call.inputs[1])
    inputs, result = [labels, labels[:count], None], ["segments", *labels[count:]]
    sizes = _given_by(2, ["segments"])
    return Axes(inputs, [result], [*labels, "segments"], Total.SUM, sizes, indexed={"segments": (1, None)})
