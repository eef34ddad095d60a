"""A backend that sends exactly the bytes that a test gives it, for `url:` profiles."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def do_GET(self):
        self.server.paths.append(self.path)
        pages = {"/health": {}, "/v1/models": {"data": [{"id": "scripted"}]}, **self.server.pages}
        content = json.dumps(pages.get(self.path, {})).encode()
        self._send(200 if self.path in pages else 404, "application/json", [content])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.paths.append(self.path)
        self._send(*self.server.script(self.path, body))

    def _send(self, status, kind, chunks):
        """A chunk of None cuts the connection."""
        self.close_connection = True
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        head = f"HTTP/1.1 {status} X\r\ncontent-type: {kind}\r\nconnection: close\r\n"
        with suppress(ConnectionError):
            self.wfile.write(f"{head}transfer-encoding: chunked\r\n\r\n".encode())
            for chunk in chunks:
                if chunk is None:
                    return
                if chunk:
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            self.wfile.write(b"0\r\n\r\n")


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def scripted_server(*, llama=False):
    """Set `.script` to a function of (path, body) that gives (status, content type, chunks)."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.pages = {"/props": {"total_slots": 4}} if llama else {}
        server.paths = []
        server.script = lambda path, body: (404, "application/json", [b"{}"])
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
