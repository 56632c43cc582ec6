import pytest

from support.brokers import Postgres


@pytest.fixture
def postgres():
    daemon = Postgres()
    yield daemon
    daemon.close()
