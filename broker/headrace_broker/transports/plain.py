"""Services that follow Headrace's own conventions for HTTP and JSON."""

from typing import Any
from urllib.parse import quote

from headrace_broker.calls import Request
from headrace_broker.faults import applied, failed
from headrace_broker.transports.http import HttpEndpoint, call_headers

_ROUTES = {
    "invoke": ("POST", "/{}"),
    "create": ("POST", "/instances"),
    "query": ("GET", "/sde/{}"),
    "destroy": ("DELETE", ""),
}


class PlainEndpoint(HttpEndpoint):
    """An HTTP service that takes each operation as a POST of JSON to `/<operation>`."""

    async def send(self, request: Request, handle: str) -> Any:
        method, path = _ROUTES[request.verb]
        if request.operation in (".", ".."):
            raise failed("rejected", f"{request.operation!r} is no name of an operation")
        base = self.site.reveal(handle) if handle else None
        if base and "Authorization" in self.site.headers:
            base = base.with_user(None)
        url = self.site.under(path.format(quote(request.operation, safe="")), base)
        body = await request.json() if method == "POST" else None
        response = await self.site.exchange(method, url, call_headers(request), body)
        if request.verb == "destroy" and response.is_success:
            return None
        result = response.result()
        if request.verb != "create":
            return result
        made = result.get("handle") if isinstance(result, dict) else None
        if not (isinstance(made, str) and made.startswith(("/", "http://", "https://"))):
            hint = 'answer {"handle": "<URL>"}'
            raise applied(failed("error", "the factory's reply has no handle", hint))
        if made.startswith("/"):
            return (handle.rstrip("/") or self.address) + made
        return made
