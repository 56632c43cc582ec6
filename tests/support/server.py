"""A real `headrace serve`, and plain HTTP to it."""

import http.client
import json
import socket
from contextlib import closing
from dataclasses import dataclass

import psutil

from support.shell import wait_until

TOKEN = "the-admin-token"


@dataclass
class Reply:
    """An HTTP response, read whole."""

    status: int
    media_type: str
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def lines(self):
        return [json.loads(line) for line in self.body.splitlines()]


class Server:
    """A `headrace serve` process on a free port. Call it to make an HTTP request as the admin."""

    def __init__(self, shell, name="server"):
        self.shell, self.log = shell, shell.folder / f"{name}.log"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        shell.env |= {"HEADRACE_URL": self.url, "HEADRACE_TOKEN": TOKEN}

    def start(self, *options):
        with self.log.open("w") as log:
            # Linux shares the cores among sessions, so its workers then yield only to this server.
            self.process = self.shell.start(
                "serve", "--port", self.port, *options, stderr=log, start_new_session=True
            )
        wait_until(lambda: '"url"' in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0

    def restart(self, *options):
        self.process.kill()
        self.process.wait()
        return self.start(*options)

    @property
    def has_query_worker(self):
        children = psutil.Process(self.process.pid).children()
        return any("headrace_services.warehouse.worker" in child.cmdline() for child in children)

    def connect(self, method, path, body=None, token=TOKEN, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = (
            body.encode()
            if isinstance(body, str)
            else body
            if isinstance(body, bytes | None)
            else json.dumps(body)
        )
        connection.request(
            method, path, data, headers | ({"Authorization": f"Bearer {token}"} if token else {})
        )
        return connection

    def __call__(self, method, path, body=None, **options):
        with closing(self.connect(method, path, body, **options)) as connection:
            response = connection.getresponse()
            return Reply(response.status, response.headers.get_content_type(), response.read())

    def ok(self, method, path, body=None, **options):
        reply = self(method, path, body, **options)
        assert reply.status < 300, reply.body
        return reply.json if reply.body else None

    def submit(self, text, query=""):
        return self.ok("POST", f"/v1/runs?{query}", text)["id"]

    def run(self, name, wait="0s"):
        return self.ok("GET", f"/v1/runs/{name}?wait={wait}")

    def publish(self, stream, events, **headers):
        body = "".join(
            (event if isinstance(event, str) else json.dumps(event)) + "\n" for event in events
        )
        return self.ok(
            "POST",
            f"/v1/streams/{stream}/events",
            body,
            Content_Type="application/x-ndjson",
            **headers,
        )

    def events(self, stream, at_least=0):
        wait_until(lambda: len(self("GET", f"/v1/streams/{stream}/events").lines) >= at_least)
        return self("GET", f"/v1/streams/{stream}/events").lines

    def register(self, service, endpoint, **more):
        return self.ok(
            "PUT", f"/v1/services/{service}/endpoints/one", {"url": endpoint.url, **more}
        )
