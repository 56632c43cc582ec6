"""How events enter a stream.

Every event from outside goes through the stream's `StreamWriter` (`stream_writer.py`), which decodes
it and commits it. Three kinds of producer write there: publishers, whose request bodies `bodies.py`
turns into JSON Lines; connectors, with messages or chunks of followed files; and `file_source.py`,
the bounded source behind `--input`. The formats themselves are in `headrace_services.formats`.

`group_decoder.py` decodes in pieces of bounded size. `body_memory.py` says how much of the budget
of memory a body reserves.
"""
