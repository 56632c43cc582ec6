"""`why`: for a run, an alert or a stream."""

from typing import Any

import msgspec
from msgspec.structs import asdict

from headrace.node.alerts import Alerts
from headrace_engine.runs import Runs, UnknownError
from headrace_services.diagnosis.inquiry import DISK, Inquiry
from headrace_services.diagnosis.scene import Scene
from headrace_services.diagnosis.services import outage


class Why:
    def __init__(self, scene: Scene, runs: Runs, alerts: Alerts) -> None:
        self.scene, self._runs, self._alerts = scene, runs, alerts

    async def run(self, name: str) -> dict[str, Any]:
        async with self._runs.hold(name) as run:
            inquiry = Inquiry(self.scene)
        await inquiry.about_run(run)
        return await inquiry.answer()

    async def stream(self, name: str) -> dict[str, Any]:
        inquiry = Inquiry(self.scene)
        if not (await inquiry.upstream.of_stream(name) or name in self.scene.engine.heads.values):
            raise UnknownError(f"no stream is named {name!r}")
        await inquiry.upstream.about_fields(name)
        return await inquiry.answer()

    async def alert(self, name: str) -> dict[str, Any]:
        """Of several with that name, the newest."""
        alert = self._alerts.find(name)[-1]
        if not alert.event.run:
            return await self.own_alert(alert.event.name, alert.event.key)
        inquiry, row = Inquiry(self.scene), msgspec.json.decode(alert.event.row)
        await inquiry.about_alert(asdict(alert.event) | {"row": row}, alert.source.activity)
        return await inquiry.answer()

    async def own_alert(self, name: str, key: dict[str, str]) -> dict[str, Any]:
        inquiry = Inquiry(self.scene)
        if run := "run" in key and await self.scene.find(key["run"]):
            await inquiry.troubles(run)
        elif name.endswith("dead-letters"):
            await inquiry.upstream.about_letters()
        elif "service" in key or name.endswith("disk-low"):
            suspect = outage(self.scene, key["service"], []) if "service" in key else DISK
            inquiry.case.suspect(name, inquiry.case.saw(name, f"the alert {name}"), suspect)
        return await inquiry.answer()
