"""What a user is told, before any weights are fetched, by a stand-in for the Hub on 127.0.0.1."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.suite import run
from support.tiny import tiny_module, word_tokenizer

from benchmarks.random_gemma import gemma_config

# Larger than any machine that runs these tests.
CONFIG = gemma_config("27b", intermediate_size=10**9).to_json_string().encode()
REFUSALS = {
    "gated": (403, "GatedRepo"),
    "expired": (401, "GatedRepo"),
    "narrow": (403, None),
    "stale": (401, None),
}


@pytest.fixture
def requested(monkeypatch, tmp_path):
    """The paths that the stand-in was asked for. A repository's name says how it answers."""
    paths = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            found = (200, None) if self.path.endswith("/config.json") else (404, "EntryNotFound")
            status, code = next(
                (REFUSALS[part] for part in self.path.split("/") if part in REFUSALS), found
            )
            if code == "GatedRepo" and "Authorization" not in self.headers:
                status = 401
            body = CONFIG if status == 200 else b""
            self.send_response(status)
            headers = {
                "X-Error-Code": code,
                "X-Repo-Commit": "a" * 40,
                "ETag": "1",
                "Content-Length": len(body),
            }
            for name, value in headers.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN_PATH"):
            monkeypatch.delenv(name, raising=False)
        yield paths
        server.shutdown()


def cached_but_for_its_weights(home, repository):
    folder = home / "hub" / f"models--{repository.replace('/', '--')}"
    for part in (tiny_module("llama").config, word_tokenizer()):
        part.save_pretrained(folder / "snapshots" / ("a" * 40))
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("a" * 40)


WITHOUT_A_TOKEN = {
    "some/gated": "no token is set. Accept its licence at",
    "some/huge": "Run it on a GPU or a larger machine",
}
WITH_A_TOKEN = {
    "some/gated": "your token's account has no access. Accept its licence at",
    "some/expired": "does not accept your token",
    "some/narrow": "a token that may read gated repositories",
    # The remedies are the same when config and tokenizer are cached.
    "cached/gated": "Accept its licence",
    "cached/narrow": "may read gated",
    "cached/expired": "expired",
    "cached/stale": "expired",
}


# An unset secret reaches a CI job as an empty variable.
@pytest.mark.parametrize(
    ("token", "remedies"), [("", WITHOUT_A_TOKEN), ("hf_made_up", WITH_A_TOKEN)]
)
def test_each_obstacle_has_its_own_remedy(
    pytester, monkeypatch, requested, tmp_path, token, remedies
):
    monkeypatch.setenv("HF_TOKEN", token)
    for name in remedies:
        if name.startswith("cached/"):
            cached_but_for_its_weights(tmp_path, name)
    models = [f"--circuit-model={name}" for name in remedies]
    source = "def test_it(circuit_model):\n    assert circuit_model"
    outcome = run(pytester, *models, "--circuit-device=cpu", source=source, subprocess=True)
    assert outcome.exit == 1
    for name, remedy in remedies.items():
        assert remedy in outcome.of(name).claims["test_it"]["reason"].replace(name, "")
    files = [path for path in requested if path.startswith("/some/") and "/resolve/" in path]
    fetched = {path.rpartition("/")[2] for path in files}
    assert fetched - {"adapter_config.json"} == {"config.json"}
    assert "hf_made_up" not in outcome.output + str(outcome.record)


def test_the_preflight_gives_every_remedy_at_once_and_fetches_no_weights(
    monkeypatch, requested, tmp_path
):
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    cached_but_for_its_weights(tmp_path, "some/gated")
    command = [
        sys.executable,
        "-m",
        "gps_metrics.preflight",
        "--device=cpu",
        "some/gated",
        "some/stale",
        "some/huge",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    failed = dict(
        line.removeprefix("FAILED  ").split(": ", 1)
        for line in done.stdout.splitlines()
        if "FAILED" in line
    )
    remedies = {
        "access to some/gated": "Accept its licence",
        "access to some/stale": "Create a new one",
        "memory for some/huge": "a larger machine",
        "disk": "set HF_HOME to a larger disk",
    }
    assert (done.returncode, list(failed)) == (1, list(remedies))
    assert [remedy in failed[check] for check, remedy in remedies.items()] == [True] * 4
    assert list(tmp_path.rglob("*.safetensors")) == []
