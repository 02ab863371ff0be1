"""Fresh Python processes, and a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from traceio.swissai.locate import REPOSITORY, REVISION


def python(*arguments, cwd, hub=None, check=True, **variables):
    """Run Python with caches of its own. It knows no Hub but the stand-in."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment |= {"HF_HOME": str(cwd / ".hf"), "DATASYS_TRACE_CACHE": str(cwd / ".cache")}
    environment |= {"HF_ENDPOINT": hub.url} if hub else {"HF_HUB_OFFLINE": "1"}
    environment |= {
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "no_proxy": "127.0.0.1",
    }
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def entries(self, names):
        return [
            {
                "type": "file",
                "path": name,
                "size": len(content),
                "oid": hashlib.sha1(content).hexdigest(),
                "lfs": {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134},
            }
            for name, content in self.server.files.items()
            if name in names
        ]

    def answer(self):
        hub, path = self.server, urlsplit(self.path).path
        on_branch = hub.revision == "main"
        commit = hashlib.sha1(b"".join(hub.files.values())).hexdigest() if on_branch else hub.revision
        path = path.replace(commit, hub.revision)
        api = f"/api/datasets/{REPOSITORY}"
        name = path.removeprefix(f"/datasets/{REPOSITORY}/resolve/{hub.revision}/")
        name = name.removeprefix("/plain/")
        if refusal := next(hub.refusals.get(self.command, iter(())), None):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.reply(refusal[0], **refusal[1])
        elif name in hub.files:
            content = hub.files[name]
            content = content[:-2] + b"!\n" if hub.damaging else content
            # As on the Hub, the ETag looks like the file's hash and is not.
            etag = hashlib.sha3_256(content).hexdigest()
            headers = {"X_Repo_Commit": commit, "ETag": f'"{etag}"', "Accept_Ranges": "bytes"}
            span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            if span:
                content = content[int(span[1]) : int(span[2]) + 1 if span[2] else None]
            hub.sent += len(content) * (self.command == "GET")
            self.reply(206 if span else 200, content, **headers)
        elif path == f"{api}/paths-info/{hub.revision}":
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            names = json.loads(body)["paths"] if body.startswith("{") else parse_qs(body)["paths"]
            self.reply(200, self.entries(names))
        elif path.rstrip("/") == f"{api}/tree/{hub.revision}":
            self.reply(200, self.entries(hub.files))
        elif path in (api, f"{api}/revision/{hub.revision}"):
            self.reply(200, {"id": REPOSITORY, "sha": commit})
        else:
            self.reply(404, X_Error_Code="EntryNotFound")

    do_GET = do_HEAD = do_POST = answer


@contextmanager
def stand_in(files):
    """Serves `files` (name: bytes) at `.revision` only, and counts the bytes in `.sent`.

    `.refusals` maps a method to an iterator of (status, headers) that come first. None is a real answer.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.files, hub.revision, hub.sent, hub.damaging = files, REVISION, 0, False
        hub.refusals = {}
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
