"""A model from a mock of the hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import chainprobe


@pytest.fixture
def hub_files(fixtures, monkeypatch, tmp_path):
    files = {path.name: path.read_bytes() for path in (fixtures / "llama").iterdir()}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = files.get(self.path.split("/")[-1], b"")
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        yield files
        server.shutdown()


def test_a_model_that_was_just_downloaded_generates_to_its_own_end_token(model, hub_files):
    batch = model.batch()
    written = batch.generate(batch.prompt("K ="), 3, stop=[]).token_ids
    hub_files["generation_config.json"] = json.dumps({"eos_token_id": written[0]}).encode()

    batch = chainprobe.load("owner/model", quiet=True).batch()
    generated = batch.generate(batch.prompt("K ="), 3)
    assert generated.ended and generated.token_ids == written[:1]
