"""The activities that hold others."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from itertools import chain
from typing import Any, NoReturn

from msgspec.structs import replace

from headrace_broker.faults import FailedError, Fault, failed
from headrace_dscl.elements.activities import Activity, Condition, Loop, Parallel, Rule, Rules
from headrace_dscl.values import Value, show
from headrace_engine.storage.keys import ScopeKey, StepKey
from headrace_engine.tasks import HaltedError, TaskGroup
from headrace_engine.workflow import external_exceptions
from headrace_engine.workflow.context import Context
from headrace_engine.workflow.position import chosen_branch
from headrace_engine.workflow.subworkflows import Execute
from headrace_engine.workflow.variables import Provenance, Variables

_TURNS_PER_BREATH = 32
"""A loop that never waits lets others run this often."""


async def sequence(body: Sequence[Activity], context: Context, execute: Execute) -> None:
    marks, start = context.tree.values, len(body)
    while start and StepKey.DONE + body[start - 1].id not in marks:
        start -= 1
    for activity in body[start:]:
        await execute(activity, context)
        context = context.moved_on()


async def condition(block: Condition, context: Context, execute: Execute) -> None:
    body = chosen_branch(block, context.tree)
    if body is None:
        branch = 0
        while branch < len(block.branches) and not await context.variables.holds(
            block.branches[branch].test
        ):
            branch += 1
        body = block.body(branch)
        _choose(block, body, context)
    await sequence(body, context, execute)


async def rules(block: Rules, context: Context, execute: Execute) -> None:
    run, body = context.run, chosen_branch(block, context.tree)
    if body is None:
        rulebook = context.environment.rulebook
        rule = await rulebook.decide(block.id, "", block.rules, run, context.variables)
        if rule is None:
            await _await_rule(block, context)
        assert isinstance(rule, Rule)
        _choose(block, body := rule.body, context)
    await sequence(body, context, execute)


async def _await_rule(block: Rules, context: Context) -> NoReturn:
    """A run takes up new rules whenever it is woken."""
    run, rulebook = context.run, context.environment.rulebook
    with run.tracker.waiting("rule", block.id, "no rule covers this case"):
        external_exceptions.take(run, block.id)
        await run.signalled.wait_for(
            lambda: rulebook.amended(run.network) is not run.network, context.scope
        )
    run.park(0.0)
    raise HaltedError


def _choose(block: Activity, body: Sequence[Activity], context: Context) -> None:
    context.tree.set(StepKey.AT + block.id, [activity.id for activity in body])
    if context.run.network.pipelines:
        context.run.progressed.notify_all()


async def parallel(block: Parallel, context: Context, execute: Execute) -> None:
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
        for child in [] if block.until == "first" and done else todo:
            if not blockers[child.id]:
                branches.spawn(branch, child, branches, inner)

    await _together(block, context, start)


async def _together(
    block: Activity, context: Context, start: Callable[[TaskGroup, Context], Awaitable[None]]
) -> None:
    """Run a crew. Its failure is stored at once, lest a crash give the failed branch a second life."""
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
    assert loop.test
    tree, at = context.tree, StepKey.AT + loop.id
    turns, number = tree.child(StepKey.INSIDE + loop.id), tree.get(at, int) or 0
    context = context.framed(repeats=True)
    # A turn under way is past its test, which may no longer be true.
    while turns.get(ScopeKey.BEGUN, int) == number or await context.variables.holds(loop.test):
        context.scope.check()
        if turns.get(ScopeKey.BEGUN, int) != number:
            context = context.moved_on()
        turns.set(ScopeKey.BEGUN, number)
        turn = turns.child(name := str(number))
        await sequence(
            loop.body,
            Context(
                context.run,
                context.environment,
                context.scope,
                turn,
                context.variables,
                context.instances,
                (*context.turn, number + 1),
                context.frame,
            ),
            execute,
        )
        turns.drop(name)
        number += 1
        tree.set(at, number)
        if number % _TURNS_PER_BREATH == 0:
            await asyncio.sleep(0)
    tree.drop(StepKey.INSIDE + loop.id)


async def loop_over(loop: Loop, context: Context, execute: Execute) -> None:
    tree, at = context.tree, StepKey.AT + loop.id
    inside = tree.child(StepKey.INSIDE + loop.id)
    if at not in tree.values or ScopeKey.STALE in inside.values:
        await _take_list(loop, context)
    items: list[Any] = inside.get(ScopeKey.ITEMS, list) or []
    under_way, gathered = inside.child(ScopeKey.UNDER_WAY), inside.child(ScopeKey.GATHERED)
    numbers = chain(sorted(map(int, under_way.values)), range(tree.get(at, int) or 0, len(items)))

    async def lane(outer: Context) -> None:
        for count, number in enumerate(numbers, 1):
            outer.scope.check()
            name = str(number)
            if name not in under_way.values:
                under_way.set(name, True)
                tree.set(at, number + 1)
                outer = outer.moved_on()
            turn = under_way.child(name)
            own = {loop.collect: Value("json", None), loop.item: Value("json", items[number])}
            variables = Variables(outer.run, turn, own, outer.variables)
            instances = (*outer.instances, turn) if loop.concurrency > 1 else outer.instances
            await sequence(
                loop.body,
                Context(
                    outer.run,
                    outer.environment,
                    outer.scope,
                    turn,
                    variables,
                    instances,
                    (*outer.turn, number + 1),
                    outer.frame,
                ),
                execute,
            )
            if loop.collect:
                gathered.set(name, variables.get(loop.collect))
            under_way.drop(name)
            if count % _TURNS_PER_BREATH == 0:
                await asyncio.sleep(0)

    async def start(branches: TaskGroup, inner: Context) -> None:
        for _ in range(min(loop.concurrency, len(items))):
            branches.spawn(lane, inner)

    await _together(loop, context, start)
    if loop.into:
        assert loop.over
        values = [gathered.get(str(number), object) for number in range(len(items))]
        context.variables.set(
            loop.into, values, Provenance(loop.id, context.variables.inputs_of(loop.over))
        )
    tree.drop(StepKey.INSIDE + loop.id)
    tree.drop(at)


async def _take_list(loop: Loop, context: Context) -> None:
    """Fix the list for the rest of the loop. A new one must agree with the turns that are done."""
    assert loop.over
    found = await context.variables.evaluate(loop.over)
    if not isinstance(found, list | None):
        raise failed(
            "rejected",
            f"{loop.over.text} is {show(found)}, not a list",
            "loop over a list, or use while",
        )
    inside, items = context.tree.child(StepKey.INSIDE + loop.id), found or []
    under_way, started = (
        inside.child(ScopeKey.UNDER_WAY),
        (inside.get(ScopeKey.ITEMS, list) or [])[
            : context.tree.get(StepKey.AT + loop.id, int) or 0
        ],
    )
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
