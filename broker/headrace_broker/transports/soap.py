"""SOAP from a WSDL, with no stubs. zeep writes and reads the messages, and `Site` carries them."""

import asyncio
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import requests
import zeep
from anyio import to_thread
from yarl import URL
from zeep import xsd
from zeep.wsdl.bindings.soap import SoapBinding

from headrace_broker.calls import Endpoint, Request
from headrace_broker.faults import FailedError, NeverSentError, applied, failed, rejected
from headrace_broker.kit.encoding import decode_exactly
from headrace_broker.signatures import Offer, Signature, no_such
from headrace_broker.transports import templates
from headrace_broker.transports.http import KINDS, HttpClient, Response, Site, call_headers, parse
from headrace_broker.transports.soap_values import for_zeep, from_zeep, strictly
from headrace_dscl.errors import InvalidError

_LOAD_TIMEOUT_S = 20.0
_REDIRECTS_MAX = 5
_XML_DECLARATION = re.compile(r"\A\s*<\?xml\s[^>]*\?>")
_GIVE_URL = "give the service a url in headrace.toml"


class _Transport(zeep.Transport):  # type: ignore[misc]
    """Keeps zeep off the network: it loads through `load`, and returns a message unsent."""

    def __init__(self, load: Callable[[str], bytes]) -> None:
        super().__init__()
        self.load = load

    def post(self, address: str, message: bytes, headers: dict[str, str]) -> Any:
        return message, headers


class _Port(NamedTuple):
    """One SOAP port of a WSDL, with its zeep binding and its address."""

    port_type: str
    binding: Any
    url: str


