"""A REST service that knows nothing of Headrace: `rest_server.py LOG`. It wants the key in $KEY."""

import base64
import json
import os
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

KEY = os.environ["KEY"]


def note(**entry):
    os.write(log, json.dumps(entry).encode() + b"\n")


class Handler(BaseHTTPRequestHandler):
    """Logs each request, checks its key, and gives the reply that its path asks for."""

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


if __name__ == "__main__":
    log = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
