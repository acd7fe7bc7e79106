"""Each op that has an axis rule gives the same in pieces as whole, along each axis, at sizes that were not planned."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

from gradcheckpoint.analysis.tables import Wishes, with_tables
from gradcheckpoint.analysis.view import View
from gradcheckpoint.edit.apply import apply_plan
from gradcheckpoint.ops.axis_rules import types_with_rules
from gradcheckpoint.ops.facts import KINDS, Kind
from gradcheckpoint.plan.regions.grow import Growth
from gradcheckpoint.plan.regions.price import Priced
from gradcheckpoint.plan.regions.sweeps import Sweeper
from gradcheckpoint.plan.regions.terrain import Terrain
from gradcheckpoint.plan.regions.write import write_regions
from gradcheckpoint.plan.steps import spell_out
from gradcheckpoint.plan.timeline import Schedule, Timeline
from gradcheckpoint.read.machine import machine_for
from gradcheckpoint.read.reader import read
from gradcheckpoint.tf import private_files

v1, raw, nn = tf.compat.v1, tf.raw_ops, tf.nn
# An input is written with a letter for each size that is left open, or a digit. A prefix gives its type.
PLANNED = {"a": 5, "b": 4, "c": 6, "o": 5}  # "o" is as long as "a" in the plan, but is broadcast in the second step
STEPS = [PLANNED, {**PLANNED, "o": 1}, {"a": 7, "b": 1, "c": 3, "o": 7}, {"a": 0, "b": 2, "c": 4, "o": 0}]
TYPES = {"": "float32", "i": "int32", "?": "bool", "z": "complex64", "h": "bfloat16"}


def gradient(function, slot=0):
    def differentiated(*inputs):
        result = function(*inputs)
        return tf.gradients(result, inputs[slot], tf.sin(result))[0]

    return differentiated


def conv(x, kernel):
    return nn.conv2d(x, kernel, 2, [[0, 0], [1, 2], [0, 1], [0, 0]])


def conv3d(x, kernel):
    return nn.conv3d(x, kernel, [1, 1, 2, 1, 1], "SAME")


def depthwise(x, kernel):
    return raw.DepthwiseConv2dNative(input=x, filter=kernel, strides=[1] * 4, padding="VALID")


def pooling(function):
    return lambda x: function(x, 2, 2, "SAME")


def sliced(x):
    return x[..., None, 1:-1:2, :][:, ::-1, 0]


def drawn_past_an_overflow(x):
    key, counter = np.array([7], np.uint64), np.array([2**64 - 5, 3], np.uint64)
    return raw.StatelessRandomUniformV2(shape=tf.shape(x), key=key, counter=counter, alg=1)


def tuples(ids, like):
    return tf.stack([ids % tf.shape(like)[0], (ids + 1) % tf.shape(like)[1]], -1)


def reduction(type_, inputs="abc"):
    return type_, inputs, lambda x: getattr(raw, type_)(input=x, axis=[1], keep_dims=type_ == "Max")


def plain(type_, inputs, **attributes):
    names = [argument.name for argument in private_files.op_def(type_).input_arg]
    return type_, inputs, lambda *tensors: getattr(raw, type_)(**dict(zip(names, tensors)), **attributes)


IMAGES, VOLUMES = "acc2 2223", "ac2c2 21223"
CASES = [
    *(plain(type_, "ab") for type_ in ("Identity", "StopGradient", "PreventGradient", "Snapshot", "L2Loss")),
    *(plain(type_, "abc") for type_ in ("Softmax", "LogSoftmax", "BiasAddGrad")),
    *(plain(type_, "abc c") for type_ in ("BiasAdd", "BiasAddV1")),
    *map(reduction, ("Sum", "Mean", "Max", "Min", "Prod")),
    *(reduction(type_, "?:abc") for type_ in ("All", "Any")),
    reduction("Mean", "h:abc"),
    *((name, "abc", lambda x, name=name: getattr(raw, name)(input=x, dimension=1)) for name in ("ArgMax", "ArgMin")),
    *(plain(name, "abc", axis=1) for name in ("Cumsum", "Cumprod", "CumulativeLogsumexp")),
    ("Sum", "abc o1c", gradient(tf.multiply, 1)),
    ("Sum", "abc bc", gradient(tf.multiply, 1)),
    ("AddV2", "abc o1c", tf.add),
    plain("Bitcast", "ab", type=tf.int32),
    ("IdentityN", "ab", nn.silu),
    ("StatelessRandomUniform", "abc", lambda x: raw.StatelessRandomUniform(shape=tf.shape(x), seed=[1, 2])),
    ("StatelessRandomUniformV2", "h:abc", lambda x: tf.random.stateless_uniform(tf.shape(x), [1, 2], dtype=x.dtype)),
    ("StatelessRandomUniformV2", "abc", drawn_past_an_overflow),
    ("Neg", "h:ab", tf.negative),
    ("EnsureShape", "a3", lambda x: tf.ensure_shape(x, [None, 3])),
    ("Select", "?:a ab ab", v1.where),
    plain("SelectV2", "?:b ab o1"),
    ("Fill", "ab", lambda x: tf.fill(tf.shape(x) + 0, 2.0)),
    ("BroadcastTo", "o1 ab", lambda x, like: tf.broadcast_to(x, tf.shape(like))),
    ("Tile", "a1c b", lambda x, like: tf.tile(x, [1, tf.size(like), 2])),
    ("MatrixBandPart", "abc", lambda x: tf.linalg.band_part(x, 1, 2)),
    ("MatrixBandPart", "abc", lambda x: tf.linalg.band_part(tf.reshape(x, [-1, tf.shape(x)[2]]), -1, 0)),
    ("MatrixBandPart", "abc", lambda x: tf.linalg.band_part(x, tf.shape(x)[0] % 2 - 1, tf.shape(x)[1] // 2)),
    ("OneHot", "i:ab c", lambda ids, like: tf.one_hot(ids, tf.size(like), axis=1)),
    plain("SoftmaxCrossEntropyWithLogits", "ac oc"),
    plain("SparseSoftmaxCrossEntropyWithLogits", "ac i:a"),
    plain("InTopKV2", "ac i:a", k=2),
    plain("TopKV2", "abc", k=2),
    plain("MatMul", "ab cb", transpose_b=True),
    plain("BatchMatMul", "acb ac3", adj_x=True),
    plain("BatchMatMulV2", "2abc oc3"),
    plain("BatchMatMulV3", "abc c3", Tout=tf.float32),
    ("Einsum", "abc oc3", lambda x, y: raw.Einsum(inputs=[x, y], equation="...ij,...jk->k...i")),
    *((name, IMAGES, f) for name, f in zip(("Conv2D", "DepthwiseConv2dNative"), (conv, depthwise))),
    ("Conv3D", VOLUMES, conv3d),
    ("Conv2DBackpropInput", IMAGES, gradient(conv)),
    ("Conv2DBackpropFilter", IMAGES, gradient(conv, 1)),
    ("Conv3DBackpropInputV2", VOLUMES, gradient(conv3d)),
    ("Conv3DBackpropFilterV2", VOLUMES, gradient(conv3d, 1)),
    ("DepthwiseConv2dNativeBackpropInput", IMAGES, gradient(depthwise)),
    ("DepthwiseConv2dNativeBackpropFilter", IMAGES, gradient(depthwise, 1)),
    ("MaxPool", "acc2", pooling(nn.max_pool2d)),
    ("AvgPool", "acc2", pooling(nn.avg_pool2d)),
    ("MaxPool3D", "ac2c2", pooling(nn.max_pool3d)),
    ("AvgPool3D", "ac2c2", pooling(nn.avg_pool3d)),
    ("MaxPoolGrad", "acc2", gradient(pooling(nn.max_pool2d))),
    ("AvgPoolGrad", "acc2", gradient(pooling(nn.avg_pool2d))),
    ("MaxPool3DGrad", "ac2c2", gradient(pooling(nn.max_pool3d))),
    ("AvgPool3DGrad", "ac2c2", gradient(pooling(nn.avg_pool3d))),
    ("Reshape", "abc", lambda x: tf.reshape(x, [-1, tf.shape(x)[2]])),
    ("Reshape", "a6", lambda x: tf.reshape(x, [tf.shape(x)[0], 2, -1])),
    ("Reshape", "abc", lambda x: tf.reshape(tf.sin(tf.reshape(x, [-1])), tf.shape(x))),
    plain("ExpandDims", "ab", axis=-2),
    plain("Squeeze", "a1b", axis=[1]),
    plain("Transpose", "abc", perm=[2, 0, 1]),
    plain("ReverseV2", "abc", axis=[-1]),
    plain("Pad", "ab", paddings=[[0, 0], [1, 2]]),
    plain("PadV2", "ab", paddings=[[1, 0], [0, 0]], constant_values=3.0),
    ("ConcatV2", "ab ac", lambda x, y: tf.concat([x, y], -1)),
    ("Pack", "ab ab", lambda x, y: tf.stack([x, y], 1)),
    plain("Unpack", "a2b", num=2, axis=1),
    ("Split", "a4b", lambda x: tf.split(x, 2, 1)),
    ("SplitV", "abc", lambda x: tf.split(x, [1, -1], 2)),
    ("Slice", "abc", lambda x: tf.slice(x, [0, 0, 1], [-1, tf.shape(x)[1], 2])),
    ("StridedSlice", "abc3", sliced),
    ("StridedSliceGrad", "abc3", gradient(sliced)),
    ("GatherV2", "cb i:a2", tf.gather),
    ("GatherV2", "acb i:a2", lambda x, ids: tf.gather(x, ids, axis=1, batch_dims=1)),
    ("GatherV2", "cb3 i:a", lambda x, ids: tf.gather(tf.reshape(x, [-1, 3]), ids)),
    ("GatherNd", "cb3 i:a2", lambda x, ids: tf.gather_nd(x, tuples(ids, x))),
    ("ScatterNd", "a3 i:a cb3", lambda x, ids, like: tf.scatter_nd(tuples(ids, like), x, tf.shape(like))),
    (
        "UnsortedSegmentSum",
        "ab i:a c",
        lambda x, ids, like: raw.UnsortedSegmentSum(data=x, segment_ids=ids - 1, num_segments=tf.size(like)),
    ),
]


def elementwise(type_):
    """Return a case for an op that has the common rule, with the first type that it takes."""
    definition = private_files.op_def(type_)
    allowed = [dtype for attribute in definition.attr for dtype in attribute.allowed_values.list.type]
    dtypes = [tf.as_dtype(code).name for code in allowed or [definition.input_arg[0].type or 1]]
    prefix = next(key for key, dtype in TYPES.items() if dtype in dtypes)
    prefix = "" if type_ == "Complex" else "z" if type_ in ("Angle", "ComplexAbs", "Imag", "Real") else prefix
    if type_ in ("AddN", "AccumulateNV2"):
        shape = {"shape": [None]} if type_ != "AddN" else {}
        return type_, "a a", lambda *terms: getattr(raw, type_)(inputs=terms, **shape)
    special = {"Cast": {"DstT": tf.float64}, "FakeQuantWithMinMaxVars": {"min": 0.0, "max": 1.0}}.get(type_, {})
    if type_.endswith("PerChannel"):
        return plain(type_, "a2", min=[0.0, 0.1], max=[1.0, 2.0])
    return plain(
        type_, " ".join([f"{prefix}:a"] * (len(definition.input_arg) - len(special.keys() - {"DstT"}))), **special
    )


COMMON = [name for name, kind in KINDS.items() if kind in (Kind.ELEMENTWISE, Kind.STEP)]
COMMON = [name for name in COMMON if name not in {case[0] for case in CASES}]


def values_for(spec, sizes, rng):
    prefix, _, letters = spec.rpartition(":")
    shape = [sizes[letter] if letter.isalpha() else int(letter) for letter in letters]
    values = rng.uniform(0.1, 0.9, shape)
    return {"i": 1 + (values > 0.5), "?": values > 0.3}.get(prefix, values).astype(
        tf.as_dtype(TYPES[prefix]).as_numpy_dtype
    )


class Copy:
    """One call of a case, with the tensor and the axis at which its region starts."""

    def __init__(self, type_, function, feeds):
        graph = v1.get_default_graph()
        first = len(graph.get_operations())
        inputs = [tf.identity(feed) for feed in feeds]
        results = tf.nest.flatten(function(*inputs))
        self.op = [op for op in graph.get_operations()[first:] if op.type == type_][-1]
        self.starts = [inputs[0], *self.op.inputs, self.op.outputs[0]]
        self.results = [tf.identity(each) for result in results for each in (result, tf.shape(result))]


def split_each_way(cases, is_static=False, most=None):
    """Return the feeds of each case, the results of its whole op, and those of each way to split that op."""
    rng, built, shapes, starts = np.random.default_rng(0), [], {}, []
    for type_, specs, function in cases:
        feeds = {}
        for spec in specs.split():
            sample = values_for(spec, PLANNED, rng)
            shape = [
                None if c.isalpha() and not is_static else n for c, n in zip(spec.rpartition(":")[2], sample.shape)
            ]
            feed = v1.placeholder(sample.dtype, shape)
            feeds[feed], shapes[feed.name] = spec, sample.shape
        whole = Copy(type_, function, feeds)
        sides = [0, -1] if whole.starts[0].dtype != tf.bool else [-1]
        ways = [(side, axis) for side in sides for axis in range(whole.starts[side].shape.rank or 0)][:most]
        copies = [Copy(type_, function, feeds) for _ in ways]
        starts += [(copy, copy.starts[side], axis) for copy, (side, axis) in zip(copies, ways)]
        built.append((feeds, whole, copies))
    results = [result for copy, _, _ in starts for result in copy.results]
    graph = read(results, results, machine_for("cpu"), shapes)
    view = with_tables(View(graph, machine_for("cpu"), frozenset(graph.nodes)), Wishes())
    terrain, regions, split = Terrain(Schedule.of(view, view.nodes)), {}, []
    for copy, start, axis in starts:
        for seed in (seed for seed in graph.tensors_for([start]) if seed.shape[axis] > 1):
            growth = Growth(terrain, seed, axis, 0, ())
            if graph.by_op[copy.op] in growth.members:
                regions[Priced(view, Sweeper(growth, is_joint=True).region())] = min(2, seed.shape[axis] - 1)
                split.append(copy)
    view = write_regions(view, regions, may_recompute=False)
    assert not {copy.op for copy in split} & {node.op for node in view.nodes}
    apply_plan(v1.get_default_graph(), spell_out(Timeline(Schedule.of(view, view.nodes))), lambda op_of: None)
    return [(feeds, whole, [copy for copy in copies if copy in split]) for feeds, whole, copies in built]


def check(cases, steps, **options):
    with tf.Graph().as_default():
        built, rng = split_each_way(cases, **options), np.random.default_rng(1)
        assert all(copies for _, _, copies in built)
        with v1.Session() as session:
            for sizes in steps:
                feed = {tensor: values_for(spec, sizes, rng) for feeds, _, _ in built for tensor, spec in feeds.items()}
                expected = None
                with contextlib.suppress(*[tf.errors.InvalidArgumentError] if sizes is not PLANNED else []):
                    expected = session.run([whole.results for _, whole, _ in built], feed)
                actual = session.run([[c.results for c in copies] for _, _, copies in built], feed) if expected else []
                for case, ways, results in zip(cases, actual, expected or []):
                    for ours, theirs in (pair for way in ways for pair in zip(way, results)):
                        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), (case[0], sizes)
                        tolerance = 2e-2 if "h:" in case[1] else 1e-5
                        np.testing.assert_allclose(
                            ours * 1.0, theirs * 1.0, tolerance, tolerance, err_msg=f"{case[0]} {sizes}"
                        )


def test_every_rule_has_a_case():
    assert types_with_rules() - {case[0] for case in CASES} == {"Zeros"}  # That is a Fill of the planner's own.


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_an_op_gives_the_same_in_pieces(case):
    # Without images, the kernels for convolutions and pooling fail or leave their results unset.
    is_about_images = "Conv" in case[0] or "Pool" in case[0]
    check([case], STEPS[:3] if is_about_images else STEPS)


def test_ops_of_known_size_give_the_same_in_pieces():
    check(CASES[::4], [PLANNED], is_static=True)


def test_elementwise_ops_give_the_same_in_pieces():
    check([*map(elementwise, COMMON)], [PLANNED], is_static=True, most=1)
