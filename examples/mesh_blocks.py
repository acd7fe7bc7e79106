"""Train a Mesh TensorFlow model on two devices: plain, with ``mtf.recompute_grad``, and rewritten after lowering.

    pip install mesh-tensorflow==0.1.21
    python examples/mesh_blocks.py

The blocks share a parameter, return an auxiliary loss, and may use dropout. The devices are two logical CPUs, which
share an allocator, so a peak is that of both together.
"""

import functools
import random
import sys

import numpy as np

import gradcheckpoint
from gradcheckpoint import measure

measure.enable_statistics()

import tensorflow.compat.v1 as tf  # noqa: E402
from legacy_packages import import_mesh  # noqa: E402

mtf = import_mesh()


def model(mesh, blocks, rows, dropout, recompute):
    batch, width, hidden = mtf.Dimension("batch", rows), mtf.Dimension("width", 64), mtf.Dimension("hidden", 256)

    def variable(name, shape, stddev, **kwargs):
        return mtf.get_variable(mesh, name, shape, initializer=tf.random_normal_initializer(0.0, stddev), **kwargs)

    def block(up, down, h):
        inner = mtf.gelu(mtf.einsum([h, up], [batch, hidden]) + shared_bias)
        inner = mtf.dropout(inner, is_training=True, rate=dropout)
        return h + mtf.einsum([inner, down], [batch, width]), 0.01 * mtf.reduce_mean(mtf.square(inner))

    h, shared_bias, losses = variable("data", [batch, width], 1.0, trainable=False), variable("bias", [hidden], 0.1), []
    for index in range(blocks):
        up, down = variable(f"up{index}", [width, hidden], 0.1), variable(f"down{index}", [hidden, width], 0.02)
        apply = functools.partial(block, up, down)
        h, auxiliary = mtf.recompute_grad(apply, [h]) if recompute else apply(h)
        losses.append(auxiliary)
    return mtf.add_n([*losses, mtf.reduce_mean(mtf.square(h))])


def train(tool, split, dropout, blocks=12, rows=4096, steps=4):
    """Train with the dimension ``split`` over two devices. Return the losses and a step's peak."""
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        random.seed(0)  # Mesh TensorFlow seeds its draws from here
        graph = mtf.Graph()
        mesh = mtf.Mesh(graph, "mesh")
        loss = model(mesh, blocks, rows, dropout, recompute=tool == "mtf.recompute_grad")
        gradients = mtf.gradients([loss], [variable.outputs[0] for variable in graph.trainable_variables])
        updates = mtf.optimize.SgdOptimizer(0.1).apply_grads(gradients, graph.trainable_variables)

        placement = mtf.placement_mesh_impl.PlacementMeshImpl("all:2", f"{split}:all", ["CPU:0", "CPU:1"])
        lowering = mtf.Lowering(graph, {mesh: placement})
        tf_loss = lowering.export_to_tf_tensor(loss)
        train_op = tf.group([lowering.lowered_operation(update) for update in updates])
        if tool == "gradcheckpoint":
            gradcheckpoint.rewrite(tf_loss, train_op, memory="auto")

        copy_masters = lowering.copy_masters_to_slices()
        with tf.Session(config=tf.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(tf.global_variables_initializer())
            session.run(copy_masters)
            losses = []

            def step():
                losses.append(session.run([tf_loss, train_op])[0])

            return losses, measure.peak_bytes(step, device="CPU:0", repeats=steps - 1)


def main():
    tf.logging.set_verbosity(tf.logging.ERROR)
    for split in ("batch", "hidden"):
        for dropout in (0.0, 0.1):
            print(f"split by {split}, dropout {dropout}")
            results = {tool: train(tool, split, dropout) for tool in ("plain", "mtf.recompute_grad", "gradcheckpoint")}
            for tool, (losses, peak) in results.items():
                print(f"  {tool:18} peak {peak / 2**20:6.1f} MiB, losses", *np.round(losses, 5), flush=True)
            if not np.allclose(results["gradcheckpoint"][0], results["plain"][0], rtol=1e-4):
                sys.exit("The losses differ.")


if __name__ == "__main__":
    main()
