"""`headrace run`: one document, run to its end in one process, with files as its inputs and outputs.

`options.py` checks the command line and makes a `Plan`. `command.py` owns the process, and opens
the `Job` of `job.py`, which drives the runtime. `progress.py` and `summary.py` are what the user
sees during and after it.
"""
