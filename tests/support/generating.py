"""Random documents, each with what it must come to, worked out here in plain Python."""

import itertools
from collections import defaultdict

from support.world import document

HANDLERS = [
    "",
    '<exceptionHandler><retry backoff="50ms">2</retry></exceptionHandler>',
    '<exceptionHandler on="unavailable timeout"><delay>100</delay><retry>1</retry></exceptionHandler>',
    '<exceptionHandler><repeat n="2"><sequence><retry>1</retry><delay>9000</delay></sequence></repeat></exceptionHandler>',
]


_ODD_FIELDS = [{}, {"note": 1}, {"note": "n/a"}, {}, {"note": {"a": 2**53 + 1}}, {"more": [0.5]}]


class Flow:
    """Control flow whose every call is told apart by its parameters. The service answers `n + 1`."""

    def __init__(self, rng):
        self._rng, self._numbers, self.variables = rng, itertools.count(), {}
        self.calls = set()
        self.is_doomed = rng.random() < 0.3
        body = "".join(self._block(3, [()], []) for _ in range(2))
        body += '<invoke activityID="doomed" service="s" operation="refuse"/>' * self.is_doomed
        declared = " ".join(f"{name}:int=0" for name in self.variables)
        self.text = document(body, declared).replace("<dscl>", '<dscl name="flow">')

    def _block(self, depth, iterations, counters):
        """`iterations` are the values that the `counters` of the loops around it take."""
        rng, name = self._rng, f"v{next(self._numbers)}"

        def inner(count=2, iterations=iterations, counters=counters):
            return "".join(self._block(depth - 1, iterations, counters) for _ in range(count))

        match rng.choice(
            ["sequence", "parallel", "loop", "condition", "wait", "call"] if depth else ["call"]
        ):
            case "sequence" | "parallel" as kind:
                return f"<{kind}>{inner(rng.randint(0, 3))}</{kind}>"
            case "loop":
                count = rng.randint(0, 3)
                inside = inner(
                    1, [(*t, n) for t in iterations for n in range(count)], [*counters, name]
                )
                if rng.random() < 0.5:
                    return f'<loop activityID="{name}" over="range({count})" as="{name}">{inside}</loop>'
                self.variables[name] = count * bool(iterations)
                step = f'<assign variable="{name}">{name} + 1</assign>'
                loop = f'<loop activityID="{name}" while="{name} != {count}">{inside}{step}</loop>'
                return f'<sequence><assign variable="{name}">0</assign>{loop}</sequence>'
            case "condition":
                test = f"({' + '.join([*counters, '0'])}) % 2 = 0"
                even, odd = ([t for t in iterations if sum(t) % 2 == rest] for rest in (0, 1))
                return f'<condition><when test="{test}">{inner(1, even)}</when><otherwise>{inner(1, odd)}</otherwise></condition>'
            case "wait":
                return f'<wait activityID="{name}" for="{rng.choice(["10ms", "1s", "8s"])}"/>'
        self.variables[name] = len(iterations)
        self.calls |= {(name, turn, n) for n, turn in enumerate(iterations)}
        return f"""<invoke activityID="{name}" service="s" operation="next" timeout="2s">
            <parameter name="name" value="{name}"/><parameter name="turn" expr="[{", ".join(counters)}]"/>
            <parameter name="n" variable="{name}"/><result variable="{name}"/>{rng.choice(HANDLERS)}</invoke>"""


