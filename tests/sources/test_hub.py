"""Models named by their Hub id, from a stand-in for the Hub on this host."""

import hashlib
import json
import re
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote

import huggingface_hub
import pytest
import tiny
from outside import metadata

REPO, COMMIT = "some/tiny", "cd" * 20


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        asked = re.fullmatch(rf"(?:/api/models)?/{REPO}/(tree|resolve)/([^/]+)/?(.*)", path)
        if not asked:
            return self.answer(401, "RepoNotFound")
        if asked[2] not in ("main", COMMIT):
            return self.answer(404, "RevisionNotFound")
        if asked[1] == "tree":
            names = [str(one.relative_to(hub.folder)) for one in hub.folder.rglob("*") if one.is_file()]
            listed = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            return self.answer(200, body=json.dumps(listed).encode())
        if hub.gated:
            return self.answer(401, "GatedRepo")
        if not (hub.folder / asked[3]).is_file():
            return self.answer(404, "EntryNotFound")
        return self.answer(200, body=(hub.folder / asked[3]).read_bytes())

    do_HEAD = do_GET

    def answer(self, status, code="", body=b""):
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.gated, address = model, False, f"http://127.0.0.1:{server.server_port}"
        server.snapshot = tmp_path / "cache/models--some--tiny/snapshots" / COMMIT
        settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = settings["HF_HUB_DISABLE_TELEMETRY"] = True
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def names_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_only_what_is_read_is_fetched(hub, model, built, refused, out):
    tiny.split_into_shards(model)
    unread = {"consolidated.safetensors", "pytorch_model.bin", "original/tokenizer.model", "train.py"}
    for name in (*unread, "additional_chat_templates/tool_use.jinja", "LICENSE.txt"):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text("text")
    tiny.edit_json(model / "config.json", model_type="bert")
    assert "'bert'" in refused(REPO)
    assert not list(hub.snapshot.glob("*.safetensors"))
    tiny.edit_json(model / "config.json", model_type="llama")
    (hub.snapshot / "config.json").unlink()
    built(REPO)
    assert names_under(model) - names_under(hub.snapshot) == unread
    assert metadata(out)["tokenizer.chat_template.tool_use"] == "text"


def test_pooling_and_code_are_fetched_for_a_folder(cli, hub, model, tmp_path):
    (model / "1_Pooling").mkdir()
    tiny.edit_json(model / "1_Pooling/config.json", pooling_mode="mean")
    tiny.edit_json(model / "config.json", auto_map={"AutoConfig": "own.Config"})
    (model / "own.py").write_text("class Config: ...\n")
    cli("quantize", REPO, "-o", "made", "--target", "compressed-tensors", "--type", "INT8")
    assert names_under(tmp_path / "made") == names_under(model)


def test_offline_the_cache_serves_without_a_card(hub, model, built, refused, monkeypatch, tmp_path):
    (model / "README.md").write_text("A card.")
    expected = built(REPO)
    (hub.snapshot / "README.md").unlink()
    shutil.rmtree(model)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert built(REPO) == built(REPO, "--type", "Q8_0", "--revision", COMMIT) == expected
    for path in (hub.snapshot / "model.safetensors", *tmp_path.glob("out.gguf*")):
        path.unlink()
    assert "HF_HUB_OFFLINE" in refused(REPO)
    assert "HF_HUB_OFFLINE" in refused("some/other")


def test_refusals_name_the_cause_and_the_remedy(hub, refused):
    assert "hf auth login` for a private model" in refused("some/other")
    assert "no such revision" in refused(REPO, "--bits", 6, "--revision", "v9")
    hub.gated = True
    error = refused(REPO)
    assert "gated" in error and "hf auth login" in error


def test_a_gated_model_that_is_in_the_cache(hub, model, built):
    expected = built(REPO)
    (model / "LICENSE").write_text("Not in the cache.")
    hub.gated = True
    assert built(REPO) == expected
