"""``model.fit`` in less memory. With --replicas 2, under MirroredStrategy on two logical CPUs.

python examples/keras_fit.py [--replicas 2]
"""

import argparse

from gradcheckpoint import measure

measure.enable_statistics()

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

from gradcheckpoint.hosts.keras import enable  # noqa: E402


def mirrored_cpus(count):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
    return tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(count)])


def build():
    model = keras.Sequential([keras.Input((64,))])
    for _ in range(10):
        model.add(keras.layers.Dense(64))
        model.add(keras.layers.BatchNormalization())
        model.add(keras.layers.Activation("tanh"))
        model.add(keras.layers.Dropout(0.1))
    model.compile("sgd", "mse")
    return model


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--replicas", type=int, default=1)
    replicas = parser.parse_args().replicas
    strategy = mirrored_cpus(replicas) if replicas > 1 else tf.distribute.get_strategy()
    with strategy.scope():
        model = build()
    x = tf.random.normal([4096, 64])
    batches = tf.data.Dataset.from_tensors((x, x))

    def peak():
        device = "CPU:0" if replicas > 1 else None
        return measure.peak_bytes(lambda: model.fit(batches, shuffle=False, verbose=0), device=device) / 2**20

    print(f"plain: {peak():.0f} MiB")
    reports = enable(model, memory="auto")
    print(f"enabled: {peak():.0f} MiB")
    print(reports[-1])


if __name__ == "__main__":
    main()
