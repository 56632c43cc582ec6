"""Which endpoints stand behind each logical name, and which to prefer."""

from collections.abc import Collection

from headrace_broker.calls import Endpoint

DEMOTION_FIRST_S, DEMOTION_MAX_S = 0.5, 30.0


class Member:
    """An endpoint of a service, and how it has been doing."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.demotion_s = 0.0
        self.demoted_until = 0.0

    def answered(self) -> None:
        self.demotion_s = self.demoted_until = 0.0

    def demote(self, now: float, at_least_s: float = 0.0) -> None:
        """Put it behind the others for a while. The first call after that is its trial."""
        if now >= self.demoted_until:
            self.demotion_s = min(
                max(self.demotion_s * 2, DEMOTION_FIRST_S, at_least_s), DEMOTION_MAX_S
            )
            self.demoted_until = now + self.demotion_s


class Registry:
    def __init__(self) -> None:
        self._members: dict[str, list[Member]] = {}
        self._turns: dict[str, int] = {}

    def add(self, service: str, endpoint: Endpoint) -> None:
        self._members.setdefault(service, []).append(Member(endpoint))

    def remove(self, service: str, endpoint: Endpoint) -> None:
        self._members[service] = [
            m for m in self._members.get(service, ()) if m.endpoint is not endpoint
        ]
        if not self._members[service]:
            del self._members[service]
            self._turns.pop(service, None)

    def endpoints(self, service: str) -> list[Endpoint]:
        return [member.endpoint for member in self._members.get(service, ())]

    def ranked(
        self, service: str, now: float, avoid: Collection[str], prefer: str | None
    ) -> list[Member]:
        """Every endpoint, best first. Equals take turns."""
        members = self._members.get(service, [])
        if len(members) < 2:
            return members
        turn = self._turns[service] = (self._turns.get(service, -1) + 1) % len(members)
        return sorted(
            members[turn:] + members[:turn],
            key=lambda member: (
                member.endpoint.address != prefer,
                member.endpoint.address in avoid,
                member.demoted_until > now,
            ),
        )
