"""A proxy in front of a real server, which answers some requests itself."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


def page(status, *headers):
    lines = [f"HTTP/1.1 {status} From the proxy", *headers, "Connection: close", "Content-Length: 6", "", "<html>"]
    return "\r\n".join(lines).encode()


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.target) as server:
            ends = {self.request: server, server: self.request}
            while data := (ready := select.select(ends, [], [])[0][0]).recv(2**16):
                if ready is self.request and (answer := self.server.rule(data)):
                    self.request.sendall(answer)
                    while self.request.recv(2**16):  # the rest of an upload
                        pass
                    return
                ends[ready].sendall(data)


@contextmanager
def proxy(url, rule=lambda request: None, port=0):
    """`rule` gets what a client sends, and gives the answer or None. It may be replaced at any time."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", port), _Forward) as server:
        server.daemon_threads, server.rule, server.target = True, rule, ("127.0.0.1", urlsplit(url).port)
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
