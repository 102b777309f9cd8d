"""Serves the release tree over HTTPS, behind a proxy that cuts the first large download short.

Only the proxy can reach the server, whose name no DNS knows. Run it as a lab daemon, with the
server's certificate and key as arguments.
"""

import re
import select
import socket
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .layout import GATEWAY
from .serve import locate

NAME, PROXY_PORT = "releases.example", 3128
SERVER = ("127.0.0.1", 8443)
CUT_AFTER_BYTES = 5 << 20
first_cut = threading.Lock()


class Releases(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path.startswith("/moved/"):
            self.send_response(302)
            self.send_header("Location", self.path.replace("/moved/", "/release/"))
            self.end_headers()
            return
        path = locate(self.path)
        if path is None or not path.is_file():
            self.send_error(404)
            return
        wanted = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        start, content = int(wanted[1]) if wanted else 0, path.read_bytes()
        self.send_response(206 if wanted else 200)
        if wanted:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start:])


class Proxy(BaseHTTPRequestHandler):
    def do_CONNECT(self) -> None:
        if self.path != f"{NAME}:443":
            self.send_error(403)
            return
        with socket.create_connection(SERVER) as server:
            self.send_response(200)
            self.end_headers()
            other, passed = {server: self.connection, self.connection: server}, 0
            while ready := select.select(list(other), [], [], 30)[0]:
                data = ready[0].recv(1 << 16)
                passed += len(data)
                if not data or (passed > CUT_AFTER_BYTES and first_cut.acquire(blocking=False)):
                    return
                other[ready[0]].sendall(data)


def main(certificate: str, key: str) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    releases = ThreadingHTTPServer(SERVER, Releases)
    releases.socket = context.wrap_socket(releases.socket, server_side=True)
    threading.Thread(target=releases.serve_forever, daemon=True).start()
    ThreadingHTTPServer((GATEWAY, PROXY_PORT), Proxy).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
