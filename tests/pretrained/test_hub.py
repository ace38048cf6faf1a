"""Fetching by name, with the real client, from a stand-in for the Hub on this host."""

import hashlib
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from pretrained.tiny import save_tiny
from shardtrain.core.errors import Refusal
from shardtrain.models.hf import hub


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Serves tmp_path/models/NAME as owner/NAME, and yields the files that were downloaded."""
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, name, _, _, file = self.path.split("/")
            path, body = tmp_path / "models" / name / file, b""
            if name == "gated":
                status, headers = 401, {"X-Error-Code": "GatedRepo"}
            elif not path.parent.exists():
                status, headers = 404, {"X-Error-Code": "RepoNotFound"}
            elif not path.exists():
                status, headers = 404, {"X-Error-Code": "EntryNotFound"}
            else:
                body = path.read_bytes()
                status, headers = 200, {"ETag": hashlib.sha1(body).hexdigest()}
            self.send_response(status)
            for key, value in (headers | {"X-Repo-Commit": "a" * 40, "Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            return file, body

        def do_GET(self):
            file, body = self.do_HEAD()
            downloads.append(file)
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        for key, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }.items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield downloads
        server.shutdown()


def test_shards_are_fetched_once_and_then_need_no_network(tmp_path, requests, monkeypatch):
    model = save_tiny(tmp_path / "models/tiny", "llama", shard_size="30KB")
    assert hub.read_config("owner/tiny")["model_type"] == "llama"
    assert requests == ["config.json"]
    assert hub.stored_tensors("owner/tiny").keys() == model.state_dict().keys()
    shards = sorted(path.name for path in (tmp_path / "models/tiny").glob("*.safetensors"))
    assert len(shards) > 1
    assert requests == ["config.json", hub.INDEX, *shards]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.stored_tensors("owner/tiny").keys() == model.state_dict().keys()


def test_no_network_is_refused_without_waiting(requests, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waited to try again"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}/{{repo_id}}/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        with pytest.raises(Refusal, match="Check the name and the network"):
            hub.read_config("owner/tiny")


@pytest.mark.parametrize(
    ("name", "message"), [("gated", "Accept its terms"), ("typo", "Check the spelling"), ("old", "pickles")]
)
def test_each_fault_has_its_message(tmp_path, requests, name, message):
    (tmp_path / "models/old").mkdir(parents=True)
    for file in "config.json", "pytorch_model.bin":
        (tmp_path / "models/old" / file).write_text("{}")
    with pytest.raises(Refusal, match=message):
        hub.stored_tensors(f"owner/{name}")
    assert "pytorch_model.bin" not in requests
