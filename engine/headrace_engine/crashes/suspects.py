"""The rules by which deaths of the process count against work. There is no I/O here.

Work that was computing at a death becomes a *suspect*. That proves little, as anything may have
ended the process. So the next process first runs for a while without the suspects, and then gives
each a *trial*: it runs the work, apart from other suspects. Work that gets to its end is cleared.
Work that is computing on trial at another death, and has not moved on since, is *guilty*.

That may still be bad luck. So guilty work is isolated only for a time, and is then tried again. The
time grows so fast with each death that work which is really fatal causes only a few more.
"""

from collections.abc import Set

from msgspec import Struct, field

DEATHS_TO_ISOLATE = 2
MOVES_MAX = 3
"""Work that moves a little between all its deaths must not cause them for ever."""
FIRST_ISOLATION_S = 60.0
_ISOLATION_GROWTH = 30
_ISOLATION_MAX_S = 365 * 86_400.0
_SUSPECTS_MAX = 1000


class Suspect(Struct, array_like=True):
    """The evidence against one piece of work."""

    deaths: int = 1
    """The death that made it a suspect, and those on trial since."""
    deaths_reported: int = 0
    """How many deaths there had been when it was last isolated."""
    is_on_trial: bool = False
    position: int = 0
    """Where its last trial began."""
    moves: int = 0
    """How often a death on trial has not counted, because it had moved on."""

    @property
    def is_guilty(self) -> bool:
        """Whether it must be isolated, and not be tried."""
        return self.deaths >= DEATHS_TO_ISOLATE and self.deaths > self.deaths_reported

    @property
    def isolation_s(self) -> float:
        growth: int = _ISOLATION_GROWTH ** (self.deaths - DEATHS_TO_ISOLATE)
        return min(FIRST_ISOLATION_S * growth, _ISOLATION_MAX_S)

    def note_position(self, position: int) -> None:
        """If it has moved on since its trial began, the last death was the first at this position."""
        if self.is_guilty and position != self.position and self.moves < MOVES_MAX:
            self.moves += 1
            self.deaths = 1
            self.deaths_reported = 0
        self.position = position


class Evidence(Struct, array_like=True):
    """What one process passes on to the next, if it dies."""

    suspects: dict[int, Suspect] = field(default_factory=dict)
    """By the key of the work."""

    def add_death(self, computing: Set[int]) -> None:
        """Take account of a death, at which the work with these keys was computing."""
        for key, suspect in self.suspects.items():
            if suspect.is_on_trial and key in computing:
                suspect.deaths += 1
            suspect.is_on_trial = False
        for key in computing - self.suspects.keys():
            self.suspects[key] = Suspect()
        self._forget_oldest()

    def add_isolation(self, key: int, deaths: int) -> None:
        """Take account of an open incident, which outlasts a clean stop and a change of node."""
        suspect = self.suspects.setdefault(key, Suspect())
        suspect.deaths = max(suspect.deaths, deaths)
        suspect.deaths_reported = deaths
        self._forget_oldest()

    def _forget_oldest(self) -> None:
        while len(self.suspects) > _SUSPECTS_MAX:
            del self.suspects[next(iter(self.suspects))]
