"""Services that know nothing of Headrace: `foreign.py rest|soap LOG`. Each wants the key in $KEY."""

import base64
import json
import os
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote
from wsgiref.simple_server import WSGIRequestHandler, make_server

KEY = os.environ["KEY"]


def note(**entry):
    os.write(log, json.dumps(entry).encode() + b"\n")


class Rest(BaseHTTPRequestHandler):
    def reply(self, value, status=200, **headers):
        self.send_response(status)
        for name, text in headers.items():
            self.send_header(name.replace("_", "-"), text)
        self.end_headers()
        self.wfile.write(value if isinstance(value, bytes) else json.dumps(value).encode())

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        note(method=self.command, path=self.path, body=body)
        if (key := self.headers["X-API-Key"]) != KEY:
            return self.reply(f"the key {key} is wrong".encode(), 401)
        match self.path.partition("?")[0].strip("/").split("/")[1:]:
            case ["echo", status]:
                forms = [key, quote(key, safe=""), base64.b64encode(f"k:{key}".encode()).decode()]
                text = json.dumps({"seen": forms, key: 1}).replace("/", "\\/")
                self.reply(text.encode(), int(status))
            case ["page"]:
                self.reply(f"<html>{'x' * 185}{key}".encode(), Content_Type="application/json")
            case ["endless"]:
                self.reply(b"[")
                with suppress(OSError):
                    while True:
                        self.wfile.write(b"1," * 2**19)
            case ["deep"]:
                self.reply(b"[" * 100_000 + b"]" * 100_000)
            case ["jobs"]:
                self.reply(b"", 202, Location="/v2/jobs/1")
            case ["jobs", "1"]:
                self.reply(b"", 303, Location="/v2/results/1")
            case ["elsewhere"]:
                self.reply(b"", 202, Location="http://localhost:1/job")
            case _:
                self.reply({"method": self.command, "path": self.path, "body": body})
        return None

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


def soap_server():
    import spyne as s
    from spyne.protocol.soap import Soap11
    from spyne.server.wsgi import WsgiApplication

    class Line(s.ComplexModel):
        item, price = s.Unicode, s.Decimal

    class Invoice(s.ComplexModel):
        customer, total, due, items = s.Unicode, s.Decimal, s.Date, s.Array(s.Unicode)

    class Billing(s.ServiceBase):
        __port_types__ = ["Invoices"]

        @s.rpc(
            s.Unicode,
            Line.customize(max_occurs="unbounded"),
            s.Date,
            _returns=Invoice,
            _port_type="Invoices",
        )
        def bill(ctx, customer, lines, due):
            if not lines:
                raise s.Fault("Client.Empty", "nothing to bill")
            total = sum(line.price for line in lines)
            return Invoice(customer=customer, total=total, due=due, items=[x.item for x in lines])

        @s.rpc(s.Boolean, _returns=s.Boolean, _port_type="Invoices")
        def negate(ctx, flag):
            return not flag

    class Admin(s.ServiceBase):
        __port_types__ = ["Admin"]

        @s.rpc(_returns=s.Unicode, _port_type="Admin")
        def crash(ctx):
            raise s.Fault("Server", f"down for {ctx.transport.req['HTTP_X_API_KEY']}")

    inner = WsgiApplication(
        s.Application(
            [Billing, Admin],
            "urn:billing",
            in_protocol=Soap11(validator="lxml"),
            out_protocol=Soap11(),
        )
    )

    def guarded(environ, start):
        note(method=environ["REQUEST_METHOD"], key=environ.get("HTTP_IDEMPOTENCY_KEY"))
        if environ.get("HTTP_X_API_KEY") == KEY:
            return inner(environ, start)
        start("401 Unauthorized", [])
        return [b"who are you?"]

    quiet = type("Quiet", (WSGIRequestHandler,), {"log_message": lambda *_: None})
    return make_server("127.0.0.1", 0, guarded, handler_class=quiet)


if __name__ == "__main__":
    log = os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Rest) if sys.argv[1] == "rest" else soap_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
