"""What lies outside the simulated server. Neither a crash nor a restore turns it back."""

import asyncio
import json
from collections import Counter

from headrace_broker.calls import Endpoint
from headrace_broker.endpoint_state import EndpointState
from support.operations.documents import SIDES
from support.world import EPOCH, read_lines

FOLLOWED = ("in", *SIDES)


def now():
    return EPOCH + asyncio.get_running_loop().time()


class Files:
    """The followed files, the sink's file, and the headrace.toml that names them.

    Line n of a followed file is {"n": n}, so it should become the event at offset n.
    """

    def __init__(self, folder):
        self._folder = folder
        self.written_at = {name: [] for name in FOLLOWED}
        """By file, when each line was written."""
        self.config = folder / "headrace.toml"
        names = *FOLLOWED, "out"
        self.config.write_text("".join(f'connectors.{n}.url = "{n}.jsonl"\n' for n in names))
        for name in FOLLOWED:
            (folder / f"{name}.jsonl").touch()

    def count(self, name):
        return len(self.written_at[name])

    def append(self, name, lines):
        with (self._folder / f"{name}.jsonl").open("a") as file:
            for _ in range(lines):
                file.write(json.dumps({"n": self.count(name)}) + "\n")
                self.written_at[name].append(now())

    def delivered(self):
        """Return how often each line is in the sink's file."""
        path = self._folder / "out.jsonl"
        return Counter(row["n"] for row in read_lines(path)) if path.exists() else Counter()


class Service(Endpoint):
    """A slow service that passes rows on, and makes and destroys instances."""

    address = "test://service"

    def __init__(self, delay_s):
        """`delay_s` is called with a request's verb, and returns how long its answer takes."""
        self._delay_s = delay_s
        self.instances = set()
        """The handles of the instances that are alive."""

    def register(self, node):
        node.engine.broker.registry.add("s", EndpointState("s-0", self))

    async def send(self, request, instance):
        if request.verb == "create":
            handle = f"{self.address}/{request.key}"
            self.instances.add(handle)
            await asyncio.sleep(self._delay_s("create"))
            return handle
        await asyncio.sleep(self._delay_s(request.verb))
        if request.verb == "destroy":
            self.instances.discard(instance)
            return None
        return json.loads(await request.rows.json())
