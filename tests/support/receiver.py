"""A webhook receiver on a thread of the test."""

import json
import ssl
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

from support.shell import wait_until


@dataclass
class Post:
    """One request that the receiver has got, and the status that it answered with."""

    path: str
    headers: dict
    body: bytes
    at: float
    status: int = 0

    @property
    def json(self):
        return json.loads(self.body)


def tls_for(authority: trustme.CA, host):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(host).configure_cert(context)
    return context


class Receiver:
    """An HTTP server that records each POST, and answers with what `answer(post)` returns."""

    def __init__(self, authority=None, tls=False):
        """As a proxy it forwards nothing: it answers for each host, with that authority's certificate."""
        self.tunnels = []
        self.posts, self.answer = [], lambda post: 200
        """`answer` gives a status, or that, headers and perhaps a JSON value."""
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            """Records and answers a POST, also inside a CONNECT tunnel."""

            def do_CONNECT(self):
                receiver.tunnels.append(Post(self.path, dict(self.headers), b"", time.monotonic()))
                self.send_response(200)
                self.end_headers()
                context = tls_for(authority, self.path.partition(":")[0])
                with context.wrap_socket(self.connection, server_side=True) as inner:
                    Handler(inner, self.client_address, self.server)

            def do_POST(self):
                body = self.rfile.read(size := int(self.headers["Content-Length"]))
                if len(body) < size:
                    return
                receiver.posts.append(
                    post := Post(self.path, dict(self.headers), body, time.monotonic())
                )
                answer = receiver.answer(post)
                post.status, headers, *reply = answer if isinstance(answer, tuple) else (answer, {})
                self.send_response(post.status)
                for pair in headers.items():
                    self.send_header(*pair)
                self.end_headers()
                self.wfile.write(json.dumps(reply[0] if reply else self.path).encode())

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            """A server with room for a burst of connections, which ignores broken ones."""

            request_queue_size = 128

            def handle_error(self, *_):
                """A sender that is killed breaks its connections."""

        self._server = Server(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls_for(authority, "127.0.0.1").wrap_socket(
                self._server.socket, server_side=True, do_handshake_on_connect=False
            )
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def taken(self, at_least=0, path=""):
        """The bodies that it has accepted."""

        def found():
            return [p.json for p in self.posts if p.status == 200 and p.path.startswith(path)]

        wait_until(lambda: len(found()) >= at_least)
        return found()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
