"""Many rules on one stream, and rules over fields that come, go and change type."""

import random

import pytest

from headrace_engine.rows.tables import table_of
from headrace_services.diagnosis.fields import find_missing
from support.alerting import SystemClock, publish
from support.world import World, activity, document

START_S = 1_772_323_200


def pipeline(stages, number=0):
    return f'<pipeline activityID="p{number}" from="in">{stages}</pipeline>'


def rule(limit):
    return (
        f'<alert activityID="r{limit}" name="r{limit}" when="v > {limit}" by="k" time="t"'
        f' message="{{k}} is over {limit}"/>'
    )


def expected_events(rows, limit):
    newest = {}
    firing = set()
    for row in rows:
        key, value = row.get("k"), row.get("v")
        if row["t"] < newest.get(key, 0):
            continue
        newest[key] = row["t"]
        if value is not None and (float(value) > limit) != (key in firing):
            firing ^= {key}
            yield row["n"], key, "firing" if key in firing else "resolved"


def assert_as_expected(alerts, rows, limits):
    for limit in limits:
        own = [alert for alert in alerts if alert["name"] == f"r{limit}"]
        found = [(alert["row"]["n"], alert["key"]["k"], alert["state"]) for alert in own]
        assert found == list(expected_events(rows, limit))
        assert all(alert["message"].endswith(f" is over {limit}") for alert in own)
        ids = {}
        for alert in own:
            if alert["state"] == "firing":
                ids[alert["key"]["k"]] = alert["id"]
            else:
                assert ids.pop(alert["key"]["k"]) == alert["id"]
    firings = [alert["id"] for alert in alerts if alert["state"] == "firing"]
    assert len(set(firings)) == len(firings)


@pytest.mark.parametrize("are_apart", [False, True])
def test_each_of_many_rules_fires_as_it_would_alone(tmp_path, set_batch_bytes, are_apart):
    """The lowest limit has thousands of keys firing at once, and the others a few. All then resolve."""
    chance = random.Random(1)
    rows = [
        {
            "n": n,
            "k": f"k{chance.randrange(3000)}",
            "t": START_S + n - chance.randrange(300),
            "v": chance.randrange(1000),
        }
        for n in range(15_000)
    ]
    rows += [{"n": -n, "k": f"k{n}", "t": START_S + 15_000, "v": 0} for n in range(3000)]
    rows += [{"n": n, "k": "k1", "t": START_S + 15_001, "v": 999 * (n % 2)} for n in range(9)]
    limits = [990, 991, 600, *range(992, 999)]
    set_batch_bytes(270_000)
    world = World(tmp_path)
    world.feed("in", rows)
    rules = list(map(rule, limits))
    groups = rules if are_apart else ["".join(rules)]
    pipelines = "".join(pipeline(stages, number) for number, stages in enumerate(groups))
    text = f"<parallel>{pipelines}</parallel>"
    run = world.run_crashing(document(text), [4, 4])
    assert_as_expected(world.rows("alerts"), rows, limits)
    (too_old,) = {activity(run, f"r{limit}")["too_old"] for limit in limits}
    assert too_old > 0


@pytest.mark.parametrize("size", [1, 200, 10**6])
def test_rules_do_not_depend_on_the_types_that_share_a_batch(tmp_path, set_batch_bytes, size):
    chance = random.Random(2)
    values = [{}, *({"v": value} for value in (None, 9, 10, 11, 9.5, 10.0, 100.5, "9", "100"))]
    keys = [{}, *({"k": key} for key in (None, 7, 7.0, 7.5, "a", "007", True))]
    rows = [
        {"n": n, "t": START_S + n} | chance.choice(keys) | chance.choice(values) for n in range(70)
    ]
    set_batch_bytes(size)
    world = World(tmp_path)
    world.feed("in", rows)
    world.run_crashing(document(pipeline(rule(9) + rule(10))), [7])
    assert_as_expected(world.rows("alerts"), rows, [9, 10])
    assert world.rows("dead_letters") == []


@pytest.mark.parametrize("place", [0, 2, 4])
def test_only_a_field_that_no_event_has_is_reported_absent(world, set_batch_bytes, place):
    set_batch_bytes(1)
    world.feed("in", [{"k": 1, "rare": 5} if n == place else {"k": 1} for n in range(5)])
    stages = """<filter activityID="f" where="rare is null or rare > 0"/>
        <alert activityID="a" name="a" when="rare > 1"/>
        <alert activityID="b" name="b" when="never > 1" by="rare"/>"""
    run = world.run(document(pipeline(stages)))
    absent = {name: activity(run, name)["absent_columns"] for name in "fab"}
    assert absent == {"f": [], "a": [], "b": ["never"]}


def test_a_field_that_only_a_few_events_have_has_not_gone():
    def gone(places):
        parts = [table_of([{"v": 1} if n in places else {"k": 1}], 0) for n in range(60)]
        return [field.name for field in find_missing(parts)]

    assert gone({20}) == gone({20, 21}) == []
    assert gone(range(20, 40)) == ["v"]


def test_adjacent_rules_keep_their_own_keys(world):
    world.feed("in", [{"after": {"id": 1}, "v": 1}, {"after": {"id": 2}, "v": 1}])
    stages = '<alert name="a" when="v > 0" by="after.id"/><alert name="b" when="v > 0"/>'
    world.run(document(pipeline(stages)))
    found = [(alert["name"], alert["key"]) for alert in world.rows("alerts")]
    assert found == [("a", {"after.id": 1}), ("a", {"after.id": 2}), ("b", {})]


def test_an_alert_is_raised_and_routed_in_the_commit_of_its_event(tmp_path):
    """A second commit would add its syncs to the time from a publish to a webhook."""
    commits = []

    async def scenario(node):
        await node.submit(document(pipeline('<alert name="a" when="v > 0" by="k"/>')))
        await publish(node, {"k": 1, "v": 0})
        commit = node.engine.store.commit

        async def record(changes):
            commits.append({batch.stream for batch in changes.batches})
            await commit(changes)

        node.engine.store.commit = record
        await publish(node, {"k": 1, "v": 1})

    SystemClock(tmp_path).run(scenario)
    assert {"in", "alerts", "alert_history"} in commits
