"""What `headrace why` asks for: the root-cause analysis of a run, an alert or a stream.

The analysis itself is in `headrace_services.diagnosis`. This module finds what a name refers to,
and chooses where the analysis starts.
"""

import msgspec
from msgspec.structs import asdict

from headrace.node.alerts import Alerts
from headrace_engine.runtime.scheduler import Scheduler, UnknownError
from headrace_services.diagnosis.answer import Diagnoses
from headrace_services.diagnosis.evidence import EvidenceSource
from headrace_services.diagnosis.root_cause import RootCauseAnalysis
from headrace_services.diagnosis.runs import DISK
from headrace_services.diagnosis.services import outage


class Diagnoser:
    """Starts a root-cause analysis from a run, a stream or an alert, and returns its diagnoses."""

    def __init__(self, evidence: EvidenceSource, runs: Scheduler, alerts: Alerts) -> None:
        self.evidence = evidence
        self._runs = runs
        self._alerts = alerts

    async def run(self, name: str) -> Diagnoses:
        async with self._runs.hold(name) as run:
            analysis = RootCauseAnalysis(self.evidence)
        await analysis.about_run(run)
        return await analysis.answer()

    async def stream(self, name: str) -> Diagnoses:
        analysis = RootCauseAnalysis(self.evidence)
        symptoms = await analysis.streams.of_stream(name)
        if not symptoms and name not in self.evidence.engine.heads.values:
            raise UnknownError(f"no stream is named {name!r}")
        await analysis.streams.about_fields(name)
        return await analysis.answer()

    async def alert(self, name: str) -> Diagnoses:
        """Diagnose a firing alert. If several have this name, take the newest."""
        alert = self._alerts.find(name)[-1]
        if not alert.event.run:
            return await self.own_alert(alert.event.name, alert.event.key)
        event = asdict(alert.event) | {"row": msgspec.json.decode(alert.event.row)}
        analysis = RootCauseAnalysis(self.evidence)
        await analysis.about_alert(event, alert.source.activity)
        return await analysis.answer()

    async def own_alert(self, name: str, key: dict[str, str]) -> Diagnoses:
        """Diagnose an alert that the health monitor has raised, or is about to raise."""
        analysis = RootCauseAnalysis(self.evidence)
        run = await self.evidence.find(key["run"]) if "run" in key else None
        if run:
            await analysis.about_run_alone(run)
        elif name == "headrace.dead-letters":
            await analysis.streams.about_dead_letters()
        elif "service" in key or name == "headrace.disk-low":
            suspect = outage(self.evidence, key["service"], []) if "service" in key else DISK
            symptom = analysis.graph.add_symptom(name, f"the alert {name}")
            analysis.graph.add_suspect(name, symptom, suspect)
        return await analysis.answer()
