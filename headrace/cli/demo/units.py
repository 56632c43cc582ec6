"""An endpoint of the demo's service: plain HTTP and JSON, with nothing of Headrace in it.

It prints its port, and serves until its standard input closes.
"""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORK_S = 0.04
"""Each call takes a moment, so that there is something to watch."""


class Units(BaseHTTPRequestHandler):
    """Adds the temperature in Celsius to each row."""

    def do_POST(self) -> None:
        rows = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["rows"]
        time.sleep(WORK_S)
        reply = [row | {"celsius": (row["fahrenheit"] - 32) / 1.8} for row in rows]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing."""


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Units)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
