"""The activities that contain other activities: sequences, conditions, rules, parallels and loops.

Each function here can be entered again after a crash, and finds its position in the state tree. A
sequence goes on after its last finished child. A condition stores the branch that it has chosen. A
loop stores the number of its next iteration, and gives each iteration a branch of the tree, which
is dropped when the iteration ends.

The interpreter's `execute` is passed in as an argument, because the interpreter imports this
module.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from itertools import chain
from typing import Any, NoReturn

from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault, failed
from headrace_broker.pacing import in_slices, is_time_to_pause
from headrace_dscl.elements.activities import Activity, Condition, Loop, Parallel, Rule, Rules
from headrace_dscl.values import Value, show
from headrace_engine.storage.keys import ScopeKey, StepKey
from headrace_engine.tasks import HaltedError, TaskGroup
from headrace_engine.workflow import external_exceptions
from headrace_engine.workflow.context import Context
from headrace_engine.workflow.position import chosen_branch
from headrace_engine.workflow.subworkflows import Execute
from headrace_engine.workflow.variables import Provenance, Variables

_WORKERS_AT_ONCE = 1000
"""So many iterations of a loop may be under way, however tight memory is."""
_MEMORY_POLL_S = 0.25


async def sequence(body: Sequence[Activity], context: Context, execute: Execute) -> None:
    """Execute the children that follow the last finished child, in order."""
    marks = context.tree.values
    start = len(body)
    while start and StepKey.DONE + body[start - 1].id not in marks:
        start -= 1
    for activity in body[start:]:
        await execute(activity, context)
        context = context.moved_on()


async def condition(block: Condition, context: Context, execute: Execute) -> None:
    """Execute the first branch whose test holds, or the branch that was chosen before."""
    body = chosen_branch(block, context.tree)
    if body is None:
        branch = 0
        for when in block.branches:
            if await context.variables.holds(when.test):
                break
            branch += 1
        body = block.body(branch)
        _store_branch(block, body, context)
    await sequence(body, context, execute)


async def rules(block: Rules, context: Context, execute: Execute) -> None:
    """Execute the body of the rule that covers this case, or wait for such a rule to be added."""
    body = chosen_branch(block, context.tree)
    if body is None:
        rulebook = context.environment.rulebook
        rule = await rulebook.decide(block.id, "", block.rules, context.run, context.variables)
        if rule is None:
            await _await_rule(block, context)
        assert isinstance(rule, Rule)
        body = rule.body
        _store_branch(block, body, context)
    await sequence(body, context, execute)


async def _await_rule(block: Rules, context: Context) -> NoReturn:
    """Wait until a rule is added, and then park the run, as a run adopts new rules on waking."""
    run = context.run
    rulebook = context.environment.rulebook
    with run.tracker.waiting("rule", block.id, "no rule covers this case"):
        external_exceptions.take(run, block.id)
        await run.signalled.wait_for(
            lambda: rulebook.amended(run.network) is not run.network, context.scope
        )
    run.park(0.0)
    raise HaltedError


def _store_branch(block: Activity, body: Sequence[Activity], context: Context) -> None:
    context.tree.set(StepKey.AT + block.id, [activity.id for activity in body])
    if context.run.network.pipelines:
        context.run.progressed.notify_all()


async def parallel(block: Parallel, context: Context, execute: Execute) -> None:
    """Execute the children concurrently, each once the children in its `after` have finished."""
    done = {child.id for child in block.body if StepKey.DONE + child.id in context.tree.values}
    todo = [child for child in block.body if child.id not in done]
    blockers = {child.id: set(child.after) - done for child in todo}
    followers = defaultdict(list)
    for child in todo:
        for name in child.after:
            followers[name].append(child)

    async def branch(child: Activity, branches: TaskGroup, inner: Context) -> None:
        await execute(child, inner)
        if block.until == "first":
            branches.cancel_others()
            return
        for follower in followers[child.id]:
            blockers[follower.id].discard(child.id)
            if not blockers[follower.id]:
                branches.spawn(branch, follower, branches, inner.moved_on())

    async def start(branches: TaskGroup, inner: Context) -> None:
        if block.until == "first" and done:
            return
        for child in todo:
            if not blockers[child.id]:
                branches.spawn(branch, child, branches, inner)

    await _run_branches(block, context, start)


async def _run_branches(
    block: Activity, context: Context, start: Callable[[TaskGroup, Context], Awaitable[None]]
) -> None:
    """Run the tasks that `start` spawns, in a task group.

    A failure is stored at once, so that a crash while the other branches wind down does not give
    the failed branch another attempt.
    """
    key = StepKey.FAILING + block.id
    branches = TaskGroup(context.scope, lambda fault: context.tree.set(key, fault))
    try:
        if fault := context.tree.get(key, Fault):
            raise FailedError(fault)
        await branches.run(lambda: start(branches, replace(context, scope=branches.scope)))
    except FailedError:
        context.tree.drop(key)
        raise


async def loop_while(loop: Loop, context: Context, execute: Execute) -> None:
    """Execute the body for as long as the loop's test holds."""
    assert loop.test
    tree = context.tree
    at = StepKey.AT + loop.id
    inside = tree.child(StepKey.INSIDE + loop.id)
    number = tree.get(at, int) or 0
    context = context.framed(repeats=True)
    # An iteration under way is past its test, which may no longer be true.
    while inside.get(ScopeKey.BEGUN, int) == number or await context.variables.holds(loop.test):
        context.scope.check()
        if inside.get(ScopeKey.BEGUN, int) != number:
            context = context.moved_on()
        inside.set(ScopeKey.BEGUN, number)
        name = str(number)
        iteration_tree = inside.child(name)
        inner = Context(
            context.run,
            context.environment,
            context.scope,
            iteration_tree,
            context.variables,
            context.instances,
            (*context.iteration, number + 1),
            context.frame,
        )
        await sequence(loop.body, inner, execute)
        inside.drop(name)
        number += 1
        tree.set(at, number)
        if is_time_to_pause():
            await context.scope.flow.pause()
    tree.drop(StepKey.INSIDE + loop.id)


