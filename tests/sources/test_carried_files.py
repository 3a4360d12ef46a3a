"""The files that go with the weights hold nothing private, and are whole."""

import json
from pathlib import Path

import pytest
import tiny
import transformers
from safetensors.torch import load_file, save_file

import tensorroll_cli
from tensorroll_cli.execution.record import without_folders
from tensorroll_cli.sources.private import without_private
from tensorroll_cli.targets import open_artifact

TOKEN = "hf_" + "aB3" * 11 + "x"
PRIVATE = {"token": TOKEN, "use_auth_token": "hunter2", "cache_dir": "hunter2", "_name_or_path": "/home/hunter2/m"}
TARGETS = ["--type INT8 --target compressed-tensors", "--type 8bit --target mlx", "--type INT8 --target roll"]


@pytest.fixture
def source(tmp_path):
    return tiny.write_model(tmp_path / "source", num_hidden_layers=1)


@pytest.mark.parametrize("flags", TARGETS)
def test_no_secret_or_path_reaches_a_folder_a_container_or_a_record(cli, source, tmp_path, flags):
    for name in ("config", "tokenizer_config", "generation_config", "processor_config", "preprocessor_config"):
        tiny.edit_json(source / f"{name}.json", **PRIVATE, nested={"list": [PRIVATE]})
    weights = source / "model.safetensors"
    save_file(load_file(weights), weights, {"format": "pt", "run": json.dumps(PRIVATE), "out": "/home/hunter2/runs"})
    cli("quantize", source, *flags.split(), "-o", "up/out")
    if "roll" in flags:
        cli("restore", "up/out", "-o", "up/restored/")
    for path in filter(Path.is_file, Path("up").rglob("*")):
        assert not any(text.encode() in path.read_bytes() for text in (TOKEN, "hunter2", str(tmp_path))), path
    folder = "up/restored" if "roll" in flags else "up/out"
    assert json.loads(Path(folder, "processor_config.json").read_text()) == {"nested": {"list": [{}]}}
    assert transformers.AutoTokenizer.from_pretrained(folder).eos_token == "<|end|>"


@pytest.mark.parametrize(
    "setting",
    [
        {"hf_token": "x"},
        {"hub_token": "x"},
        {"token": True},
        {"write_token": TOKEN},
        {"upload_tokens": [TOKEN]},
        {"GITHUB_TOKEN": "0123456789abcdef0123"},
        {"teacher": "sk-" + "a1" * 20},
        {"data": "https://example.com/a?X-Amz-Signature=1f"},
        {"command": "python train.py --out /home/me/run"},
        {"OPENAI_API_KEY": "x"},
        {"anything": f"Bearer {TOKEN}"},
        {"endpoint": "https://me:x@example.com/"},
        {"mm_vision_tower": "/mnt/models/clip"},
        {"base": "C:\\Users\\me\\model"},
        {"output_dir": "/out"},
        {"vocab_file": "vocab.json"},
        {"name_or_path": "some/model"},
    ],
)
def test_what_is_private(setting):
    assert without_private({"inner": setting}) == {"inner": {}}


@pytest.mark.parametrize(
    "setting",
    [
        {"eos_token": "</s>", "pad_token": {"content": "/pad/"}, "additional_special_tokens": ["/no_think/"]},
        {"id2label": {"0": "/m/09x0r"}, "label2id": {"/m/09x0r": 0, "token": 1}},
        {"chat_template": "/a/{{ messages }}", "add_bos_token": True, "image_token_id": 5},
        {"prompts": {"query": "Files in /home/user/: "}, "image_token": "reserved_special_token_10"},
        {"url": "https://example.com/home/a/b?page=1"},
        {"path": "1_Pooling", "repo_path": "shi-labs/oneformer_demo", "class_info_file": "ade20k.json"},
        {"url": "https://example.com/a/b", "pattern": "{not json", "separator": "/"},
    ],
)
def test_what_is_the_models(setting):
    assert without_private(setting) == setting


def test_no_secret_or_path_comes_from_a_gguf_source(cli, source):
    keys = ["general.name=/home/hunter2/tuned", "general.source.url=/home/hunter2/base", f"training.note={TOKEN}"]
    cli("quantize", source, "--type", "F16", "-o", "f16.gguf", *(f"--metadata={key}" for key in keys))
    cli("quantize", "f16.gguf", "--type", "Q8_0", "-o", "up/m.gguf")
    cli("quantize", "f16.gguf", "--type", "INT8", "-o", "up/m.safetensors")
    for path in Path("up").iterdir():
        data = path.read_bytes()
        assert b"tuned" in data and b"hunter2" not in data and TOKEN.encode() not in data, path


def test_restore_leaves_out_what_an_older_container_carries(cli, source, monkeypatch):
    tiny.edit_json(source / "generation_config.json", **PRIVATE)
    with monkeypatch.context() as patch:
        patch.setattr("tensorroll_cli.sources.side_files.cleaned", lambda name, data: data)
        tensorroll_cli.quantize(source, "m.safetensors", tensorroll_cli.Budget(type="INT8"))
    assert TOKEN.encode() in open_artifact(Path("m.safetensors")).carried_file("generation_config.json")
    cli("restore", "m.safetensors", "-o", "restored/")
    assert not any(b"hunter2" in path.read_bytes() for path in Path("restored").iterdir())


def test_a_failure_is_recorded_without_folders():
    message = "/home/A B/out/m.gguf: it differs from /tmp/x.json; see https://example.com/a/b, or give out/m.gguf"
    assert without_folders(message) == "m.gguf: it differs from x.json; see https://example.com/a/b, or give out/m.gguf"


@pytest.mark.parametrize("flags", TARGETS)
@pytest.mark.parametrize(
    ("name", "damaged"),
    [
        ("tokenizer.json", lambda data: data[: data.rindex(b"}", 0, -9) + 1]),
        ("tokenizer.json", None),
        ("tokenizer.json", lambda data: b"{}"),
        ("generation_config.json", lambda data: b"[]"),
        ("special_tokens_map.json", lambda data: b'{"error": "Entry not found"}'),
        ("tokenizer.model", lambda data: b"<!DOCTYPE html><html></html>"),
        ("generation_config.json", lambda data: b""),
        ("special_tokens_map.json", lambda data: b"{"),
        ("merges.txt", lambda data: b"version https://git-lfs.github.com/spec/v1\n"),
        ("tokenizer.model", lambda data: tiny.train_sentencepiece()[:999]),
        ("chat_template.jinja", lambda data: "{{ x }}".encode("utf-16")),
    ],
)
def test_a_damaged_file_is_named(cli, source, flags, name, damaged):
    path = source / name
    if damaged:
        path.write_bytes(damaged(path.read_bytes() if path.exists() else b""))
    else:
        path.unlink()
    said = cli("quantize", source, *flags.split(), "-o", "out", status=2).stderr
    assert str(path) in said and not list(Path().glob("out*"))
    if "roll" in flags:
        assert "--carry off" in said
        cli("quantize", source, *flags.split(), "--carry", "off", "-o", "out")


def test_a_tokenizer_of_bytes_needs_no_vocabulary(cli, source):
    (source / "tokenizer.json").unlink()
    tiny.edit_json(source / "tokenizer_config.json", tokenizer_class="ByT5Tokenizer")
    cli("quantize", source, "--type", "INT8", "-o", "m.safetensors")
    assert "tokenizer_config.json" in cli("inspect", "m.safetensors").stdout
