"""SOAP from a WSDL, with no stubs. zeep writes and reads the messages, and `Site` carries them."""

import asyncio
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import requests
import zeep
from anyio import to_thread
from yarl import URL
from zeep import xsd
from zeep.wsdl.bindings.soap import SoapBinding

from headrace_broker.calls import Endpoint, Request
from headrace_broker.faults import FailedError, NeverSentError, applied, failed, rejected
from headrace_broker.signatures import Offer, Signature, no_such
from headrace_broker.transports import templates
from headrace_broker.transports.http import KINDS, Answer, HttpClient, Site, call_headers, parse
from headrace_broker.transports.soap_values import for_zeep, from_zeep, strictly
from headrace_dscl.errors import InvalidError

_LOAD_TIMEOUT_S = 20.0
_REDIRECTS_MAX = 5
_XML_DECLARATION = re.compile(r"\A\s*<\?xml\s[^>]*\?>")
_GIVE_URL = "give the service a url in headrace.toml"


class _Transport(zeep.Transport):  # type: ignore[misc]
    """Loads by a function of ours, and hands a message back in place of sending it."""

    def __init__(self, load: Callable[[str], bytes]) -> None:
        super().__init__()
        self.load = load

    def post(self, address: str, message: bytes, headers: dict[str, str]) -> Any:
        return message, headers


class _Port(NamedTuple):
    port_type: str
    binding: Any
    url: str


