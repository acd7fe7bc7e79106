import os
import subprocess
import sys

import pytest
import tensorflow as tf

from gradcheckpoint import measure

MIB = 2**20


@pytest.mark.allocator
def test_peak_counts_what_a_step_allocates_and_not_what_is_resident():
    with tf.Graph().as_default():
        resident = tf.Variable(tf.zeros([8 * MIB // 4]))
        total = tf.reduce_sum(tf.random.uniform([4 * MIB // 4])) + resident[0]
        with tf.compat.v1.Session() as session:
            session.run(resident.initializer)
            peak = measure.peak_bytes(lambda: session.run(total), device="CPU:0")
    assert 4 * MIB <= peak < 4.1 * MIB


@pytest.mark.allocator
def test_peak_is_the_highest_run_after_the_warm_up():
    sizes = iter([64, 1, 8, 1])
    with tf.device("CPU:0"):
        peak = measure.peak_bytes(lambda: tf.random.uniform([next(sizes) * MIB // 4]), device="CPU:0")
    assert 8 * MIB <= peak < 8.1 * MIB


def test_steps_run_in_turns_and_the_least_time_counts(monkeypatch):
    order, clock = [], [0.0]
    monkeypatch.setattr(measure.time, "perf_counter", lambda: clock[0])

    def step(name, durations):
        def run():
            order.append(name)
            clock[0] += durations.pop(0)

        return run

    assert measure.step_seconds([step("a", [1, 5, 3]), step("b", [9, 2, 4])], repeats=2) == [3, 2]
    assert "".join(order) == "ababab"


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="repeats"):
        measure.step_seconds([], repeats=0)
    with pytest.raises(ValueError, match="GPU:99"):
        measure.peak_bytes(lambda: None, device="GPU:99")


def test_missing_statistics_say_how_to_turn_them_on():
    code = "from gradcheckpoint import measure; measure.peak_bytes(print, device='CPU:0')"
    without = {"TF_CPU_ALLOCATOR_USE_BFC": "false", "TF_ENABLE_ONEDNN_OPTS": "0"}  # oneDNN's allocator always has them
    environment = {**os.environ, **without, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "CheckpointError" in result.stderr
    assert "enable_statistics()" in result.stderr
