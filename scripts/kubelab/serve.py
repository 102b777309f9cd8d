"""Serves the lab's images (OCI distribution API, pulls only) and release binaries on its bridge.

Its arguments are the supplied parts that the cluster runs.
"""

import hashlib
import re
import shutil
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from .images import MANIFEST_TYPE, SUPPLIED_ETCD
from .layout import FILES, GATEWAY, REGISTRY, REGISTRY_PORT, RELEASES


def locate(url: str) -> Path | None:
    url = url.split("?", maxsplit=1)[0]
    if ".." in url:
        return None
    if url == "/v2/":
        return FILES / "registry-ping.json"
    if found := re.fullmatch(r"/v2/.+/(?:blobs|manifests)/(sha256:\w+)", url):
        return REGISTRY / "blobs" / found[1]
    if found := re.fullmatch(r"/v2/(?:library/)?(\w.*)/manifests/([\w.-]+)", url):
        is_supplied = found[1] == "etcd" and "etcd" in sys.argv[1:]
        return REGISTRY / "tags" / (SUPPLIED_ETCD if is_supplied else found[1]) / found[2]
    if found := re.fullmatch(r"/release/(\w.*)", url):
        return RELEASES / found[1]
    return None


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self) -> Path | None:
        path = locate(self.path)
        if path is None or not path.is_file():
            self.send_error(404)
            return None
        self.send_response(200)
        self.send_header("Content-Length", str(path.stat().st_size))
        if "/manifests/" in self.path:
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            self.send_header("Content-Type", MANIFEST_TYPE)
            self.send_header("Docker-Content-Digest", f"sha256:{digest}")
        self.end_headers()
        return path

    def do_GET(self) -> None:
        if path := self.do_HEAD():
            with path.open("rb") as body:
                shutil.copyfileobj(body, self.wfile, 1 << 20)


if __name__ == "__main__":
    ThreadingHTTPServer((GATEWAY, REGISTRY_PORT), Handler).serve_forever()
