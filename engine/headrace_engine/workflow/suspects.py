"""The rules by which deaths of the process count against work. There is no I/O here.

Work that was computing at a death becomes a *suspect*. That proves little, as anything may have
ended the process. So the next process first runs for a while without the suspects, and then gives
each a *trial*: it runs the work, apart from other suspects. Work that gets to its end is cleared.
Work that kills the process does so at every trial, and never while it is held back.
"""

from msgspec import Struct, field

from headrace_broker.computing import Snapshot

TRIALS_MAX = 4
"""This many deaths on trial prove guilt, even if none of them points to the work alone."""
_SUSPECTS_MAX = 1000


class Suspect(Struct, array_like=True):
    """The evidence against one piece of work."""

    is_doubted: bool = False
    """Whether the process has lately died without it too. Its guilt then takes one more death."""
    is_on_trial: bool = False
    deaths: int = 0
    """How often the process has died while this work was computing on trial."""
    clear_deaths: int = 0
    """At how many of those it was using the processor, and no other work was computing."""

    @property
    def is_guilty(self) -> bool:
        return self.clear_deaths > self.is_doubted or self.deaths >= TRIALS_MAX + self.is_doubted


class Evidence(Struct, array_like=True):
    """What one process passes on to the next, if it dies."""

    suspects: dict[int, Suspect] = field(default_factory=dict)
    """By the key of the work."""
    has_unexplained_death: bool = False
    """Whether the process has lately died with nothing on trial."""

    def add_death(self, computing: Snapshot) -> None:
        """Take account of a death, at which that work was computing."""
        suspects = self.suspects
        tried = {key for key in computing.keys if key in suspects and suspects[key].is_on_trial}
        for key, suspect in list(suspects.items()):
            suspect.is_on_trial = False
            if key in tried:
                suspect.deaths += 1
                suspect.clear_deaths += computing.keys == {key} and not computing.is_idle
            elif suspect.is_guilty or tried:
                continue
            elif computing.keys:
                suspect.is_doubted = True  # Two pieces of work may each be fatal.
            else:
                del suspects[key]  # The process dies with no work computing at all.
        for key in computing.keys - suspects.keys():
            suspects[key] = Suspect(is_doubted=self.has_unexplained_death)
        self.suspects = dict(list(suspects.items())[-_SUSPECTS_MAX:])
        self.has_unexplained_death = not tried
