"""Executes control flow durably: activities, exception handlers, sagas and checkpoints.

A run keeps its position and its variables in a state tree. All changes to the tree between two
`await`s commit together, and a run waits for them to be durable only before it calls a service.
After a crash, the interpreter walks the document again and passes over what the tree marks as done.
Unlike in Temporal, no history is replayed.

This is the path of one `<invoke>`:

1. `executor.execute_run` builds the root `Context`, and executes the document's composition.
2. `blocks.sequence` finds the first child that is not done, and calls `interpreter.execute`.
3. If the activity has handlers, `attempts.guard` wraps the following steps in the attempt loop.
   If it has a `<require>`, `constraints.within` checks that before and after them.
4. `service_calls.perform` evaluates the parameters, and derives the idempotency key from them
   and from the position, so that a repeat has the same key. In a saga, it records the call.
5. `Context.call` waits until the journal is durable, calls the broker, and adds the attempt to
   the run's history.
6. `perform` stores the result in its variables, and `execute` marks the activity as done, in the
   same transaction. A crash before that commits repeats the call.

A failure is a `FailedError`. It unwinds to the nearest `guard`, which asks `handlers.advance` for
the next action, such as a retry, a fallback or compensation. If no handler takes the failure, the
run fails with its position intact, and can be resumed. A `HaltedError` unwinds a run that is being
stopped or parked.

`run.py` describes a run's state, and `position.py` how its position is stored. `ports.py` declares
what this floor needs from the floors above it.
"""