class Saga:
    """Orders that each take a charge and then fail, so that whatever was charged must be refunded."""

    def __init__(self, rng, count=6):
        self.mute = set(rng.sample(range(count), 2))
        """The orders whose charge the service applies and never answers."""
        retry = rng.choice(HANDLERS)
        order = f"""<sequence>
            <invoke service="s" operation="charge" timeout="2s"><parameter variable="n"/>{retry}
              <compensation><invoke service="s" operation="refund" timeout="2s">
                <parameter name="key" expr="$call.key"/><parameter name="outcome" expr="$call.outcome"/>
                <exceptionHandler><repeat n="forever"><retry backoff="1s">1</retry></repeat></exceptionHandler>
              </invoke></compensation>
            </invoke>
            <fail/><exceptionHandler><compensate/><skip/></exceptionHandler></sequence>"""
        loop = (
            f'<loop over="range({count})" as="n" concurrency="{rng.randint(1, 3)}">{order}</loop>'
        )
        self.text = document(loop).replace("<dscl>", '<dscl name="saga">')


def is_refused(row):
    return row["id"] % 23 == 22


class Pipe:
    """A pipeline from `in` to `out`. The service adds one to `v`, and refuses some rows."""

    def __init__(self, rng, count=120):
        self.events = [
            {"id": n, "k": rng.choice("abcd"), "v": rng.randrange(10), "t": 1_700_000_000 + n - rng.choice([0, 0, 3, 40])}
            for n in range(count)
        ]  # fmt: skip
        for event in self.events:
            # Types drift and fields come and go, so batches and segments vary in their schemas.
            event["v"] = float(event["v"]) if event["id"] % 17 == 0 else event["v"]
            event |= _ODD_FIELDS[event["id"] // 5 % len(_ODD_FIELDS)]
        self.rows, self.dead, self.alerts = self.events, [], []
        kinds = [self._filter, self._dedupe, self._previous, self._invoke, self._alert]
        kinds = rng.sample(kinds, rng.randint(1, 5)) + [self._window] * (rng.random() < 0.7)
        stream = (
            f'<streams><stream name="in" key="k" partitions="{rng.choice([1, 1, 3])}"/></streams>'
        )
        stages = "".join(kind(rng) for kind in kinds)
        text = document(
            f'<pipeline activityID="p" from="in" to="out">{stages}</pipeline>', more=stream
        )
        self.text = text.replace("<dscl>", '<dscl name="pipe">')

    def _filter(self, rng):
        self.rows = [row for row in self.rows if row["v"] != 3]
        return '<filter where="v != 3"/>'

    def _dedupe(self, rng):
        firsts = {}
        self.rows = [r for r in self.rows if firsts.setdefault((r["k"], r["t"] // 3), r) is r]
        return '<derive name="slot">t // 3</derive><dedupe by="k slot"/>'

    def _previous(self, rng):
        last, rows = {}, []
        for row in self.rows:
            rows.append(row | {"v": row["v"] + last.get(row["k"], 0)})
            last[row["k"]] = row["v"]
        self.rows = rows
        return '<previous of="v" by="k" as="last"/><derive name="v">v + coalesce(last, 0)</derive>'

    def _invoke(self, rng):
        self.dead = [row["id"] for row in self.rows if is_refused(row)]
        self.rows = [row | {"v": row["v"] + 1} for row in self.rows if not is_refused(row)]
        how = rng.choice(["", 'maxRows="7" concurrency="3"', 'each="row" concurrency="4"'])
        return f'<invoke service="s" operation="rows" timeout="2s" {how}/>'

    def _alert(self, rng):
        hot = defaultdict(bool)
        for row in self.rows:
            if (row["v"] > 6) != hot[row["k"]]:
                hot[row["k"]] ^= True
                self.alerts.append((row["k"], "firing" if hot[row["k"]] else "resolved"))
        return '<alert name="high" when="v > 6" by="k"/>'

    def _window(self, rng):
        totals = defaultdict(int)
        for row in self.rows:
            totals[row["k"], row["t"] // 20] += row["v"]
        self.rows = [{"id": f"{k}{slot}", "v": v} for (k, slot), v in totals.items()]
        return f"""<window time="t" size="20s" by="k" lateness="{rng.choice([0, 5])}s"><aggregate name="v">sum(v)</aggregate></window>
            <derive name="id">k || (epoch(window_start)::bigint // 20)::varchar</derive>"""
