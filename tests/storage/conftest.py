import shutil

import pytest

from support.server import Server
from support.shell import Shell
from support.stores import PAYMENTS, fill


@pytest.fixture(scope="session")
def _sample(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("sample"))
    try:
        server = Server(shell).start("--data", "data")
        fill(server, shell.folder / "data", PAYMENTS)
        assert shell("backup", "backup.tar").returncode == 0
        server.stop()
    finally:
        shell.close()
    return shell.folder


@pytest.fixture
def data(shell, _sample):
    """A stopped server's data directory with `PAYMENTS` in it. Its backup.tar lies beside it."""
    shutil.copy(_sample / "backup.tar", shell.folder)
    return shutil.copytree(_sample / "data", shell.folder / "data")
