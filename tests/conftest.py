import collections
import gc
import itertools
import os

import pytest

# Both are read when TensorFlow loads. The default CPU allocator keeps no statistics.
os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

pytest_plugins = ["pytester", "tests.dependencies", "tests.fresh_process"]

# The files that take seconds, not minutes. The tests of all others are marked slow, as are those of the allocator.
QUICK = """analyses api atomic hooks later_updates layout measure moves network_config op_table options passes planner
    report"""


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, metavar="N", help="of a test's cases, run the first and each Nth")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    numbers = collections.defaultdict(itertools.count)
    items[:] = [item for item in items if next(numbers[item.nodeid.partition("[")[0]]) % config.option.every == 0]
    for item in items:
        if item.path.stem.removeprefix("test_") not in QUICK.split() or item.get_closest_marker("allocator"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks through all of TensorFlow's modules.
    gc.set_threshold(20_000)
