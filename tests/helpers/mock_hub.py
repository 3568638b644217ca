"""A server that answers as the Hugging Face hub does."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub

_NAME = r"(?P<repository>[^/]+/[^/]+)"
_ROUTES = (
    rf"/api/models/{_NAME}(/(?P<view>revision|tree)/(?P<revision>[^/]+)(/.*)?)?",
    rf"/{_NAME}/(?P<view>resolve)/(?P<revision>[^/]+)/(?P<file>.+)",
)


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _error(status, code, **headers):
    return status, {"X-Error-Code": code} | headers, b""


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cache, self.address = cache, f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.requests, self.pauses = {}, [], []
        self.has_ranges, self.is_down = True, False
        self.intercept = lambda method, path, headers: None
        """It may give a status and headers to answer with."""

    def commit(self, repository, files, branch="main", commit=None):
        revisions = self.revisions.setdefault(repository, {})
        commit = commit or hashlib.sha1(f"{repository} {len(revisions)}".encode()).hexdigest()
        revisions[branch] = revisions[commit] = commit, dict(files)
        return commit

    def answer(self, method, path, headers):
        self.requests.append((method, path))
        if forced := self.intercept(method, path, headers):
            return *forced, b""
        route = next(filter(None, (re.fullmatch(route, path) for route in _ROUTES)), None)
        if not route or route["repository"] not in self.revisions:
            return _error(401, "RepoNotFound")
        if not (found := self.revisions[route["repository"]].get(unquote(route["revision"] or "main"))):
            return _error(404, "RevisionNotFound")
        commit, files = found
        if route["view"] == "tree":
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            return 200, {}, json.dumps(listing).encode()
        if route["view"] != "resolve":
            about = {
                "id": route["repository"],
                "sha": commit,
                "siblings": [{"rfilename": name} for name in files],
            }
            return 200, {}, json.dumps(about).encode()
        if (body := files.get(name := unquote(route["file"]))) is None:
            return _error(404, "EntryNotFound", **{"X-Repo-Commit": commit})
        is_large = name.endswith((".safetensors", ".gguf", ".bin"))
        about = {
            "ETag": (hashlib.sha256 if is_large else hashlib.sha1)(body).hexdigest(),
            "X-Repo-Commit": commit,
        }
        if self.has_ranges and (span := re.match(r"bytes=(\d+)-(\d+)", headers.get("Range", ""))):
            return 206, about, body[int(span[1]) : int(span[2]) + 1]
        return 200, about, body

    def go_down(self):
        """Connections are refused from now on."""
        if not self.is_down:
            self.is_down = True
            self.shutdown()
            self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(self.command, urlsplit(self.path).path, self.headers)
        if status is None:
            return
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class _Clock:
    def __init__(self, time, pauses):
        self._time, self.sleep = time, pauses.append

    def __getattr__(self, name):
        return getattr(self._time, name)


@contextmanager
def serving(cache, monkeypatch):
    """Pauses between attempts, the client's too, are recorded and not waited for."""
    from huggingface_hub import file_download, hf_api
    from huggingface_hub.utils import _http

    import infc.hub.client

    server = Hub(cache)
    for name, value in {
        "ENDPOINT": server.address,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", server.address)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for module in infc.hub.client, _http, file_download:
        monkeypatch.setattr(module, "time", _Clock(module.time, server.pauses))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    try:
        yield server
    finally:
        server.go_down()
