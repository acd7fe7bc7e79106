import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from example_modules import import_example

import gradcheckpoint

example = import_example("mesh_blocks", needs="mesh_tensorflow")
mtf = example.mtf


@pytest.mark.allocator
@pytest.mark.parametrize(("split", "dropout"), [("batch", 0.0), ("hidden", 0.1)])
def test_auto_trains_to_the_same_losses_in_less_memory_than_the_hosts_own_tool(split, dropout):
    def train(tool):
        return example.train(tool, split, dropout, blocks=6, rows=1024, steps=3)

    plain, _ = train("plain")
    _, their_peak = train("mtf.recompute_grad")
    ours, peak = train("gradcheckpoint")
    assert plain[-1] < plain[0]
    np.testing.assert_allclose(ours, plain, rtol=1e-5)
    assert peak < their_peak


def test_known_values():
    with tf.Graph().as_default():
        graph = mtf.Graph()
        mesh, shape = mtf.Mesh(graph, "mesh"), mtf.Shape([mtf.Dimension("n", 2)])
        inputs = tf.placeholder(tf.float32, [2]), tf.placeholder(tf.float32, [2])
        x, dy = (mtf.import_tf_tensor(mesh, tensor, shape) for tensor in inputs)
        y = x * x + x
        [dx] = mtf.gradients([y], [x], [dy])
        placement = mtf.placement_mesh_impl.PlacementMeshImpl("all:2", "n:all", ["CPU:0", "CPU:1"])
        y, dx = map(mtf.Lowering(graph, {mesh: placement}).export_to_tf_tensor, (y, dx))
        gradcheckpoint.rewrite(y, dx, memory="min")
        with tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
            np.testing.assert_equal(session.run([y, dx], dict(zip(inputs, [[5, 10], [2, 3]]))), [[30, 110], [22, 63]])
