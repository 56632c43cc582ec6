"""A SOAP 1.1 service that knows nothing of Headrace: `soap_server.py LOG`. It wants the key in $KEY.

It serves billing.wsdl, and validates each request and each reply against the schema in that file.
It uses lxml alone, so a mistake in the client's library, zeep, cannot cancel itself out here.
"""

import json
import os
import sys
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from lxml import etree
from lxml.builder import E, ElementMaker

ENVELOPE = "http://schemas.xmlsoap.org/soap/envelope/"
NAMESPACES = {None: "urn:billing"}
WSDL = Path(__file__).with_name("billing.wsdl").read_text()
# The schema is written out and read again to bring along the prefixes that the WSDL declares.
SCHEMA = etree.XMLSchema(etree.XML(etree.tostring(etree.XML(WSDL.encode()).find(".//{*}schema"))))

soap = ElementMaker(namespace=ENVELOPE, nsmap={"soap": ENVELOPE})
billing = ElementMaker(namespace="urn:billing", nsmap={"b": "urn:billing"})


class FaultError(Exception):
    """A SOAP fault. Its arguments are the code and the message."""


def bill(request, headers):
    lines = request.findall("lines", NAMESPACES)
    if not lines:
        raise FaultError("Client.Empty", "nothing to bill")
    invoice = billing.billResult()
    if customer := request.findtext("customer", namespaces=NAMESPACES):
        invoice.append(billing.customer(customer))
    total = sum(Decimal(line.findtext("price", "0", NAMESPACES)) for line in lines)
    invoice.append(billing.total(format(total, "f")))
    if due := request.findtext("due", namespaces=NAMESPACES):
        invoice.append(billing.due(due))
    items = [billing.string(line.findtext("item", "", NAMESPACES)) for line in lines]
    invoice.append(billing("items", *items))
    return billing.billResponse(invoice)


def negate(request, headers):
    flag = request.findtext("flag", namespaces=NAMESPACES).strip() in ("true", "1")
    return billing.negateResponse(billing.negateResult("false" if flag else "true"))


def crash(request, headers):
    raise FaultError("Server", f"down for {headers['X-API-Key']}")


OPERATIONS = {"bill": bill, "negate": negate, "crash": crash}


def perform(message, headers):
    """Return the content of the reply's body, or raise `FaultError`."""
    if headers.get_content_type() != "text/xml":
        raise FaultError("Client", "SOAP 1.1 is sent as text/xml")
    try:
        envelope = etree.XML(message)
    except etree.XMLSyntaxError as error:
        raise FaultError("Client.XMLSyntaxError", str(error)) from None
    if envelope.tag != f"{{{ENVELOPE}}}Envelope":
        raise FaultError("VersionMismatch", "this is not a SOAP 1.1 envelope")
    requests = envelope.findall(f"{{{ENVELOPE}}}Body/*")
    if len(requests) != 1:
        raise FaultError("Client", "the body must hold one element")
    [request] = requests
    if not SCHEMA.validate(request):
        raise FaultError("Client.SchemaValidationError", SCHEMA.error_log.last_error.message)
    name = etree.QName(request).localname
    if name not in OPERATIONS or headers["SOAPAction"] != f'"{name}"':
        raise FaultError("Client", f"the SOAPAction is not that of an operation {name}")
    reply = OPERATIONS[name](request, headers)
    SCHEMA.assertValid(reply)
    return reply


class Handler(BaseHTTPRequestHandler):
    """Logs each request, and serves the WSDL and the operations to those who have the key."""

    def do_GET(self):
        if self.admit():
            url = f"http://127.0.0.1:{self.server.server_port}/"
            self.reply(200, WSDL.replace("SERVER_URL", url).encode())

    def do_POST(self):
        message = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.admit():
            return
        try:
            content = perform(message, self.headers)
            status = 200
        except FaultError as fault:
            code, text = fault.args
            content = soap.Fault(E.faultcode(f"soap:{code}"), E.faultstring(text))
            status = 500
        self.reply(status, etree.tostring(soap.Envelope(soap.Body(content)), encoding="utf-8"))

    def admit(self):
        """Log the request, and return whether it has the key. If it does not, reply with 401."""
        entry = {"method": self.command, "key": self.headers["Idempotency-Key"]}
        with Path(sys.argv[1]).open("a") as log:
            log.write(json.dumps(entry) + "\n")
        if self.headers["X-API-Key"] == os.environ["KEY"]:
            return True
        self.reply(401, b"who are you?", "text/plain")
        return False

    def reply(self, status, body, media_type="text/xml"):
        self.send_response(status)
        self.send_header("Content-Type", f"{media_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    Path(sys.argv[1]).touch()
    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