class SoapEndpoint(Endpoint):
    """A SOAP service, whose operations are read from its WSDL before the first call."""

    capacity: int | None = 64
    may_only_acknowledge = True

    def __init__(
        self, service: str, wsdl: Site | Path, site: Site | None, http: HttpClient
    ) -> None:
        """Calls go to `site`, or without one to where the WSDL says."""
        self._wsdl = wsdl
        self._site = site
        self._http = http
        self._wsdl_site = wsdl if isinstance(wsdl, Site) else None
        named = site or self._wsdl_site
        self.address = named.address if named else f"soap://{service}"
        self._loading = asyncio.Lock()
        self._client: Any = None
        self._ports: list[_Port] = []

    async def prepare(self) -> None:
        async with self._loading:
            if self.offer is None:
                await self._load()

    async def _load(self) -> None:
        """Read the WSDL on a thread, and build the offer from its ports."""
        loop = asyncio.get_running_loop()

        def load(location: str) -> bytes:
            if location.startswith(("http://", "https://")):
                job = self._download(location)
                return asyncio.run_coroutine_threadsafe(job, loop).result(_LOAD_TIMEOUT_S)
            if self._wsdl_site:
                raise ValueError("a WSDL from a URL may not import a file")
            return Path(location).read_bytes()

        def read() -> Any:
            location = self._wsdl_site.url if self._wsdl_site else self._wsdl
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
            hidden = self._wsdl_site.secrets.hide_text(message) if self._wsdl_site else message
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
        """Fetch a WSDL or a schema that it imports, following redirects within the origin."""
        site = self._wsdl_site or Site(self._http, location)
        url = parse(location)
        for _ in range(_REDIRECTS_MAX):
            response = await site.fetch("GET", url.with_user(None), {})
            url = url.join(URL(response.headers.get("Location", "")))
            if not (300 <= response.status < 400 and site.is_same_origin(url)):
                break
        if response.status != 200:
            raise response.failure()
        return _xml_of(response)

    def _port(self, request: Request) -> _Port:
        """Return the port that offers a request's operation, within its port type if it names one."""
        wanted = request.port_type.rpartition("}")[2].rpartition(":")[2]
        ports = [port for port in self._ports if not wanted or port.port_type == wanted]
        if wanted and not ports:
            raise rejected(no_such("portType", wanted, {port.port_type for port in self._ports}))
        offering = [port for port in ports if request.operation in port.binding.all()]
        if not offering:
            known = {name for port in ports for name in port.binding.all()}
            raise rejected(no_such(f"operation of {wanted}", request.operation, known))
        types = sorted({port.port_type for port in offering})
        if len(types) > 1:
            message = f"{request.operation!r} is in {' and '.join(types)}"
            raise failed("rejected", message, "choose one with portType")
        return offering[0]

    def _destination(self, port: _Port) -> tuple[Site, URL]:
        """Return where to send a call. The WSDL cannot direct credentials to another origin."""
        if self._site:
            return self._site, self._site.url
        try:
            site = Site(self._http, port.url)
        except InvalidError:
            raise failed("error", "the WSDL has no address to call", _GIVE_URL) from None
        if self._wsdl_site and self._wsdl_site.is_same_origin(site.url):
            return self._wsdl_site, site.url
        if self._wsdl_site and self._wsdl_site.headers:
            address = self._wsdl_site.secrets.hide_text(site.address)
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
        values = decode_exactly(await request.json(spare))
        message, headers = await asyncio.to_thread(self._write, port, request.operation, values)
        site, url = self._destination(port)
        response = await site.fetch("POST", url, call_headers(request) | headers, message)
        if KINDS.get(response.status) in ("denied", "unavailable"):
            raise response.failure()
        return await asyncio.to_thread(self._read, port, request.operation, response)

    def _write(self, port: _Port, operation: str, values: dict[str, Any]) -> Any:
        """Return the SOAP envelope and the HTTP headers of a call."""
        try:
            values = for_zeep(values, getattr(port.binding.get(operation).input.body, "type", None))
            with self._client.settings(raw_response=True):
                return port.binding.send(self._client, {"address": port.url}, operation, (), values)
        except Exception as error:
            hint = "compare the parameters with the WSDL"
            raise failed("rejected", f"{operation} cannot take that: {error}", hint) from None

    def _read(self, port: _Port, name: str, response: Response) -> Any:
        """Return the result in a SOAP response, or raise its fault."""
        operation = port.binding.get(name)
        is_empty = response.is_success and not response.body.strip()
        if is_empty and (operation.output is None or response.status != 200):
            return None
        for_reading = requests.Response()  # zeep reads only this class.
        for_reading.status_code = response.status
        for_reading.headers.update(response.headers)
        try:
            for_reading._content = _xml_of(response)
            with strictly():
                result = from_zeep(port.binding.process_reply(self._client, operation, for_reading))
        except zeep.exceptions.Fault as fault:
            if not fault.code:
                raise _not_soap(response, "it has no fault") from None
            code = str(fault.code).rpartition(":")[2]
            is_client_fault = code.partition(".")[0] in ("Client", "Sender")
            message = response.secrets.hide_text(f"{code}: {fault.message}")
            raise failed(
                "rejected" if is_client_fault else "error", message, "", response.status
            ) from None
        except Exception as error:
            if response.is_success and operation.output is None:
                return None  # A one-way operation has no reply to read.
            why = response.secrets.hide_text(str(error)).partition("\n")[0][:200]
            raise _not_soap(response, why) from None
        return response.secrets.hide_in(result) if response.secrets.values else result


def _xml_of(response: Response) -> bytes:
    """Return the body for a parser. By RFC 7303, Content-Type's charset overrides the XML's."""
    is_multipart = response.headers.get("Content-Type", "").lower().startswith("multipart/")
    if not response.charset or is_multipart:
        return response.body
    return _XML_DECLARATION.sub("", response.text()).encode()


def _not_soap(response: Response, why: str) -> FailedError:
    if not response.is_success:
        return response.failure()
    message = f"the reply is not what the WSDL says ({why}): {response.message()[:200]}"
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
    if operation.input.header.type.elements:
        optional.append("_soapheaders")
    takes_any = bool(kind) and not hasattr(kind, "elements")
    return Signature(tuple(required), tuple(optional), takes_any)