class SoapEndpoint(Endpoint):
    capacity: int | None = 64
    may_only_acknowledge = True

    def __init__(
        self, service: str, wsdl: Site | Path, site: Site | None, http: HttpClient
    ) -> None:
        """Calls go to `site`, or without one to where the WSDL says."""
        self._wsdl, self._site, self._http = wsdl, site, http
        self._home = wsdl if isinstance(wsdl, Site) else None
        named = site or self._home
        self.address = named.address if named else f"soap://{service}"
        self._loading = asyncio.Lock()
        self._client: Any = None
        self._ports: list[_Port] = []

    async def prepare(self) -> None:
        async with self._loading:
            if self.offer is None:
                await self._load()

    async def _load(self) -> None:
        loop = asyncio.get_running_loop()

        def load(location: str) -> bytes:
            if location.startswith(("http://", "https://")):
                job = self._download(location)
                return asyncio.run_coroutine_threadsafe(job, loop).result(_LOAD_TIMEOUT_S)
            if self._home:
                raise ValueError("a WSDL from a URL may not import a file")
            return Path(location).read_bytes()

        def read() -> Any:
            location = self._home.url if self._home else self._wsdl
            return zeep.Client(
                str(location), transport=_Transport(load), settings=zeep.Settings(forbid_dtd=True)
            )

        try:
            # anyio's threads are daemons, so a server that hangs does not hold up the exit.
            self._client = await to_thread.run_sync(read, abandon_on_cancel=True)
        except FailedError as error:
            if error.fault.kind == "denied":
                raise
            raise NeverSentError(f"cannot get the WSDL: {error.fault.message[:200]}") from None
        except (NeverSentError, TimeoutError) as error:
            raise NeverSentError(f"cannot get the WSDL: {str(error) or 'no answer'}") from None
        except Exception as error:
            message = f"cannot use the WSDL: {error}"
            hidden = self._home.secrets.hide_text(message) if self._home else message
            raise failed("error", hidden, "look at wsdl in headrace.toml") from None
        self._ports = [
            _Port(port.binding.port_name.localname, port.binding, port.binding_options["address"])
            for service in self._client.wsdl.services.values()
            for port in service.ports.values()
            if isinstance(port.binding, SoapBinding) and port.binding_options
        ]
        if not self._ports:
            message = "what wsdl names is no WSDL with a SOAP port"
            raise failed("error", message, "its URL usually ends in ?wsdl")
        operations: dict[str, Signature] = {}
        for port in self._ports:
            for name, operation in port.binding.all().items():
                if operation.input is None:
                    continue  # A notification, which only the server starts.
                signature = _signature(operation)
                agreed = operations.get(name, signature) == signature
                operations[name] = signature if agreed else Signature(takes_any=True)
        self.offer = Offer(operations)

    async def _download(self, location: str) -> bytes:
        site, url = self._home or Site(self._http, location), parse(location)
        for _ in range(_REDIRECTS_MAX):
            answer = await site.fetch("GET", url.with_user(None), {})
            url = url.join(URL(answer.headers.get("Location", "")))
            if not (300 <= answer.status < 400 and site.holds(url)):
                break
        if answer.status != 200:
            raise answer.failure()
        return _xml_of(answer)

    def _port(self, request: Request) -> _Port:
        ports, wanted = self._ports, request.port_type.rpartition("}")[2].rpartition(":")[2]
        if wanted and not (ports := [port for port in ports if port.port_type == wanted]):
            raise rejected(no_such("portType", wanted, {port.port_type for port in self._ports}))
        able = [port for port in ports if request.operation in port.binding.all()]
        if not able:
            known = {name for port in ports for name in port.binding.all()}
            raise rejected(no_such(f"operation of {wanted}", request.operation, known))
        if len(types := sorted({port.port_type for port in able})) > 1:
            message = f"{request.operation!r} is in {' and '.join(types)}"
            raise failed("rejected", message, "choose one with portType")
        return able[0]

    def _destination(self, port: _Port) -> tuple[Site, URL]:
        if self._site:
            return self._site, self._site.url
        try:
            site = Site(self._http, port.url)
        except InvalidError:
            raise failed("error", "the WSDL has no address to call", _GIVE_URL) from None
        if self._home and self._home.holds(site.url):
            return self._home, site.url
        if self._home and self._home.headers:
            address = self._home.secrets.hide_text(site.address)
            message = f"the WSDL sends calls to {address}, and the headers are not for there"
            raise failed("denied", message, _GIVE_URL)
        return site, site.url

    async def send(self, request: Request, handle: str) -> Any:
        await self.prepare()
        assert self.offer
        templates.validate(request, handle, self.offer)
        port = self._port(request)
        signature = _signature(port.binding.get(request.operation))
        spare = [name for name in request.columns if not signature.takes(name)]
        values = msgspec.json.decode(await request.json(spare))
        message, headers = await asyncio.to_thread(self._write, port, request.operation, values)
        site, url = self._destination(port)
        answer = await site.fetch("POST", url, call_headers(request) | headers, message)
        if KINDS.get(answer.status) in ("denied", "unavailable"):
            raise answer.failure()
        return await asyncio.to_thread(self._read, port, request.operation, answer)

    def _write(self, port: _Port, operation: str, values: dict[str, Any]) -> Any:
        try:
            values = for_zeep(values, getattr(port.binding.get(operation).input.body, "type", None))
            with self._client.settings(raw_response=True):
                return port.binding.send(self._client, {"address": port.url}, operation, (), values)
        except Exception as error:
            hint = "compare the parameters with the WSDL"
            raise failed("rejected", f"{operation} cannot take that: {error}", hint) from None

    def _read(self, port: _Port, name: str, answer: Answer) -> Any:
        operation = port.binding.get(name)
        is_empty = answer.is_success and not answer.body.strip()
        if is_empty and (operation.output is None or answer.status != 200):
            return None
        response = requests.Response()
        response.status_code = answer.status
        response.headers.update(answer.headers)
        try:
            response._content = _xml_of(answer)
            with strictly():
                result = from_zeep(port.binding.process_reply(self._client, operation, response))
        except zeep.exceptions.Fault as fault:
            if not fault.code:
                raise _not_soap(answer, "it has no fault") from None
            code = str(fault.code).rpartition(":")[2]
            is_ours = code.partition(".")[0] in ("Client", "Sender")
            message = answer.secrets.hide_text(f"{code}: {fault.message}")
            raise failed("rejected" if is_ours else "error", message, "", answer.status) from None
        except Exception as error:
            if answer.is_success and operation.output is None:
                return None  # A one-way operation has no reply to read.
            why = answer.secrets.hide_text(str(error)).partition("\n")[0][:200]
            raise _not_soap(answer, why) from None
        return answer.secrets.hide_in(result) if answer.secrets.values else result


def _xml_of(answer: Answer) -> bytes:
    """The body for a parser. By RFC 7303 a charset in Content-Type overrides the XML declaration."""
    is_multipart = answer.headers.get("Content-Type", "").lower().startswith("multipart/")
    if not answer.charset or is_multipart:
        return answer.body
    return _XML_DECLARATION.sub("", answer.text()).encode()


def _not_soap(answer: Answer, why: str) -> FailedError:
    if not answer.is_success:
        return answer.failure()
    message = f"the reply is not what the WSDL says ({why}): {answer.message()[:200]}"
    return applied(failed("error", message))


def _signature(operation: Any) -> Signature:
    kind = getattr(operation.input.body, "type", None)
    parts = dict([*getattr(kind, "elements", ()), *getattr(kind, "attributes", ())])
    # Those in a choice or in a group of their own are left for zeep to judge.
    sequences = [
        group for _, group in getattr(kind, "elements_nested", ()) if type(group) is xsd.Sequence
    ]
    required = [
        part.attr_name
        for group in sequences
        for part in group
        if isinstance(part, xsd.Element)
        and not (group.is_optional or part.is_optional or part.nillable)
    ]
    optional = [name for name in parts if name not in required]
    optional += ["_soapheaders"] * bool(operation.input.header.type.elements)
    return Signature((*required,), (*optional,), bool(kind) and not hasattr(kind, "elements"))
