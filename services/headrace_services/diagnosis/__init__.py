"""Root-cause analysis, and the general library of model-based diagnosis that it rests on.

The analysis, from the top down:

    root_cause.py   the entry point: `RootCauseAnalysis` answers one `headrace why`
    streams.py      follows a stream from its reader to its writers and sources
    runs.py         finds a run's unhandled failures, and has the next three explain each
    services.py     suspects on the other side of a call: an outage, an endpoint, credentials
    values.py       suspects in what an activity was given: a null, an edited document
    rows.py         suspects in a stream's events: a field that is gone (see `fields.py`)
    graph.py        collects symptoms and suspects, and has the library rank the explanations

The library, which `headrace.diagnosis` exports and which knows nothing of runs:

    library.py        jobs that depend on each other and can fail, written in Hybrid ALE
    ale.py            Hybrid ALE, a language that describes actions and their effects
    trajectories.py   unrolls a description into a Boolean circuit
    circuit.py        solves the circuit with clingo
"""
