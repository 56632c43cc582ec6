"""Expressions and variables that take too much time or memory."""

from abuses.kit import case, one_dead_letter, with_variable


@case
async def huge_value(client, _):
    """One small event asks for a list of 400 million numbers."""
    return await one_dead_letter(client, "range(n)", {"n": 3}, {"n": 400_000_000})


@case
async def slow_expression(client, _):
    """One event makes an expression take minutes."""
    slow = {"a": "ab" * 150_000, "b": "cd" * 150_000}
    return await one_dead_letter(client, "levenshtein(a, b)", {"a": "x", "b": "y"}, slow)


@case
async def doubling_variable(client, _):
    """A text doubles thirty times."""
    doubling = """<assign variable="v">'0123456789'</assign>
        <loop over="range(30)" as="i"><assign variable="v">v || v</assign></loop>"""
    run = await client.submit(with_variable("abuser", doubling), wait="5m")
    if run["state"] != "failed":
        return False, f"a run that is {run['state']}"
    return True, f"A failed run: {run['error']['message']}"
