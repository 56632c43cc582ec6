"""A plain HTTP service for tests: `endpoint.py LOG [DIE_AT]`. It logs each call, and dies in call DIE_AT.

With "first to 3", only the first of several to get that far dies.
"""

import itertools
import json
import os
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

numbers, counters, polls = itertools.count(1), {}, itertools.count(1)


def is_first():
    try:
        Path("one has died").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Handler(BaseHTTPRequestHandler):
    """Logs each request, and serves the operations that the examples and tests call."""

    def reply(self, value, status=200, **headers):
        self.send_response(status)
        for name, text in headers.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(value if isinstance(value, bytes) else json.dumps(value).encode())

    def answer(self):
        text = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        entry = {"method": self.command, "path": self.path, "body": text}
        entry |= {"key": self.headers["Idempotency-Key"], "trace": self.headers["traceparent"]}
        entry["who"] = self.headers["X-Who"]
        os.write(log, json.dumps(entry).encode() + b"\n")
        number = next(numbers)
        if sys.argv[2:] == [str(number)] or (sys.argv[2:] == [f"first to {number}"] and is_first()):
            os.kill(os.getpid(), signal.SIGKILL)
        body = json.loads(text or "{}")
        match self.command, self.path.strip("/").split("/"):
            case "POST", ["add"]:
                self.reply(body["a"] + body["b"])
            case "POST", ["to_celsius"]:
                time.sleep(0.02)
                self.reply([row | {"celsius": (row["value"] - 32) / 1.8} for row in body["rows"]])
            case "POST", ["status"]:
                self.reply(b"as you wished", body["code"], Location="/add")
            case "POST", ["sleep"]:
                time.sleep(body["seconds"])
                self.reply("rested")
            case "GET", ["health"]:
                self.reply(b"", 503 if Path("sick").exists() else 200)
            case "POST", ["slowly"]:
                self.reply(b"", 202, Location="/result")
            case "GET", ["result"]:
                self.reply(*((b"", 202) if next(polls) < 3 else ("at last",)))
            case "POST", ["instances"]:
                counters[name := str(len(counters))] = body["start"]
                self.reply({"handle": f"http://{self.headers['Host']}/c/{name}"})
            case "POST", ["c", name, "bump"]:
                counters[name] += body["by"]
                self.reply(None)
            case "GET", ["c", name, "sde", "value"]:
                self.reply(counters[name])
            case "DELETE", ["c", name]:
                self.reply(b"", 204)
            case _:
                self.reply(b"no such thing", 404)

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    log = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
