"""Train a residual network with dropout twice, plain and under recompute_grad: the same losses in less memory."""

from gradcheckpoint import measure

measure.enable_statistics()

import tensorflow as tf  # noqa: E402

import gradcheckpoint  # noqa: E402

DEPTH, WIDTH, BATCH = 12, 32, 2048


def block(h, weights, mask, *, seed, training):
    inner = tf.nn.gelu(h @ weights["up"], approximate=True)
    if training:
        inner = gradcheckpoint.stateless_dropout(inner, 0.1, seed)
    return h + (inner @ weights["down"]) * tf.cast(mask, h.dtype)


def train(block):
    def matrix(rows, columns, number):
        return tf.Variable(tf.random.stateless_normal([rows, columns], [0, number], stddev=0.3 * rows**-0.5))

    layers = [{"up": matrix(WIDTH, 4 * WIDTH, n), "down": matrix(4 * WIDTH, WIDTH, -n - 1)} for n in range(DEPTH)]
    variables = tf.nest.flatten(layers)
    inputs = tf.random.stateless_normal([BATCH, WIDTH], [1, 0])
    mask = tf.range(BATCH)[:, None] % 10 > 0

    @tf.function
    def step(x, number):
        with tf.GradientTape() as tape:
            h = x
            for depth, weights in enumerate(layers):
                h = block(h, weights, mask, seed=[number, depth], training=True)
            loss = tf.reduce_mean(tf.square(h - tf.sin(x)))
        for variable, gradient in zip(variables, tape.gradient(loss, variables)):
            variable.assign_sub(0.2 * gradient)
        return loss

    losses = [float(step(inputs, tf.constant(number))) for number in range(5)]
    return losses, measure.peak_bytes(lambda: step(inputs, tf.constant(0)))


def main():
    results = {"plain": train(block), "recomputed": train(gradcheckpoint.recompute_grad(block))}
    for name, (losses, peak) in results.items():
        print(f"{name:<10}  losses {' '.join(f'{loss:.5f}' for loss in losses)}  peak {peak / 2**20:.1f} MiB")
    return results


if __name__ == "__main__":
    main()
