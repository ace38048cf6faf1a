"""Fetching by name, with the real client, from a stand-in for the Hub on this host."""

import hashlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
from huggingface_hub import constants

from models.hf.tiny import fine_tuning, load, run_in, save_tiny, write_text
from shardtrain.cli import export
from shardtrain.core.errors import Refusal
from shardtrain.data.text.tokenizer_files import load_tokenizer
from shardtrain.models.hf.files import hub
from shardtrain.models.hf.files.original import companion_files
from support.runs import request_for


def described(path):
    content = path.read_bytes()
    return {"type": "file", "path": path.name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Serves tmp_path/models/NAME as owner/NAME, and yields the files that were downloaded.

    Its main branch is commit a...a. A folder NAME.b beside it is commit b...b, with the tag v2.
    """
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            parts = urlsplit(self.path).path.split("/")[1:]
            is_api = parts[0] == "api"
            folder, body, file = tmp_path / "models" / parts[3 if is_api else 1], b"", None
            commit = "b" * 40 if {"v2", "b" * 40} & set(parts) else "a" * 40
            folder = folder.with_suffix(".b") if commit[0] == "b" else folder
            if "v3" in parts:
                status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
            elif folder.name == "gated":
                status, headers = 401, {"X-Error-Code": "GatedRepo"}
            elif not folder.exists():
                status, headers = 404, {"X-Error-Code": "RepoNotFound"}
            else:
                if not is_api:
                    body = (folder / (file := parts[-1])).read_bytes()
                elif "tree" in parts:
                    body = json.dumps([described(path) for path in folder.iterdir()]).encode()
                else:
                    body = json.dumps({"id": f"owner/{folder.name}", "sha": commit}).encode()
                status, headers = 200, {"ETag": hashlib.sha1(body).hexdigest()}
            self.send_response(status)
            for key, value in (headers | {"X-Repo-Commit": commit, "Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            return file, body

        def do_GET(self):
            file, body = self.do_HEAD()
            if file:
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
    (tmp_path / "models/tiny/trainer_state.json").write_text("{}")
    assert hub.read_config("owner/tiny")["model_type"] == "llama"
    assert requests == ["config.json"]
    assert hub.stored_tensors("owner/tiny").keys() == model.state_dict().keys()
    shards = sorted(path.name for path in (tmp_path / "models/tiny").glob("*.safetensors"))
    assert len(shards) > 1
    assert sorted(requests) == sorted(["config.json", hub.INDEX, *shards])
    companions = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    assert [file.name for file in companion_files("owner/tiny")] == companions
    assert "trainer_state.json" not in requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [file.name for file in companion_files("owner/tiny")] == companions
    assert hub.stored_tensors("owner/tiny").keys() == model.state_dict().keys()


def test_a_cached_model_needs_no_model_card_offline(tmp_path, requests, monkeypatch):
    save_tiny(tmp_path / "models/tiny", "llama")
    (tmp_path / "models/tiny/README.md").write_text("A card")
    hub.stored_tensors("owner/tiny")
    tokenizer = load_tokenizer("owner/tiny")
    assert "README.md" not in requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert {"config.json", "tokenizer.json"} < {file.name for file in companion_files("owner/tiny")}
    assert load_tokenizer("owner/tiny") == tokenizer
    # The cache's folder is made of links, and may be named as it is.
    folder = hub.folder_of("owner/tiny")
    assert (folder / "config.json").is_symlink()
    assert companion_files(str(folder)) == companion_files("owner/tiny")
    assert hub.stored_tensors(str(folder)) and load_tokenizer(folder).digest == tokenizer.digest


def test_a_run_stays_on_its_commit_when_the_branch_moves(tmp_path, requests, monkeypatch):
    save_tiny(tmp_path / "models/tiny", "llama", rms_norm_eps=0.5, initializer_range=0.1)
    tagged = save_tiny(tmp_path / "models/tiny.b", "llama")
    (tmp_path / "models/tiny/chat_template.jinja").write_text("main")
    (tmp_path / "models/tiny.b/chat_template.jinja").write_text("tagged")
    settings = [*fine_tuning("owner/tiny", write_text(tmp_path)), "lora.rank=2", "optimizer.lr=1e-30"]
    assert request_for(settings).config.model.revision == "a" * 40
    with pytest.raises(Refusal, match="has no branch, tag or commit v3"):
        request_for([*settings, "model.revision=v3"])
    with pytest.raises(Refusal, match="is a folder"):
        request_for([*settings, "model.revision=v2", f"model.pretrained={tmp_path}/models/tiny"])

    # The ranks are other processes, which stay offline and find the files in the cache.
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    run = run_in(tmp_path / "run", *settings, "model.revision=v2", "trainer.steps=1")
    (tmp_path / "cache/models--owner--tiny/refs/v2").write_text("a" * 40)
    run_in(run, *settings, "model.revision=v2", "trainer.steps=2", "checkpoint.resume=auto")
    export.main([str(run), str(tmp_path / "out")])
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), tagged.state_dict())
    assert load(tmp_path / "out").config.rms_norm_eps == 1e-3
    assert (tmp_path / "out/chat_template.jinja").read_text() == "tagged"


def test_no_network_is_refused_without_waiting(requests, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waited to try again"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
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
