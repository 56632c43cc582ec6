"""The simulated operator, who gives a server random commands and checks its answers."""

import asyncio
import json
from contextlib import suppress
from functools import partial
from itertools import count

from headrace.api.declare import Call
from headrace.api.routes.backup import backup as backup_route
from headrace.node.errors import NoRoomError
from headrace_broker.memory.transfers import MemoryShortError
from headrace_engine.crashes.guard import CRASH_LOOP
from headrace_engine.runtime.scheduler import UnknownError
from headrace_engine.workflow.lifecycle import ConflictError
from support.faults import set_disk_low
from support.operations import documents
from support.operations.documents import RETAINED, SIDES
from support.operations.invariants import ENDED, GOING, configuration, list_runs
from support.operations.outside import now

_RETENTIONS_S = [2, 10, 40, 86_400]
HUGE_SIZE = 400_000_000
_RUN_WEIGHTS = {"feed": 3, "tally": 2, "chore": 2}


async def back_up(node, file):
    """Write a backup, with the handler of the route that `headrace backup` calls."""
    call = Call(**dict.fromkeys(Call._fields) | {"node": node})
    file.write_bytes(b"".join([part async for part in backup_route(call)]))


class Operator:
    """Gives one command at a time, never with `force`, and keeps the model up to date.

    A crash can leave the outcome of a command unknown. If the model depends on that outcome, the
    operator repeats the command after the restart, as a deployment script would.
    """

    def __init__(self, rng, files, model, seen):
        self._rng = rng
        self._files = files
        self.model = model
        self._seen = seen
        """Counts what has happened, so that the test can tell that it has tested something."""
        self._feed_start = rng.choice(["oldest", "last-run", "last-run"])
        self._serial = count()
        self._unanswered = None
        self._setup = [
            partial(self._submit, documents.chore(dict.fromkeys(RETAINED, 2)), (), "first"),
            partial(self._publish, "jobs", [{"job": 1}, {"job": 2}], "jobs"),
            partial(self._apply, self._draw_version("feed", shortest_s=10), RETAINED),
            partial(self._apply, self._draw_version("tally", shortest_s=2), RETAINED),
            *(partial(self._submit_unnamed, side, side) for side in SIDES),
        ]

    async def catch_up(self, node):
        """After a start, do what a crash has cut short: the first deployment, or a command."""
        while self._setup:
            await self._setup[0](node)
            del self._setup[0]
        if self._unanswered:
            self._seen["repeated after a crash"] += 1
            await self._insist(node, self._unanswered)

    def go_back_to(self, model):
        """After a restore, forget all commands since the backup."""
        self.model = model
        self._unanswered = None

    async def give_any_command(self, node):
        weights = {
            self.write_lines: 6,
            self.apply: 5,
            self.apply_again: 2,
            self.reset: 2,
            self.submit_duplicate: 2,
            self.submit_chore: 3,
            self.submit_unnamed: 1,
            self.rerun: 5,
            self.stop_and_rerun_feed: 1,
            self.move_run: 8,
            self.fill_or_free_disk: 1,
            self.publish_sizes: 0.3,
        }
        (command,) = self._rng.choices(list(weights), list(weights.values()))
        await command(node)

    async def cancel_chores(self, node):
        """Cancel each run that may hold an instance."""
        for run in await list_runs(node, states=GOING):
            if run["name"].startswith("chore"):
                await self._send(node, "cancel", partial(node.command, run["id"], "cancel"))

    async def put_all_to_work(self, node):
        """Leave nothing stopped, and have the endless pipeline and all sources at work."""
        with suppress(UnknownError):
            await node.alerts.resolve(CRASH_LOOP)
        for run in await list_runs(node):
            if run["state"] in ("stopping", "stopped", "failed"):
                with suppress(ConflictError):
                    await node.run(run["id"], 10)
                    await node.command(run["id"], "resume")
        for name in "feed", "greedy":
            for run in await list_runs(node, name, ("stopped",)):
                await node.command(run["id"], "cancel")  # Another run has taken its place.
        if self.model.sizes:
            await self._apply(documents.greedy(next(self._serial)), (), node)
        await self._apply(self._draw_version("feed"), RETAINED, node)
        for side in SIDES:
            runs = {run["id"]: run["state"] for run in await list_runs(node, "document")}
            if runs.get(self.model.side_runs[side]) not in GOING:
                await self._submit_unnamed(side, self._new_key(), node)
        for _ in range(10):
            await self.write_lines(node)

    # The commands that are drawn.

    async def write_lines(self, node):
        """Publish labels for some new lines, and then write those lines."""
        lines = self._rng.randint(1, 6)
        first = max([self._files.count("in"), *(n + 1 for n, _ in self.model.labels)])
        numbers = range(first, first + lines)
        with suppress(NoRoomError):
            await self._insist(node, partial(self._label, numbers, now(), self._new_key()))
        self._files.append("in", numbers.stop - self._files.count("in"))
        self._files.append(self._rng.choice(SIDES), lines)

    async def apply(self, node):
        version = self._draw_version(self._rng.choice(["feed", "tally"]))
        await self._try_and_apply(node, version)

    async def apply_again(self, node):
        await self._try_and_apply(node, self.model.applied[self._rng.choice(["feed", "tally"])])

    async def reset(self, node):
        version = self.model.applied[self._rng.choice(["feed", "feed", "tally"])]
        reset = [self._rng.choice(["copy", "copy", "slow"])]
        # A reset that was stored would be refused the second time, so the repeat is without it.
        self._unanswered = partial(self._apply, version, RETAINED)
        await self._apply(version, RETAINED, node, reset)
        self._unanswered = None

    async def submit_duplicate(self, node):
        version = self.model.applied["feed"]
        await self._insist(node, partial(self._submit, version, RETAINED, self._new_key()))

    async def submit_chore(self, node):
        version = documents.chore(self._draw_retentions(RETAINED))
        shorten = self._draw_shorten()
        await self._insist(node, partial(self._submit, version, shorten, self._new_key()))

    async def submit_unnamed(self, node):
        side = self._rng.choice(SIDES)
        await self._insist(node, partial(self._submit_unnamed, side, self._new_key()))

    async def rerun(self, node):
        run = self._draw_run(await list_runs(node, states=(*ENDED, "stopped", "failed")))
        if run:
            await self._rerun(node, run)

    async def stop_and_rerun_feed(self, node):
        """The second rerun is a duplicate of the first."""
        for run in await list_runs(node, "feed", GOING):
            await self._send(node, "stop", partial(node.command, run["id"], "stop"))
            await node.run(run["id"], 10)
            await self._rerun(node, run)
            await self._rerun(node, run)

    async def move_run(self, node):
        event = self._rng.choice(["stop", "resume", "resume", "cancel", "cancel"])
        states = {"stop": GOING, "resume": ("stopped", "failed"), "cancel": (*GOING, "stopped")}
        run = self._draw_run(await list_runs(node, states=states[event]))
        if run is None:
            return
        if event == "cancel" and run["name"] == "feed" and self._feed_start == "oldest":
            self.model.may_skip_lines = True
        if await self._send(node, event, partial(node.command, run["id"], event)):
            self._seen[f"{event} of {run['name']}"] += 1

    async def fill_or_free_disk(self, node):
        set_disk_low(node, self._rng.random() < 0.5)

    async def publish_sizes(self, node):
        """Publish a row that overruns an expression between two that do not."""
        await self._insist(node, partial(self._apply, documents.greedy(next(self._serial)), ()))
        with suppress(NoRoomError):
            await self._insist(node, partial(self._size, [1, HUGE_SIZE, 2], self._new_key()))

    async def resume_isolated(self, node):
        """Resume some runs that are stopped for killing the process. The rest go on by themselves."""
        for incident in node.engine.incidents.named(CRASH_LOOP):
            self._seen[f"isolated: {incident.key.get('way', 'run')}"] += 1
            if "run" in incident.key and self._rng.random() < 0.2:
                resume = partial(node.command, incident.key["run"], "resume")
                self._seen["resume of isolated"] += bool(await self._send(node, "resume", resume))

    # Drawing.

    def _draw_version(self, name, shortest_s=0):
        edition = next(self._serial)
        if name == "feed":
            retain_s = self._draw_retentions(["in"], shortest_s)
            return documents.feed(edition, retain_s, self._feed_start)
        return documents.tally(edition, self._draw_retentions(["labels"], shortest_s))

    def _draw_retentions(self, streams, shortest_s=0):
        spans_s = [span_s for span_s in _RETENTIONS_S if span_s >= shortest_s]
        given = [stream for stream in streams if self._rng.random() < 0.85]
        return {stream: self._rng.choice(spans_s) for stream in given}

    def _draw_shorten(self):
        return [stream for stream in RETAINED if self._rng.random() < 0.6]

    def _draw_run(self, runs):
        """Draw a document first, so that the many scheduled runs do not crowd out the others."""
        if not runs:
            return None
        names = sorted({run["name"] for run in runs})
        (name,) = self._rng.choices(names, [_RUN_WEIGHTS.get(name, 1) for name in names])
        return self._rng.choice([run for run in runs if run["name"] == name])

    def _new_key(self):
        return str(next(self._serial))

    # Sending, and checking the answers.

    async def _insist(self, node, command):
        """Give a command, and remember it for `catch_up` until an answer has come."""
        self._unanswered = command
        try:
            await command(node)
        except NoRoomError:
            self._unanswered = None
            raise
        self._unanswered = None

    async def _send(self, node, kind, request):
        """Return the answer to a request, or None if it is refused, which must change nothing."""
        before = await configuration(node)
        try:
            return await self._until_admitted(request)
        except UnknownError:
            return None  # The run has just been deleted.
        except ConflictError as refusal:
            self._seen[f"{kind} refused: {getattr(refusal, 'code', 'conflict')}"] += 1
            (await configuration(node)).assert_same_as(before)
            return None

    async def _until_admitted(self, request):
        """Repeat a request for as long as it is refused because memory is short."""
        while True:
            try:
                return await request()
            except MemoryShortError:
                self._seen["refused for memory"] += 1
                await asyncio.sleep(1)

    async def _declare(self, node, kind, version, shorten, request):
        """Send a request that brings a document. It may shorten only the streams that it names."""
        is_first = (
            not self.model.declared
        )  # Its streams are empty, and no other document uses them.
        shortened = set() if is_first else self.model.shortened_by(version)
        is_allowed = shortened <= set(shorten)
        if is_allowed:
            self.model.permit(version)
        answer = await self._send(node, kind, request)
        if answer:
            assert is_allowed, f"{kind} has shortened {shortened}, and named only {shorten}"
            self._seen["shortened"] += len(shortened)
            self.model.declare(version)
        return answer

    async def _try_and_apply(self, node, version):
        """Make a dry run, and mostly go on to the real command, which must do as that has said."""
        shorten = self._draw_shorten()
        before = await configuration(node)
        preview = await node.apply(version.name, version.text, shorten=shorten, dry_run=True)
        (await configuration(node)).assert_same_as(before)
        self._seen[f"dry run: {preview['action']}"] += 1
        shortened = self.model.shortened_by(version)
        assert {one["stream"] for one in preview["shortened"]} == shortened
        if preview["action"] == "unchanged":
            assert self.model.is_in_force(version)
        if self._rng.random() < 0.2:
            return
        is_in_force = self.model.is_in_force(version)
        self._unanswered = partial(self._apply, version, shorten)
        action = await self._apply(version, shorten, node)
        self._unanswered = None
        assert action == preview["action"]
        assert is_in_force or action != "unchanged"

    async def _apply(self, version, shorten, node, reset=()):
        request = partial(node.apply, version.name, version.text, shorten=shorten, reset=reset)
        kind = "reset" if reset else "apply"
        answer = await self._declare(node, kind, version, shorten, request)
        if answer is None:
            return "refused"
        self.model.applied[version.name] = version
        self._seen[f"{kind}: {answer['action']}"] += 1
        return answer["action"]

    async def _rerun(self, node, run):
        if await self._send(node, "rerun", partial(node.rerun, run["id"])):
            self._seen[f"rerun of {run['name']}"] += 1

    async def _submit(self, version, shorten, key, node):
        request = partial(node.submit, version.text, shorten=shorten, key=key)
        await self._declare(node, "submit", version, shorten, request)

    async def _submit_unnamed(self, side, key, node):
        run = await self._until_admitted(partial(node.submit, documents.unnamed(side), key=key))
        self.model.side_runs[side] = run["id"]

    async def _label(self, numbers, published_at, key, node):
        await self._publish("labels", [{"n": n, "label": -n} for n in numbers], key, node)
        self.model.labels += [(n, published_at) for n in numbers]

    async def _size(self, sizes, key, node):
        first = len(self.model.sizes)
        events = [{"n": n, "size": size} for n, size in enumerate(sizes, first)]
        await self._publish("sizes", events, key, node)
        self.model.sizes += sizes

    async def _publish(self, stream, events, key, node):
        await node.streams.publish(stream, "\n".join(map(json.dumps, events)).encode(), key=key)
