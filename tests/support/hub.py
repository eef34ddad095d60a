"""A Hugging Face Hub on loopback, with a second server for the files that it redirects to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

TOKEN = "hf_accepted"
PAGE = 2  # repositories in a page of a search


@dataclass
class Repository:
    files: dict  # path in the repository -> a file here
    bases: tuple = ()
    gated: bool = False
    commit: str = "b" * 40

    @property
    def tags(self):
        has_gguf = any(name.endswith(".gguf") for name in self.files)
        prefixes = ("base_model:", "base_model:quantized:" if has_gguf else "base_model:finetune:")
        return ["gguf"] * has_gguf + [prefix + base for base in self.bases for prefix in prefixes]


@dataclass
class Hub:
    url: str = ""
    files_url: str = ""
    repositories: dict = field(default_factory=dict)  # the most downloaded first
    requests: list = field(default_factory=list)  # each as method, address, headers
    sent: int = 0  # bytes of files
    cuts: int = 0  # so many downloads break off in their middle
    limited: dict = field(default_factory=dict)  # part of an address -> so many get a 429

    def add(self, name, files, *bases, **settings):
        self.repositories[name] = Repository(files, bases, **settings)

    def describe(self, name, *, files, sizes=False):
        repository = self.repositories[name]
        listed = [
            {"rfilename": path, **({"size": file.stat().st_size} if sizes else {})}
            for path, file in repository.files.items()
        ]
        gated = repository.gated and "auto"
        more = {"sha": repository.commit, "gated": gated, "siblings": listed} if files else {}
        return {"id": name, "modelId": name, "private": False, "tags": repository.tags, **more}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, address = self.server.hub, urlsplit(self.path)
        path, query = unquote(address.path), parse_qs(address.query)
        host = f"http://{self.headers['Host']}"
        hub.requests.append((self.command, host + self.path, self.headers))
        if limit := next((k for k, count in hub.limited.items() if count and k in self.path), None):
            hub.limited[limit] -= 1
            self._answer(429, {"RateLimit": '"api";r=0;t=7'})
        elif self.headers["Authorization"] not in (None, f"Bearer {TOKEN}"):
            self._answer(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        elif path == "/api/models":
            self._search(hub, query)
        elif found := re.fullmatch("/api/models/([^/]+/[^/]+)", path):
            if found[1] in hub.repositories:
                self._answer(200, {}, hub.describe(found[1], files=True, sizes="blobs" in query))
            else:
                self._answer(401, {"X-Error-Message": "Invalid username or password."})
        elif found := re.fullmatch("/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path):
            repository = hub.repositories[found[1]]
            if host == hub.files_url:
                self._send(hub, repository.files[found[2]].read_bytes())
            else:
                self._redirect(hub, repository, repository.files[found[2]])
        else:
            self._answer(404, {})

    do_HEAD = do_CONNECT = do_POST = do_GET

    def _search(self, hub, query):
        names = [
            name
            for name, repository in hub.repositories.items()
            if set(query.get("filter", ())) <= set(repository.tags)
            and query.get("search", [""])[0].lower() in name.lower()
        ]
        start = int(query.get("cursor", [0])[0])
        following = urlencode({**query, "cursor": start + PAGE}, doseq=True)
        link = {"Link": f'<{hub.url}/api/models?{following}>; rel="next"'}
        page = [hub.describe(name, files="full" in query) for name in names[start : start + PAGE]]
        self._answer(200, link if names[start + PAGE :] else {}, page)

    def _redirect(self, hub, repository, file):
        if repository.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        headers = {
            "Location": hub.files_url + self.path,
            "X-Repo-Commit": repository.commit,
            "X-Linked-Etag": f'"{hashlib.sha256(file.read_bytes()).hexdigest()}"',
            "X-Linked-Size": file.stat().st_size,
        }
        return self._answer(302, headers)

    def _send(self, hub, data):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, end = (int(wanted[1]), int(wanted[2] or len(data) - 1)) if wanted else (0, len(data))
        body, is_download = data[start : end + 1], not (wanted and wanted[2])
        stated = {"Content-Range": f"bytes {start}-{end}/{len(data)}"} if wanted else {}
        self._start(206 if wanted else 200, stated, len(body))
        if is_download and hub.cuts:
            hub.cuts -= 1
            body = body[: len(body) // 2]
        hub.sent += len(body)
        with suppress(OSError):
            self.wfile.write(body)

    def _start(self, status, headers, length):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _answer(self, status, headers, reply=None):
        body = b"" if reply is None else json.dumps(reply).encode()
        self._start(status, headers, len(body))
        if self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def mock_hub():
    hub, servers = Hub(), [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
    hub.url, hub.files_url = (f"http://127.0.0.1:{each.server_port}" for each in servers)
    for server in servers:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        for server in servers:
            server.shutdown()
            server.server_close()
