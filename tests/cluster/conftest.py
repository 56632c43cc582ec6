import pytest

from support.brokers import Minio, Postgres


@pytest.fixture
def postgres():
    daemon = Postgres()
    yield daemon
    daemon.close()


@pytest.fixture
def minio(shell):
    daemon = Minio()
    shell.env |= daemon.env
    yield daemon
    daemon.close()
