import os

import pytest

# Both are read when TensorFlow loads. The default CPU allocator keeps no statistics.
os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


@pytest.fixture
def no_holes():
    """Fill the holes that earlier tests left in the allocator's memory.

    It hands out the smallest hole that fits, and counts all of it if that is less than twice the size asked for.
    """
    import tensorflow as tf

    plugs = [tf.raw_ops.Empty(shape=[2**14], dtype=tf.float32) for _ in range(4096)]  # never written to
    yield
    plugs.clear()
