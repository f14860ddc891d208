"""A Hugging Face hub on loopback, which serves folders and counts what it sends."""

import hashlib
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._answer(with_body=False)

    def do_GET(self):
        self._answer(with_body=True)

    def log_message(self, *_):
        pass

    def _answer(self, with_body):
        found = re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", self.path)
        repo, revision, name = map(unquote, found.groups()) if found else ("", "", "")
        if (revisions := self.server.repos.get(repo)) is None:
            return self._send(401, {"X-Error-Code": "RepoNotFound"})
        if revisions == "gated":
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        if not (folder := (revisions | {commit_of(f): f for f in revisions.values()}).get(revision)):
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": commit_of(folder)}
        if not Path(folder, name).exists():
            return self._send(404, headers | {"X-Error-Code": "EntryNotFound"})
        content, status = Path(folder, name).read_bytes(), 200
        headers["ETag"] = f'"{hashlib.sha1(content).hexdigest()}"'
        if self.server.ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            first, last = int(span[1]), min(int(span[2]), len(content) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            content, status = content[first : last + 1], 206
        self._send(status, headers | {"Content-Length": len(content)})
        if with_body:
            self.server.sent.append((name, len(content)))
            self.wfile.write(content)

    def _send(self, status, headers):
        self.send_response(status)
        for key, value in ({"Content-Length": 0} | headers).items():
            self.send_header(key, str(value))
        self.end_headers()


@contextmanager
def serving(home):
    """Fill in the server's `repos`, as {id: {revision: folder}}, and give its `environment` to commands."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repos, server.sent, server.ranges = {}, [], True
        server.environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
