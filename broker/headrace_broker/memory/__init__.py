"""One budget for the memory of a process and of its worker processes.

Large things that come and go are admitted beforehand. They reserve their bytes in a pool, which is
a fixed share of the budget, and wait while it is full (`reservations.py`). Everything else, such as
caches, batches and runs, is measured and not counted (`usage.py`), so nothing can be overlooked.

Caches may use whatever is free, and are emptied when memory is needed. If that is not enough, the
budget is *short*, and whatever brings new work must wait (`budget.py`).
"""
