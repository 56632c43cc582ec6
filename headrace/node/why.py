"""`why`: for a run, an alert or a stream."""

from typing import Any

import msgspec
from msgspec.structs import asdict

from headrace.node.alerts import Alerts
from headrace_engine.runtime.scheduler import Scheduler, UnknownError
from headrace_services.diagnosis.evidence import EvidenceSource
from headrace_services.diagnosis.root_cause import DISK, RootCauseAnalysis
from headrace_services.diagnosis.services import outage


class Why:
    def __init__(self, evidence: EvidenceSource, runs: Scheduler, alerts: Alerts) -> None:
        self.evidence, self._runs, self._alerts = evidence, runs, alerts

    async def run(self, name: str) -> dict[str, Any]:
        async with self._runs.hold(name) as run:
            analysis = RootCauseAnalysis(self.evidence)
        await analysis.about_run(run)
        return await analysis.answer()

    async def stream(self, name: str) -> dict[str, Any]:
        analysis = RootCauseAnalysis(self.evidence)
        if not (
            await analysis.upstream.of_stream(name) or name in self.evidence.engine.heads.values
        ):
            raise UnknownError(f"no stream is named {name!r}")
        await analysis.upstream.about_fields(name)
        return await analysis.answer()

    async def alert(self, name: str) -> dict[str, Any]:
        """Of several with that name, the newest."""
        alert = self._alerts.find(name)[-1]
        if not alert.event.run:
            return await self.own_alert(alert.event.name, alert.event.key)
        analysis, row = RootCauseAnalysis(self.evidence), msgspec.json.decode(alert.event.row)
        await analysis.about_alert(asdict(alert.event) | {"row": row}, alert.source.activity)
        return await analysis.answer()

    async def own_alert(self, name: str, key: dict[str, str]) -> dict[str, Any]:
        analysis = RootCauseAnalysis(self.evidence)
        if run := "run" in key and await self.evidence.find(key["run"]):
            await analysis.troubles(run)
        elif name.endswith("dead-letters"):
            await analysis.upstream.about_letters()
        elif "service" in key or name.endswith("disk-low"):
            suspect = outage(self.evidence, key["service"], []) if "service" in key else DISK
            analysis.case.suspect(name, analysis.case.saw(name, f"the alert {name}"), suspect)
        return await analysis.answer()
