"""A pytest plugin: a test that is marked ``allocator`` runs in a fresh process, and no other may read the allocator.

The allocator hands out the smallest free block that fits, and counts all of it if that is less than twice the size
asked for. So in a shared process a peak depends on the holes that earlier tests left.

Each process is forked from one that has imported TensorFlow and has never run an op, which saves seconds a test. To
stop in a debugger, pass ``--in-this-process`` and select one test.
"""

import concurrent.futures
import contextlib
import io
import multiprocessing
import sys

import pytest

IN_THIS_PROCESS = "--in-this-process"


def pytest_addoption(parser):
    parser.addoption(IN_THIS_PROCESS, action="store_true", help="start no fresh process for tests of the allocator")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption(IN_THIS_PROCESS):
        return
    for index, item in enumerate(items):
        if item.get_closest_marker("allocator"):
            items[index] = FreshProcess.from_parent(item.parent, name=item.name, test=item)


@pytest.fixture(scope="session", autouse=True)
def _guard_the_allocator(pytestconfig):
    def refuse(device):
        pytest.fail(f"This test reads the allocator of {device}, so it needs @pytest.mark.allocator.")

    tensorflow = sys.modules.get("tensorflow")
    with pytest.MonkeyPatch.context() as patch:
        if tensorflow and not pytestconfig.getoption(IN_THIS_PROCESS):
            patch.setattr(tensorflow.config.experimental, "get_memory_info", refuse)
        yield


class FreshProcess(pytest.Item):
    """Stands in for a test, whose fixtures are set up only in the fresh process."""

    def __init__(self, *, test, **arguments):
        super().__init__(**arguments)
        self.test = test
        self.own_markers = [marker for marker in test.own_markers if marker.name in ("skip", "skipif")]

    def reportinfo(self):
        return self.test.reportinfo()

    def runtest(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pytest", "tensorflow"])
        address = f"{self.path}::{self.nodeid.partition('::')[2]}"
        with concurrent.futures.ProcessPoolExecutor(1, context) as process:
            status, skips, output = process.submit(_run, address).result()
        if status != pytest.ExitCode.OK:
            pytest.fail(output, pytrace=False)
        if skips:
            pytest.skip(skips[0])


def _run(address):
    """Run one test, and return pytest's exit status, the reasons for any skip, and what pytest printed."""
    skips = []

    class Listener:
        def pytest_runtest_logreport(self, report):
            if report.skipped:
                skips.append(report.wasxfail if hasattr(report, "wasxfail") else report.longrepr[2])

    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main([address, IN_THIS_PROCESS, "-q", "-p", "no:cacheprovider"], plugins=[Listener()])
    return status, skips, output.getvalue()
