"""The real Hub client, against a small server on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.reference_models.twins.editing import contents

COMMIT = "a" * 40
OPEN = """
import sys
from adapterkit.errors import CannotRun
from adapterkit.reference_models.twins.checkpoint import open_checkpoint
try:
    print("has weights:", open_checkpoint(sys.argv[1], weights=sys.argv[2] == "True").has_weights)
except CannotRun as error:
    print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path, files = urlsplit(self.path).path, self.server.files
        if self.server.refusal and self.server.refusal[0] in path:
            return self.answer(self.server.refusal[1], b"", self.server.refusal[2])
        if "/team/" not in path:
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            listing = [dict(type="file", path=name, size=len(data), oid=digest(data)) for name, data in files.items()]
            return self.answer(200, json.dumps(listing).encode(), {})
        if path.startswith("/api/"):
            info = dict(id="team/model", sha=COMMIT, siblings=[{"rfilename": name} for name in files])
            return self.answer(200, json.dumps(info).encode(), {})
        if "/gated/" in path:
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        name = path.partition(f"/{COMMIT}/")[2]
        self.server.asked.add(name)
        return self.answer(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": digest(files[name])})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *args):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(twin, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.refusal = set(), None
        spare = ["single_file.safetensors", "unlisted/model.safetensors", "vae/model.fp16.safetensors"]
        server.files = contents(twin("QwenImagePipeline")) | dict.fromkeys(spare, b"spare")

        def open_id(repo_id, weights=False, offline=False):
            environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(tmp_path),
                "HF_HUB_OFFLINE": str(int(offline)),
                "no_proxy": "127.0.0.1",
            }
            command = [sys.executable, "-c", OPEN, repo_id, str(weights)]
            return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout

        server.open = open_id
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_weights_are_fetched_only_on_request_and_the_cache_serves_offline(hub, twin):
    assert "has weights: False" in hub.open("team/model")
    assert not any(name.endswith(".safetensors") for name in hub.asked)
    assert "has weights: False" in hub.open("team/model", offline=True)
    assert "has no weights" in hub.open("team/model", weights=True, offline=True)
    assert "has weights: True" in hub.open("team/model", weights=True)
    assert hub.asked == set(contents(twin("QwenImagePipeline")))


@pytest.mark.parametrize(
    ("repo_id", "offline", "cause"),
    [
        ("team/gated", False, "is gated"),
        ("nobody/model", False, "neither a folder nor a repository"),
        ("team/model", True, "the Hub is out of reach"),
        ("./no/such/folder", False, "does not exist"),
    ],
)
def test_an_id_that_does_not_resolve_says_why(hub, repo_id, offline, cause):
    assert cause in hub.open(repo_id, offline=offline)


REFUSALS = [
    (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "the token is missing or invalid"),
    (401, {"X-Error-Code": "GatedRepo"}, "is gated"),
    (403, {"X-Error-Code": "GatedRepo"}, "is gated"),
    (403, {"X-Error-Message": "Access to this resource is disabled."}, "has disabled"),
    (403, {}, "refused access to team/model (403)"),
    (404, {"X-Error-Code": "RepoNotFound"}, "neither a folder nor a repository"),
    (404, {}, "neither a folder nor a repository"),
]


@pytest.mark.parametrize(
    "stage", ["/api/", *(pytest.param(each, marks=pytest.mark.full) for each in ("/tree/", "/resolve/"))]
)
@pytest.mark.parametrize(("status", "headers", "cause"), REFUSALS)
def test_a_refusal_is_named_as_one(hub, stage, status, headers, cause):
    hub.refusal = stage, status, headers
    assert cause in hub.open("team/model")


def test_a_partial_cache_stands_in_for_a_hub_that_is_down_but_hides_no_refusal(hub):
    hub.refusal = "/api/", 503, {}
    assert "error 503" in hub.open("team/model")
    hub.refusal = "/resolve/", 403, {}
    assert "refused access" in hub.open("team/model")
    assert "out of reach" in hub.open("team/model", offline=True)
    hub.refusal = None
    assert "has weights: False" in hub.open("team/model")
    hub.refusal = "/api/", 503, {}
    assert "has weights: False" in hub.open("team/model")
    hub.refusal = "/api/", 403, {}
    assert "refused access" in hub.open("team/model", weights=True)
