"""The config and the tokenizer in a container, and the folder that `restore` makes of them."""

import bz2
import hashlib
import json
import re
from pathlib import Path

import families
import pytest
import tiny
import torch
import transformers
from rolls import normal, save
from safetensors import safe_open

import tensorroll_cli as tensorroll
from tensorroll_cli.sources.file_type import CONTAINER
from tensorroll_cli.sources.side_files import is_small_file
from tensorroll_cli.targets.roll import carried
from tensorroll_cli.targets.safetensors_header import Entry, blank_slots, lay_out, seal

ROLL = Path("roll.safetensors")


@pytest.fixture
def source(tmp_path):
    folder = tiny.write_model(tmp_path / "source", num_hidden_layers=1)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text("{}")
    (folder / "LICENSE").write_bytes(b"")
    (folder / "notes.txt").write_text("not the model's")
    return folder


def files_in(folder):
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in paths.items() if name not in ("model.safetensors", "notes.txt")}


def manifest():
    with safe_open(ROLL, "np") as opened:
        return json.loads(opened.metadata()["tensorroll.roll"])


def test_transformers_loads_the_restored_folder(cli, source):
    cli("quantize", source, "--type", "INT8", "-o", ROLL)
    for out in ("plain/", "plain"):  # The second replaces the first.
        cli("restore", ROLL, "-o", out)
        assert files_in(Path("plain")) == files_in(source)
    assert cli.json("verify", ROLL)["ok"] and "tokenizer.json" in cli("inspect", ROLL).stdout
    ids = transformers.AutoTokenizer.from_pretrained("plain")("the cat sat").input_ids
    outputs = transformers.AutoModelForCausalLM.from_pretrained("plain", dtype=torch.float32)(torch.tensor([ids]))
    torch.testing.assert_close(outputs.logits[0], families.logits(source, ids), atol=0.15, rtol=0)


def test_any_safetensors_reader_finds_them_as_the_format_says(cli, source):
    cli("quantize", source, "--type", "INT8", "-o", ROLL)
    with safe_open(ROLL, "np") as opened:
        streams = {name: opened.get_tensor(file["data"]).tobytes() for name, file in manifest()["files"].items()}
    assert {name: bz2.BZ2Decompressor().decompress(stream) for name, stream in streams.items()} == files_in(source)
    assert manifest()["roll_version"] == 2 and not any("json" in name for name in tensorroll.load(ROLL))


def test_they_count_towards_the_size_unless_they_are_left_out(cli, source):
    (source / "vocab.txt").write_bytes(normal(5000).tobytes())
    losses = []
    for carry in ("auto", "off"):
        said = cli("quantize", source, "--size", "400kB", "--carry", carry, "-o", ROLL).stderr
        assert 396_000 <= ROLL.stat().st_size <= 400_000 and ("--carry off" in said) == (carry == "auto")
        losses.append(sum(tensor.loss or 0 for tensor in plan_of(source, carry).tensors.values()))
    assert losses[1] < losses[0] and manifest()["roll_version"] == 1 and "files" not in manifest()
    assert "carries no config" in cli("restore", ROLL, "-o", "plain/").stderr
    assert [path.name for path in Path("plain").iterdir()] == ["model.safetensors"]


def plan_of(source, carry=None):
    return tensorroll.plan(source, tensorroll.Budget(size=400_000), tensorroll.PlanOptions(target="roll", carry=carry))


def test_the_config_is_of_plain_weights_on_any_host(cli, source):
    tiny.edit_json(source / "config.json", _name_or_path="/home/someone/model", quantization_config={})
    cli("quantize", source, "--type", "INT8", "-o", ROLL)
    config = json.loads(tensorroll.load(ROLL).file("config.json"))
    given = json.loads((source / "config.json").read_text())
    assert given.keys() - config.keys() == {
        "_name_or_path",
        "quantization_config",
    }


def test_a_plan_names_them_and_misses_one_that_has_gone(cli, source):
    plan_of(source).write("plan.json")
    (source / "LICENSE").unlink()
    assert "lacks LICENSE" in cli("run", "plan.json", "-o", ROLL, status=2).stderr


def test_a_folder_with_other_files_is_not_replaced(cli, source):
    cli("quantize", source, "--type", "INT8", "-o", ROLL)
    before = files_in(source)
    assert "did not write" in cli("restore", ROLL, "-o", source, status=2).stderr and files_in(source) == before


def test_damage_to_a_carried_file_is_named(cli, source):
    cli("quantize", source, "--type", "INT8", "-o", ROLL)
    data = bytearray(ROLL.read_bytes())
    data[data.index(b"BZh9") + 20] ^= 1
    ROLL.write_bytes(data)
    assert "#config.json" in cli("verify", ROLL, status=1).output
    assert "damaged" in cli("restore", ROLL, "-o", "plain/", status=2).stderr and not Path("plain").exists()
    with pytest.raises(tensorroll.TensorRollError, match="does not match its checksum"):
        tensorroll.load(ROLL).file("config.json")


@pytest.mark.parametrize(
    ("name", "stated", "cause"),
    [("../config.json", 2, "cannot carry"), ("model.safetensors", 2, "cannot carry"), ("config.json", 1, "not hold")],
)
def test_a_manifest_cannot_name_other_places_or_hide_a_size(cli, name, stated, cause):
    stream = carried.compressed({"": b"{}"})[""]
    fields = {"roll_version": 2, "tensors": {}, "files": {name: {"data": "#", "bytes": stated}}}
    metadata = blank_slots(CONTAINER, 1) | {"tensorroll.roll": json.dumps(fields)}
    header = lay_out(metadata, [Entry("#", "U8", (len(stream),), len(stream))]).header
    ROLL.write_bytes(seal(CONTAINER, header, [hashlib.sha256(stream).digest()]) + stream)
    assert cause in cli("restore", ROLL, "-o", "plain/", status=2).stderr


def test_weights_with_no_config_carry_nothing(cli):
    Path("tokenizer.json").write_text("{}")
    cli("quantize", save(Path("m.safetensors"), {"w": normal(64, 64)}), "--type", "INT8", "-o", ROLL)
    assert "files" not in manifest()


def test_every_vocabulary_that_transformers_names_is_taken():
    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = [table for path in sources for table in re.findall(r"(?s)\nVOCAB_FILES_NAMES = {(.*?)}", path.read_text())]
    names = {name for table in tables for name in re.findall(r': "([^"]+)"', table)}
    assert len(names) > 15 and {name for name in names if not is_small_file(name)} == set()


def test_a_byte_order_mark_changes_nothing(cli, source):
    cli("quantize", source, "--type", "INT8", "-o", ROLL)
    for path in source.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    cli("quantize", source, "--type", "INT8", "-o", "marked.safetensors")
    assert Path("marked.safetensors").read_bytes() == ROLL.read_bytes()


def test_the_config_goes_only_with_the_weights_that_it_describes(cli, source):
    other = save(source / "other.safetensors", {"w": normal(64, 64)})
    cli("quantize", other, "--type", "INT8", "-o", ROLL)
    assert "files" not in manifest()
    tiny.edit_json(source / "config.json", transformers_weights=other.name)
    cli("quantize", other, "--type", "INT8", "-o", ROLL)
    assert b"transformers_weights" not in tensorroll.load(ROLL).file("config.json")


def test_a_budget_that_they_fill_says_so(cli, source):
    (source / "vocab.txt").write_bytes(normal(100_000).tobytes())
    assert "--carry off" in cli("quantize", source, "--size", "400kB", "-o", ROLL, status=2).stderr
