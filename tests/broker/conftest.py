import os

import pytest

from support.scripted import ScriptedServer


@pytest.fixture
def scripted(monkeypatch):
    """Starts a `ScriptedServer`. No proxy is set."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    servers = []

    def start(*replies, **options):
        servers.append(ScriptedServer(*replies, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()
