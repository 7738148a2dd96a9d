"""Fetching model files, from a hub that the tests serve on the loopback interface."""

import hashlib
import json
import socket
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants

from soto_env import SotoError, hub
from soto_env.verifiers import aesthetic, load_verifier


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repo, _, rest = self.path[1:].partition("/resolve/")
        name = rest.partition("/")[2].replace("%2B", "+")
        self.server.requests.append((self.command, name))
        status, code = self.server.failures.get(repo, (200 if name in self.server.files else 404, "EntryNotFound"))
        if (hiccup := self.server.hiccups.get(len(self.server.requests))) == "stall":
            self.rfile.read()  # Until the client hangs up.
            return b""
        status, code = (hiccup, "") if hiccup else (status, code)
        body = self.server.files[name] if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", self.server.commit)
        if status != 200:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the client would have slept between tries."""
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    return waits


@pytest.fixture
def point_at(tmp_path, monkeypatch, waits):
    def point(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)

    return point


@pytest.fixture
def server(point_at):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.commit, server.hiccups = [], "a" * 40, {}
        server.files = {"config.json": b"{}", "model.safetensors": bytes(2_500_000), "pytorch_model.bin": b"old"}
        server.failures = {
            "gated/model": (403, "GatedRepo"),
            "absent/model": (401, "RepoNotFound"),
            "down/model": (503, ""),
        }
        point_at(server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def downloaded(server):
    return sorted(name for method, name in server.requests if method == "GET")


def test_a_download_is_announced_and_happens_once(server, capsys):
    server.files["extra.txt"] = b"extra"
    fetch = partial(hub.fetch, "owner/model", ["config.json", hub.WEIGHTS], optional=["extra.txt", "absent.txt"])
    folder = fetch(licence="MIT")
    assert capsys.readouterr().err.startswith("Downloading 2.5 MB from owner/model. Licence: MIT.\n")
    assert downloaded(server) == sorted(path.name for path in folder.iterdir())
    assert downloaded(server) == ["config.json", "extra.txt", "model.safetensors"]
    server.requests.clear()
    assert fetch() == folder
    assert not server.requests and not capsys.readouterr().err


def test_shards_in_a_subfolder(server):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}}).encode()
    server.files = {"vae/model.index.json": index, "vae/1.safetensors": b"1", "vae/2.safetensors": b"2"}
    folder = hub.fetch("owner/model@v2", ["vae/model.index.json"])
    assert downloaded(server) == sorted(server.files)
    (folder / "vae/2.safetensors").unlink()
    with pytest.raises(SotoError, match=r"lacks vae/2\.safetensors"):
        hub.fetch(folder, ["vae/model.index.json"])
    assert (hub.fetch("owner/model@v2", ["vae/model.index.json"]) / "vae/2.safetensors").read_bytes() == b"2"


def test_files_come_from_one_commit_after_the_branch_moves(server):
    hub.fetch("owner/model", ["config.json"])
    server.commit, server.files["config.json"] = "b" * 40, b'{"new": 1}'
    folder = hub.fetch("owner/model", ["config.json", hub.WEIGHTS])
    assert hub.read_json(folder / "config.json") == {"new": 1} and (folder / "model.safetensors").is_file()


@pytest.mark.parametrize(
    ("repo", "reason"),
    [
        ("gated/model", "hf auth login"),
        ("absent/model", "no such folder or public repository"),
        ("down/model", "answered 503"),
        ("owner/model", "does not offer other.bin"),
    ],
)
def test_a_refusal_names_the_repository_and_downloads_nothing(server, repo, reason):
    with pytest.raises(SotoError, match=f"Cannot download {repo}: .*{reason}"):
        hub.fetch(repo, ["config.json", "other.bin"])
    assert not downloaded(server)


@pytest.mark.parametrize("hiccup", [429, 500, 503, "stall"])
@pytest.mark.parametrize("first", range(1, 7), ids=lambda number: f"request {number}")
def test_a_hub_that_fails_twice_is_tried_again(server, monkeypatch, hiccup, first):
    monkeypatch.setattr(hub, "REPLY_SECONDS", 0.1)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    # After its own first try, the client waits a minute for an answer.
    server.hiccups = {first: hiccup, first + 1: 502 if hiccup == "stall" else hiccup}
    folder = hub.fetch("owner/model", ["config.json", hub.WEIGHTS])
    assert (folder / "model.safetensors").read_bytes() == server.files["model.safetensors"]
    assert len(server.requests) > first + 1


@pytest.mark.parametrize("repo", ["absent/model", "gated/model", "owner/model"])
def test_what_is_not_there_is_not_waited_for(server, waits, repo):
    with pytest.raises(SotoError):
        hub.fetch(repo, ["other.bin"])
    assert not waits


@pytest.mark.parametrize("listening", [False, True])
def test_a_closed_hub_is_given_up_on_at_once_and_a_silent_one_in_the_end(point_at, monkeypatch, waits, listening):
    monkeypatch.setattr(hub, "REPLY_SECONDS", 0.05)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        point_at(port.getsockname()[1])
        with pytest.raises(SotoError, match="Cannot download facebook/dinov2-small"):
            load_verifier("dino")
    assert bool(waits) == listening


def test_offline_mode(server, monkeypatch):
    folder = hub.fetch("owner/model", ["config.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.fetch("owner/model", ["config.json"]) == folder
    with pytest.raises(SotoError, match="owner/model: HF_HUB_OFFLINE is set"):
        hub.fetch("owner/model", [hub.WEIGHTS])


def test_local_sources(server, tmp_path):
    (path := tmp_path / "b.pt").write_bytes(b"weights")
    assert hub.fetch_file(tmp_path, ("a.pt", "b.pt"), sha256=hashlib.sha256(b"weights").hexdigest()) == path
    assert hub.fetch_file(path, "a.pt") == path
    with pytest.raises(SotoError, match="neither a folder"):
        hub.fetch(tmp_path / "absent", ["a.pt"])
    assert not server.requests


def test_a_changed_copy_of_the_aesthetic_head_is_refused(server):
    server.files[aesthetic.HEAD_FILE] = b"changed"
    with pytest.raises(SotoError, match="not the released file"):
        load_verifier("aesthetic")


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", {"a": partial(len)}, {"a": 1}, [torch.ones(1)]])
def test_only_tensors_are_read(content, tmp_path):
    path = tmp_path / "weights.pt"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(SotoError, match=r"weights\.pt"):
        hub.read_tensors(path)
