"""Promises 2 and 9, as checks of a running node against the model and the outside."""

from collections import Counter
from dataclasses import dataclass

from headrace.node.streams import ExpiredError
from support.faults import read_events
from support.operations.documents import ALERT_EVERY, RETAINED, SIDES
from support.operations.outside import now

GOING = ("running", "waiting")
ENDED = ("finished", "cancelled")
_NAMED = ("feed", "tally", "chore")


async def list_runs(node, name=None, states=None):
    """Return runs, oldest first."""
    page = await node.queries.listing(name, None, None, 10_000)
    runs = [run for run in page["runs"] if states is None or run["state"] in states]
    return sorted(runs, key=lambda run: run["started"])


def stream_size(node, stream):
    """Return how many events a stream has ever had, expired ones included."""
    return sum(one["events"] for one in node.streams.listing() if one["name"] == stream)


@dataclass
class Configuration:
    """What only a command can change on a node."""

    declarations: dict
    retentions: dict
    applied: dict
    feed_runs: dict
    """By id, the document of each unfinished run of the endless pipeline."""
    submitted: set
    """The ids of the runs that neither a schedule nor a `<start>` has made."""

    def assert_same_as(self, before):
        assert self.declarations == before.declarations
        assert self.retentions == before.retentions
        assert self.applied == before.applied
        assert self.feed_runs == before.feed_runs
        assert self.submitted <= before.submitted  # Old runs are deleted all the time.


async def configuration(node):
    runs = await list_runs(node)
    unfinished = [run for run in runs if run["name"] == "feed" and run["state"] not in ENDED]
    names = [one["name"] for one in node.documents.listing()]
    return Configuration(
        declarations={name: node.catalog.entry(name) for name in _NAMED},
        retentions=node.catalog.retentions(),
        applied={name: node.documents.find(name) for name in names},
        feed_runs={run["id"]: await node.queries.document(run["id"]) for run in unfinished},
        submitted={run["id"] for run in runs if run["name"] != "tally" and not run["parent"]},
    )


async def check_always(node, model, files):
    """Check what must hold between any two commands."""
    await _check_retention(node, model, "in", list(enumerate(files.written_at["in"])))
    await _check_retention(node, model, "labels", model.labels)
    for stream in "out", "tallied", *SIDES:
        numbers = [event["n"] for event in await read_events(node, stream)]
        if stream == "out" and model.may_skip_lines:
            assert numbers == sorted(set(numbers)), "out has doubled a line"
        else:
            assert numbers == list(range(len(numbers))), f"{stream} has lost or doubled a line"
    await _check_unnamed_sources(node, model)


async def _check_retention(node, model, stream, written):
    """A stream is what was written to it, less a start that was old enough to expire.

    `written` has the number of each event, and a time before which it cannot have been stored.
    """
    numbers = [n for n, _ in written]
    size, kept = await _read_at_one_moment(node, stream)
    expired = numbers.index(kept[0]) if kept else size
    assert size <= len(written), f"{stream} has doubled an event"
    assert kept == numbers[expired : expired + len(kept)], f"{stream} has lost or doubled an event"
    for n, written_at in written[model.expired[stream] : expired]:
        age_s = now() - written_at
        assert age_s >= model.shortest_s[stream], f"event {n} of {stream} has expired too soon"
    model.expired[stream] = expired
    model.shortest_s[stream] = model.retention_s[stream]


async def _read_at_one_moment(node, stream):
    """Return a stream's size and its events' numbers, once two readings agree.

    A reader holds nothing back, so a reading breaks off if retention overtakes it.
    """
    earlier = None
    while True:
        try:
            numbers = [event["n"] for event in await read_events(node, stream)]
        except ExpiredError:
            continue
        reading = stream_size(node, stream), numbers
        if reading == earlier:
            return reading
        earlier = reading


async def _check_unnamed_sources(node, model):
    """An unnamed document's source lasts as long as its run, and ends with its last run."""
    alive = {}
    for run in await list_runs(node, "document"):
        if run["state"] not in ENDED:
            alive[run["id"]] = (await node.run(run["id"]))["variables"]["side"]
    connected = {one["stream"] for one in node.streams.connectors.listing()}
    for side in SIDES:
        if model.side_runs[side] in alive:
            assert side in connected
        if side not in alive.values():
            assert side not in connected


async def check_at_rest(node, model, files, repeatable):
    """Check what must hold once all work is done.

    `repeatable` counts, for each line, the deliveries to the sink that a restore has undone.
    """
    lines = range(files.count("in"))
    copied = [event["n"] for event in await read_events(node, "out")]
    assert model.may_skip_lines or copied == list(lines), "out lacks lines"
    assert stream_size(node, "tallied") == len(lines), "tallied lacks lines"
    for side in SIDES:
        assert stream_size(node, side) == files.count(side), f"{side} lacks lines"
    assert Counter(copied) <= files.delivered() <= Counter(copied) + repeatable
    if any(files.delivered()[n] > 1 for n in copied):
        assert node.engine.incidents.named("headrace.sink-repeat"), "the sink repeats in silence"

    labelled = {n for n, _ in model.labels}
    for row in await read_events(node, "tallied"):
        if row["n"] in labelled:
            assert (row.get("found") or {}).get("label") == -row["n"], f"{row} lacks its label"

    alerts = await read_events(node, "alerts")
    fired = [
        one["key"]["n"] for one in alerts if (one["name"], one["state"]) == ("round", "firing")
    ]
    assert fired == [n for n in copied if n % ALERT_EVERY == 0]
    assert await read_events(node, "dead_letters") == []

    for stream in RETAINED:
        if model.retention_s[stream] < 60:
            assert await read_events(node, stream) == [], f"something holds on to {stream}"
