"""REST operations that the operator has named, as in `GET /customers/{id}?expand={expand}`."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

from yarl import URL

from headrace_broker.calls import Request
from headrace_broker.faults import failed
from headrace_broker.signatures import Offer, Signature
from headrace_broker.transports import templates
from headrace_broker.transports.http import HttpEndpoint, Site, call_headers
from headrace_dscl.errors import InvalidError

_WITH_BODY = ("POST", "PUT", "PATCH")
_WITHOUT_BODY = ("GET", "DELETE")


class _Operation:
    """One REST operation: a method, and templates for the path and the query."""

    def __init__(self, name: str, text: str) -> None:
        method, _, target = text.strip().partition(" ")
        path, _, query = target.strip().partition("?")
        self.method = method.upper()
        self.query = parse_qsl(query, keep_blank_values=True)
        if self.method not in _WITH_BODY + _WITHOUT_BODY or not path.startswith("/"):
            raise InvalidError(
                f"the operation {name!r} is not a method and a path",
                'write it like "GET /customers/{id}", or as a list for a command',
            )
        if "{" in templates.fill(path, dict.fromkeys(templates.names(path), "")):
            raise InvalidError(
                f"the path of {name!r} has a stray brace", "write a parameter like {id}"
            )
        self.path = quote(path, safe="/%:@!$&'()*+,;={}")
        required = tuple(dict.fromkeys(templates.names(self.path)))
        optional = {name: None for _, value in self.query for name in templates.names(value)}
        self.signature = Signature(required, tuple(n for n in optional if n not in required), True)
        self.named = {*required, *optional}

    def path_for(self, values: Mapping[str, Any]) -> str:
        path = templates.fill(self.path, values, partial(quote, safe=""))
        # Servers and proxies resolve these however they are encoded, which would be another route.
        for segment, template in zip(path.split("/"), self.path.split("/"), strict=True):
            if segment in ("", ".", "..") and segment != template:
                raise failed("rejected", f"{template} cannot be {segment!r} in a path")
        return path

    def query_for(self, request: Request) -> Iterator[tuple[str, str]]:
        """Yield the pairs of the query string.

        A null leaves its pair out, and a list repeats it.
        """
        values = request.parameters
        pairs: list[tuple[str, Any]] = []
        for key, template in self.query:
            slots = templates.names(template)
            if slots and template == f"{{{slots[0]}}}":
                pairs.append((key, values.get(slots[0])))
            elif all(values.get(name) is not None for name in slots):
                pairs.append((key, templates.fill(template, values)))
        if self.method in _WITHOUT_BODY:
            # A row's other columns do not belong in a URL, and no parameter overrides the operator.
            taken = {*self.named, *dict(self.query), *(request.columns if self.named else ())}
            pairs += [(name, value) for name, value in values.items() if name not in taken]
        for key, value in pairs:
            for item in value if isinstance(value, list) else [value]:
                if item is not None:
                    yield key, templates.as_text(item)


class RestEndpoint(HttpEndpoint):
    """An existing HTTP API, whose routes the operator has mapped to operations."""

    offer: Offer

    def __init__(self, site: Site, operations: Mapping[str, str]) -> None:
        super().__init__(site)
        self._operations = {name: _Operation(name, text) for name, text in operations.items()}
        self.offer = Offer({name: known.signature for name, known in self._operations.items()})

    async def send(self, request: Request, handle: str) -> Any:
        templates.validate(request, handle, self.offer)
        operation = self._operations[request.operation]
        if request.rows and operation.method in _WITHOUT_BODY:
            raise failed("rejected", f"a {operation.method} cannot carry a batch", 'use each="row"')
        url = self.site.under(operation.path_for(request.parameters))
        pairs = [pair for pair in operation.query_for(request) if pair[0] not in url.query]
        if query := urlencode(pairs, quote_via=quote):
            url = URL(f"{url}{'&' if url.query else '?'}{query}", encoded=True)
        body = await request.json(operation.named) if operation.method in _WITH_BODY else None
        response = await self.site.exchange(operation.method, url, call_headers(request), body)
        return response.result()
