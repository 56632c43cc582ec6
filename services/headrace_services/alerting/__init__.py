"""Alerting: the stages that raise alerts, and the alert manager that delivers them.

    <alert> stage  ->  stream `alerts`  ->  alert manager  ->  an outbox each  ->  channels

`element.py` declares the stages. Their operators (`condition.py`, `absence.py`) keep a state for
each key, and write an event to the stream `alerts` when a key fires or resolves. The alert manager
(`manager.py`) consumes that stream, applies silences and inhibitions (`muting.py`), and puts a
notice in the durable outbox of each destination (`outbox.py`). An outbox retries until its channel
(`channels/`) has delivered the notice. `starting.py` is the operator of `<start>`, which acts on a
row by starting a run.
"""
