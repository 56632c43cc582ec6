"""Fixtures that tests of every folder use, and the choice of each async test's event loop."""

import asyncio
import gc

import hypothesis
import pytest

from headrace.cli import allocator
from headrace_engine.virtual_time import VirtualTimeLoop

# The engine runs in this process too, so it is set up as the command's is.
allocator.configure()
gc.set_threshold(20_000, 10, 10)

pytest.register_assert_rewrite("support")

from support.receiver import Receiver  # noqa: E402
from support.server import Server  # noqa: E402
from support.shell import Shell  # noqa: E402
from support.world import World  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "virtual_time: run this async test on a loop whose clock jumps over every wait"
    )
    config.addinivalue_line(
        "markers", "long: this test takes half a minute or more, so start it early"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Put the long tests first in each worker's share, so that no worker is left alone with one."""
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    rest, ordered = list(items), []
    for workers_left in range(workers, 0, -1):  # As xdist's worksteal deals them out.
        size = len(rest) // workers_left
        ordered += sorted(rest[:size], key=lambda item: not item.get_closest_marker("long"))
        del rest[:size]
    items[:] = ordered


def pytest_collection_finish():
    gc.freeze()  # Modules and tests last for the whole session.


def pytest_asyncio_loop_factories(item):
    if item.get_closest_marker("virtual_time"):
        return {"virtual_time": VirtualTimeLoop}
    return {"real_time": asyncio.EventLoop}


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()


@pytest.fixture
def set_batch_bytes(monkeypatch):
    """A function that sets how many bytes of a file make a batch."""

    def set_size(size):
        monkeypatch.setattr("headrace_services.formats.byte_source.FIRST_CHUNK_BYTES", size)
        monkeypatch.setattr("headrace_services.formats.byte_source.CHUNK_BYTES", size)
        monkeypatch.setattr("headrace_engine.log.streams.BATCH_BYTES_MAX", size)

    return set_size


@pytest.fixture
def server(shell):
    return Server(shell).start()


@pytest.fixture
def receiver():
    receiver = Receiver()
    yield receiver
    receiver.close()
