"""Just enough of the Hub's HTTP interface, on loopback, to upload a data set and load it again."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKENS = {"hf_writer": "write", "hf_reader": "read"}
COMMIT = "a" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files = {}, {}
        self.refuse_commits = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        role = TOKENS.get(self.headers.get("Authorization", "").removeprefix("Bearer "))
        if role is None:
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/whoami-v2":
            return self.reply({"name": "someone", "auth": {"accessToken": {"role": role}}})
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            wanted = json.loads(body)
            repo = f"{wanted['organization']}/{wanted['name']}"
            if not repo.startswith("someone/"):
                return self.reply({"error": "No rights in this namespace"}, 403)
            hub.private.setdefault(repo, bool(wanted.get("private") or wanted.get("visibility") == "private"))
            hub.files.setdefault(repo, {})
            return self.reply({"url": f"{hub.url}/datasets/{repo}"})
        found = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?", path)
        if not found or found[1] not in hub.files:
            return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        return self.repo(found[1], found[2], found[3], body)

    do_POST = do_HEAD = do_GET

    def repo(self, repo, verb, name, body):
        files = self.server.files[repo]
        entries = [{"type": "file", "path": path, "size": len(files[path]), "oid": COMMIT} for path in files]
        entries.append({"type": "directory", "path": "data", "oid": COMMIT})
        if verb in (None, "revision"):
            siblings = [{"rfilename": path} for path in files]
            private = self.server.private[repo]
            return self.reply({"id": repo, "sha": COMMIT, "private": private, "siblings": siblings})
        if verb == "tree":
            deep = "recursive=true" in self.path.lower()
            inside = [entry for entry in entries if entry["path"].startswith(name) and entry["path"] != name]
            return self.reply([entry for entry in inside if deep or entry["path"].rpartition("/")[0] == name])
        if verb == "paths-info":
            return self.reply([entry for entry in entries if entry["path"] in unquote(body.decode())])
        if verb == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [{"path": f["path"], **plain} for f in json.loads(body)["files"]]})
        if verb == "commit":
            return self.commit(repo, body)
        if name not in files:
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
            return self.reply({"error": "Entry not found"}, 404, headers)
        headers = {"ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(files[name][int(part[1]) : int(part[2]) + 1], 206, headers)
        return self.reply(files[name], 200, headers)

    def commit(self, repo, body):
        if self.server.refuse_commits:
            return self.reply({"error": "Storage is full"}, 403)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.server.files[repo][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.server.files[repo][line["value"]["path"]]
        url = f"{self.server.url}/datasets/{repo}/commit/{COMMIT}"
        return self.reply({"commitUrl": url, "commitOid": COMMIT})

    def reply(self, value, status=200, headers=None):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": str(len(data)), **(headers or {})}.items():
            self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)
