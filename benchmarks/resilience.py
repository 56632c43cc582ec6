"""Failure prediction on simulated endpoints, and a rerun of a task graph. `resilience.py [WFCOMMONS FOLDER]`."""

import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import headrace
from headrace_broker.calls import Endpoint
from headrace_broker.endpoint_state import EndpointState
from headrace_broker.faults import failed
from headrace_engine.virtual_time import VirtualTimeLoop
from headrace_engine.workflow.risks import Risks
from server import row

SEEDS, JOBS = range(100, 110), 3000
"""The model's constants and the handlers were chosen on the seeds 0 to 2."""
ON_FAILURE = (
    "<retry>1</retry><assign variable='mode'>'safe'</assign><retry>5</retry><proceed/><skip/>"
)
PREDICTION = f"""<require before="$risk &lt; 0.25"/>
  <exceptionHandler on="constraint">
    <repeat n="3">
      <rule test="$error.value.endpoint > $error.value.parameters"><retry>1</retry></rule>
      <rule test="mode = 'fast'"><assign variable="mode">'safe'</assign><retry>1</retry></rule>
    </repeat>
    <proceed/>{ON_FAILURE}
  </exceptionHandler>"""
JOB = """<dscl><variables><variable name="sizes"/></variables><composition>
  <loop over="sizes" as="size" collect="mode" into="sizes" concurrency="4">
    <assign variable="mode">'fast'</assign>
    <invoke service="s" operation="solve"><parameter variable="size"/><parameter variable="mode"/>
      {}<exceptionHandler>{}</exceptionHandler>
    </invoke>
  </loop></composition></dscl>"""


class Simulated(Endpoint):
    """It is well for minutes, slows down over 15 s, and then fails four calls in five for half a minute.
    A call takes a second, or two in the safe mode. In the fast one, nine in ten sizes over 850 fail."""

    def __init__(self, number, seed, is_random, log):
        self.address, self.is_random, self.log = f"e{number}", is_random, log
        self.chance = random.Random(f"{seed} {number}")
        self.period_s, self.phase_s = self.chance.uniform(100, 200), self.chance.uniform(0, 200)

    async def send(self, request, handle):
        age_s = (asyncio.get_running_loop().time() + self.phase_s) % self.period_s
        is_fast = request.parameters["mode"] == "fast"
        slowdown, risk = 1, 0.1
        if not self.is_random:
            slowdown = 1 + 2 * min(age_s / 15, 1) * (age_s < 45)
            risk = max(
                0.01, 0.8 * (15 <= age_s < 45), 0.9 * (is_fast and request.parameters["size"] > 850)
            )
        await asyncio.sleep(self.chance.uniform(0.85, 1.15) * slowdown * (2 - is_fast))
        self.log.append((id(request), fails := self.chance.random() < risk, request))
        if fails:
            raise failed("error", "simulated")


def simulate(seed, is_random, constraint, pairs):
    """Failed attempts, all attempts, jobs given up, and simulated seconds."""
    log, foreseen, predict = [], {}, Risks.predict
    random.seed(seed)

    def noting(self, service, member, request):
        risks = predict(self, service, member, request)
        foreseen[id(request)] = risks["risk"], request
        return risks

    async def main(folder):
        clock = asyncio.get_running_loop().time
        async with headrace.embed(folder, now=lambda: 1.8e9 + clock()) as node:
            for number in range(4):
                endpoint = Simulated(number, seed, is_random, log)
                node.engine.broker.registry.add("s", EndpointState(endpoint.address, endpoint))
            sizes = [random.randint(1, 1000) for _ in range(JOBS)]
            run = await node.submit(
                JOB.format(constraint, ON_FAILURE), {"sizes": sizes}, wait_s=10**6
            )
            assert run["state"] == "finished", run["error"]
            return sum(activity["skips"] for activity in run["activities"]), clock()

    Risks.predict = noting
    with (
        tempfile.TemporaryDirectory() as folder,
        asyncio.Runner(loop_factory=VirtualTimeLoop) as runner,
    ):
        skipped, seconds = runner.run(main(folder))
    Risks.predict = predict
    pairs += [(foreseen[key][0], fails) for key, fails, _ in log if key in foreseen]
    return sum(fails for _, fails, _ in log), len(log), skipped, seconds


def prediction(seeds=SEEDS):
    print(
        "\n| Simulated | Failed attempts | All attempts | Given up | Seconds |\n| --- | --- | --- | --- | --- |"
    )
    pairs = []
    for title, is_random in ("Failures with causes", False), ("Random failures", True):
        for name, constraint in ("retry alone", ""), ("with prediction", PREDICTION):
            results = [simulate(seed, is_random, constraint, []) for seed in seeds]
            row(
                f"{title}, {name}",
                " | ".join(f"{statistics.mean(x):,.0f}" for x in zip(*results, strict=True)),
            )
    for seed in seeds:
        simulate(seed, False, '<require before="$risk &lt;= 1"/>', pairs)
    print("\n| Risk foreseen | Calls | Mean risk | Share that failed |\n| --- | --- | --- | --- |")
    for low, high in (0, 0.05), (0.05, 0.2), (0.2, 0.4), (0.4, 0.6), (0.6, 0.8), (0.8, 1):
        risks, fails = zip(*(pair for pair in pairs if low < pair[0] <= high), strict=True)
        row(
            f"{low} to {high}",
            f"{len(risks):,} | {statistics.mean(risks):.2f} | {statistics.mean(fails):.2f}",
        )


def task_graph(folder):
    text = Path(folder, "1000genome-chameleon-22ch-250k-001.json").read_text()
    return {t["id"]: t["parents"] for t in json.loads(text)["workflow"]["specification"]["tasks"]}


async def reruns(parents):
    service, called = headrace.Service("s"), []

    @service.operation
    async def task(name, version, inputs):
        called.append(name)
        return hash((name, version, *inputs))

    def document(changed=""):
        tasks = "".join(
            f"""<invoke activityID="{name}" service="s" operation="task" {f'after="{" ".join(before)}"' * bool(before)}>
              <parameter name="name" value="{name}"/><parameter name="version" expr="{int(name == changed)}"/>
              <parameter name="inputs" expr="[{", ".join(before)}]"/><result variable="{name}"/></invoke>"""
            for name, before in parents.items()
        )
        variables = "".join(f'<variable name="{name}"/>' for name in parents)
        return f"<dscl><variables>{variables}</variables><composition><parallel>{tasks}</parallel></composition></dscl>"

    print("\n| The 902-task graph | Calls | Seconds |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        async with headrace.embed(folder, {"s": service}) as node:
            began = time.perf_counter()
            first = await node.submit(document(), wait_s=60)
            row("The first run", f"{len(called)} | {time.perf_counter() - began:.2f}")
            affected = {changed := next(iter(parents))}
            while more := {name for name in parents if affected & {*parents[name]}} - affected:
                affected |= more
            called.clear()
            began = time.perf_counter()
            await node.rerun(first["id"], document(changed), wait_s=60)
            assert sorted(called) == sorted(affected)
            row(
                f"A rerun with one task changed, which {len(affected) - 1} follow from",
                f"{len(called)} | {time.perf_counter() - began:.2f}",
            )


if __name__ == "__main__":
    prediction()
    if sys.argv[1:]:
        asyncio.run(reruns(task_graph(sys.argv[1])))
