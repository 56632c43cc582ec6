"""Faults injected into a real task graph. `diagnosis.py WFCOMMONS-FOLDER`."""

import graphlib
import random
import statistics
import sys
import time

from headrace.diagnosis import Model
from resilience import task_graph
from server import row


def enlarged(parents, copies):
    """Each copy's first task waits for the last of the one before, so it grows in depth too."""
    first, last = next(iter(parents)), next(reversed(parents))
    return {
        f"{copy}/{name}": [f"{copy}/{one}" for one in before]
        + [f"{copy - 1}/{last}"] * bool(copy and name == first)
        for copy in range(copies)
        for name, before in parents.items()
    }


def trial(parents, chance):
    """A fault fails all that follows from it. Only faults that show in some observable job are injected."""
    order = list(graphlib.TopologicalSorter(parents).static_order())
    hidden, shows = set(chance.sample(order, len(order) // 3)), set()
    for name in reversed(order):
        if name in shows or name not in hidden:
            shows |= {name, *parents[name]}
    faults, failed = set(chance.sample(sorted(shows), chance.randint(1, 3))), set()
    for name in order:
        if name in faults or failed.intersection(parents[name]):
            failed.add(name)

    began, model = time.perf_counter(), Model()
    for name in order:
        before = [model.jobs[one] for one in parents[name]]
        job = model.declare_job(name, [one.finished for one in before])
        job.allow_failure()
        for one in before:
            job.trigger_failure("upstream", [one.failed], is_cause=False)
        if name not in hidden:
            (job.validate_success if name in failed else job.validate_failure)()
    found = [{cause.job for cause in d.causes} for d in model.diagnose(minimal=True).diagnoses]
    seconds = time.perf_counter() - began
    earliest = next(name for name in order if name in failed - hidden)
    return (
        seconds,
        faults in found[:1],
        faults in found[:3],
        faults == {earliest},
        bool(faults & found[0]),
        earliest in faults,
    )


if __name__ == "__main__":
    print(
        "\n| Jobs | Trials | Median s | Slowest s | All faults, first | In the first three | Baseline | Any fault, first | Baseline |"
    )
    print("| --- " * 9 + "|")
    for copies, trials in (1, 200), (10, 20):
        graph = enlarged(task_graph(sys.argv[1]), copies)
        times, *hits = zip(
            *(trial(graph, random.Random(seed)) for seed in range(trials)), strict=True
        )
        shares = " | ".join(f"{statistics.mean(each):.0%}" for each in hits)
        row(
            f"{len(graph):,}",
            f"{trials} | {statistics.median(times):.2f} | {max(times):.2f} | {shares}",
        )