async def loop_over(loop: Loop, context: Context, execute: Execute) -> None:
    """Execute the body once for each item of a list, with up to `concurrency` items at a time."""
    tree = context.tree
    at = StepKey.AT + loop.id
    inside = tree.child(StepKey.INSIDE + loop.id)
    if at not in tree.values or ScopeKey.STALE in inside.values:
        await _fix_items(loop, context)
    items: list[Any] = inside.get(ScopeKey.ITEMS, list) or []
    under_way = inside.child(ScopeKey.UNDER_WAY)
    gathered = inside.child(ScopeKey.GATHERED)
    # The workers share this iterator: first the interrupted iterations, then the new ones.
    numbers = chain(sorted(map(int, under_way.values)), range(tree.get(at, int) or 0, len(items)))

    all_begun = asyncio.Event()

    async def worker(outer: Context) -> None:
        for number in numbers:
            outer.scope.check()
            name = str(number)
            if name not in under_way.values:
                under_way.set(name, True)
                tree.set(at, number + 1)
                outer = outer.moved_on()
            iteration_tree = under_way.child(name)
            own = {loop.collect: Value("json", None), loop.item: Value("json", items[number])}
            variables = Variables(outer.run, iteration_tree, own, outer.variables)
            instances = outer.instances
            if loop.concurrency > 1:
                instances = (*instances, iteration_tree)
            inner = Context(
                outer.run,
                outer.environment,
                outer.scope,
                iteration_tree,
                variables,
                instances,
                (*outer.iteration, number + 1),
                outer.frame,
            )
            await sequence(loop.body, inner, execute)
            if loop.collect:
                variables.collect(loop.collect, gathered, name)
            under_way.drop(name)
            if is_time_to_pause():
                await outer.scope.flow.pause()
        all_begun.set()

    async def start(branches: TaskGroup, inner: Context) -> None:
        count = min(loop.concurrency, len(items))
        for started in range(0, count, _WORKERS_AT_ONCE):
            if started:
                await _wait_for_memory(loop, inner, unless=all_begun)
            await branches.spawn_many(min(count - started, _WORKERS_AT_ONCE), worker, inner)

    await _run_branches(loop, context, start)
    if loop.into:
        assert loop.over
        values = [gathered.get(str(n), object) async for n in in_slices(range(len(items)))]
        provenance = Provenance(loop.id, context.variables.inputs_of(loop.over))
        context.variables.set(loop.into, values, provenance)
    tree.drop(StepKey.INSIDE + loop.id)
    tree.drop(at)


async def _wait_for_memory(loop: Loop, context: Context, unless: asyncio.Event) -> None:
    """Hold further iterations back while memory is tight. Each takes about 8 KiB while it lasts."""
    run = context.run
    if run.engine.memory.is_tight():
        with run.tracker.waiting("memory", loop.id, "further iterations need more memory"):
            while run.engine.memory.is_tight() and not unless.is_set():
                await context.scope.sleep(_MEMORY_POLL_S)


async def _fix_items(loop: Loop, context: Context) -> None:
    """Evaluate the loop's list, and store it for the rest of the loop.

    If the list is evaluated again, it must agree with the iterations that have finished. An
    iteration under way whose item has changed starts afresh.
    """
    assert loop.over
    found = await context.variables.evaluate(loop.over)
    if not isinstance(found, list | None):
        raise failed(
            "rejected",
            f"{loop.over.text} is {show(found)}, not a list",
            "loop over a list, or use while",
        )
    items = found or []
    inside = context.tree.child(StepKey.INSIDE + loop.id)
    under_way = inside.child(ScopeKey.UNDER_WAY)
    old_items = inside.get(ScopeKey.ITEMS, list) or []
    started = old_items[: context.tree.get(StepKey.AT + loop.id, int) or 0]
    differing = [
        number for number, item in enumerate(started) if items[number : number + 1] != [item]
    ]
    if done := [number for number in differing if str(number) not in under_way.values]:
        message = f"the list has changed at item {done[0] + 1}, whose turn is done"
        raise failed("error", message, "keep the items that are done in their places")
    for number in differing:
        under_way.drop(str(number))
        if number < len(items):
            under_way.set(str(number), True)
    inside.set(ScopeKey.ITEMS, items)
    inside.drop(ScopeKey.STALE)
    context.tree.set(StepKey.AT + loop.id, min(len(started), len(items)))
