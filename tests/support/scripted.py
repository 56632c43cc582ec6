"""An HTTP server in this process that gives the replies a test lists, over TLS if it is asked to."""

import ssl
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Seen:
    """One request that the server has received."""

    method: str
    path: str
    headers: dict
    body: bytes


def reply(status=200, body=b"", media_type="application/json", **headers):
    return status, body, {"Content-Type": media_type, **headers}


HANG_UP = None


class ScriptedServer:
    """An HTTP server that sends each of `replies` once, and then repeats the last."""

    def __init__(self, *replies, certificate=None):
        self.seen, self.replies = [], list(replies)
        owner = self

        class Handler(BaseHTTPRequestHandler):
            """Records a request, and sends the next reply."""

            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                owner.seen.append(Seen(self.command, self.path, dict(self.headers), body))
                chosen = owner.replies.pop(0) if owner.replies[1:] else owner.replies[0]
                if chosen is HANG_UP:
                    return
                status, content, headers = chosen
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(content)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_POST = do_CONNECT = answer

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if certificate:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            certificate.configure_cert(context)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    @property
    def methods(self):
        return [seen.method for seen in self.seen]

    def close(self):
        self._server.shutdown()
        self._server.server_close()
