"""Lets a test say how much memory the process uses."""

import asyncio
from types import SimpleNamespace

from headrace_broker.memory import budget, usage

MIB = 2**20


class Gauge:
    """Stands in for the measurements of a budget of 1,024 MiB, and follows virtual time."""

    def __init__(self, monkeypatch):
        self.used_mib = 0
        monkeypatch.setattr(usage, "own_bytes", lambda: self.used_mib * MIB)
        monkeypatch.setattr(usage, "worker_bytes", lambda: 0)
        clock = SimpleNamespace(monotonic=lambda: asyncio.get_running_loop().time())
        monkeypatch.setattr(budget, "time", clock)

    async def set(self, used_mib):
        """Change the reading, and wait until the last one is out of date."""
        self.used_mib = used_mib
        await asyncio.sleep(0.03)
