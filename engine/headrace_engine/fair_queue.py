"""Fair queueing of jobs among pipelines, streams and runs.

Every job is charged to an `Account`, for the time that it holds a thread. The account that has been
served least goes first, and the jobs of one account start in order. A job's length is not known in
advance, so it is estimated from the account's earlier jobs, and corrected when the job ends.

An account saves nothing up while it is idle: it comes back level with those that are being served.
"""

import itertools
from bisect import bisect_left, insort
from collections import deque
from operator import attrgetter
from typing import Any, NamedTuple

_FIRST_ESTIMATE_S = 0.005
_NEWEST_WEIGHT = 0.25
"""The weight of an account's last job in the estimate of its next."""
_DEBT_MAX_S = 2.0
"""How far an account can get ahead of the others, so that one very long job is soon forgiven."""
_SEARCHED_MAX = 256
_rank = attrgetter("rank")


class Account:
    """The use that one pipeline, stream or run has made of the threads, and its waiting jobs."""

    __slots__ = ("job_s", "jobs", "rank", "running", "served_s")

    def __init__(self) -> None:
        self.served_s = 0.0
        self.job_s = _FIRST_ESTIMATE_S
        """How long its next job is expected to take."""
        self.running = 0
        self.jobs: deque[Any] | None = None
        """None unless it has a job that waits. Most runs never have one."""
        self.rank = (0.0, 0)
        """While it has: how much it will have been served after that job, and a tie-breaker."""


class Grant[Job](NamedTuple):
    """A job that has left the queue, and what its account has been charged for it so far."""

    job: Job
    account: Account
    charged_s: float


class FairQueue[Job]:
    """The jobs that wait for a thread. It reads no clock, and its user must lock it."""

    def __init__(self) -> None:
        self._waiting: list[Account] = []
        """The accounts that have a waiting job, in the order in which they will be served."""
        self._numbers = itertools.count()
        self._level_s = 0.0
        """How much the accounts that now get their turn have been served."""

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, job: Job, account: Account) -> None:
        if account.jobs is None:
            account.jobs = deque()
            account.served_s = max(account.served_s, self._level_s)
            self._enter(account)
        account.jobs.append(job)

    def take_next(self) -> Grant[Job] | None:
        """Take the first job of the account that has been served least."""
        if not self._waiting:
            return None
        self._level_s = max(self._level_s, self._waiting[0].served_s)
        return self._take(0)

    def take_shortest(self, job_max_s: float) -> Grant[Job] | None:
        """Take the shortest job out of turn, if it is that short and its account has none running."""
        candidates = [
            (account.job_s, index)
            for index, account in enumerate(self._waiting[:_SEARCHED_MAX])
            if account.job_s <= job_max_s and not account.running
        ]
        if not candidates:
            return None
        _, index = min(candidates)
        return self._take(index)

    def settle(self, grant: Grant[Job], took_s: float) -> None:
        """Charge an account for how long its job really took."""
        account = grant.account
        account.running -= 1
        account.job_s += _NEWEST_WEIGHT * (took_s - account.job_s)
        served_s = account.served_s + took_s - grant.charged_s
        account.served_s = min(served_s, self._level_s + _DEBT_MAX_S)
        if account.jobs:
            del self._waiting[bisect_left(self._waiting, account.rank, key=_rank)]
            self._enter(account)

    def _enter(self, account: Account) -> None:
        account.rank = account.served_s + min(account.job_s, _DEBT_MAX_S), next(self._numbers)
        insort(self._waiting, account, key=_rank)

    def _take(self, index: int) -> Grant[Job]:
        account = self._waiting.pop(index)
        assert account.jobs
        job = account.jobs.popleft()
        account.running += 1
        account.served_s += account.job_s
        if account.jobs:
            self._enter(account)
        else:
            account.jobs = None
        return Grant(job, account, account.job_s)
