"""`inspect --html`, and what the plan and the record keep for it."""

import html
import json
import re
import shutil
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest
import tiny
from browser import look_at
from outside import ROOT, formats
from programs import op, write_ir
from safetensors.numpy import save_file

from tensorroll_cli.planning.solver import Cost, curve_of

OLD = ROOT / "tests/fixtures/0.1"
SECTIONS = ("map", "shares", "curve", "run")
NAMES = ['<script>alert(1)</script>.0.a" onclick="x', "</style><img src=x>'&amp;", "bell\a\n\u202e.1.b"]


@pytest.fixture
def report(cli):
    def write(path, name="report.html"):
        cli("inspect", path, "--html", name)
        return Path(name).read_text()

    return write


def lacking(page):
    """The sections that say what the input cannot tell, and their words."""
    sections = dict(re.findall(r'<section id="(\w+)">(.*?)</section>', page, re.DOTALL))
    assert tuple(name for name in sections if name != "tree") == SECTIONS
    found = {name: re.search(r'<p class="unknown">(.*?)</p>', text) for name, text in sections.items()}
    return {name: html.unescape(said[1]) for name, said in found.items() if said}


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("m.gguf", ()),
        ("m.gguf", ("--split-size", "400kB")),
        ("m.safetensors", ("--formats", "INT4,INT8", "--depth", 0)),
        ("folder", ("--target", "compressed-tensors")),
    ],
)
def test_quantize_alone_fills_every_section(cli, report, original, output, options):
    cli("quantize", original, "--bits", 7, "-o", output, *options)
    page = report(output)
    assert not lacking(page) and 'id="chosen"' in page and page == report(output, "again.html")
    assert str(original) not in page
    assert ('id="tree"' in page) == output.endswith(".safetensors")
    assert not lacking(report(f"{output}.run.json"))
    stored = cli.json("inspect", output)["tensors"]
    names = set(stored) if isinstance(stored, dict) else {one["name"] for one in stored}
    assert set() < read(f"{output}.run.json")["planned"]["losses"].keys() <= names


@pytest.mark.parametrize(
    ("path", "unknown"),
    [
        ("model", "shares curve run"),
        ("model.stats", "map shares curve run"),
        ("gguf-plan.json", "curve run"),
        ("roll-plan.json", "curve run"),
        ("gguf-ir.json", "shares curve run"),
        ("roll-ir.json", "shares curve run"),
        ("gguf-program", "shares curve run"),
        ("roll-program", "shares curve run"),
        ("gguf.gguf", "shares curve"),
        ("roll.safetensors.run.json", "shares curve"),
        ("forms.safetensors", "shares curve run"),
    ],
)
def test_each_input_says_what_it_cannot_tell(report, path, unknown):
    assert list(lacking(report(OLD / path))) == unknown.split()


def test_the_curve_is_the_hull_of_every_mix():
    items = [[Cost(10, 8.0), Cost(20, 2.0), Cost(40, 0.0)], [Cost(5, 3.0), Cost(6, 2.99), Cost(15, 1.0)]]
    assert curve_of(items, 100) == ((115, 11), (125, 5), (135, 3), (155, 1))
    assert curve_of([[Cost(10, 1.0)]], 5) == ((15, 1),)
    assert len(curve_of([[Cost(100, 1.0 + n), Cost(400, 0.0)] for n in range(5000)], 0)) < 60


def test_the_record_keeps_the_plans_losses_under_the_stored_names(cli, report, original, out):
    cli("plan", original, "--bits", 5, "-o", "plan.json")
    cli("run", "plan.json", "-o", out)
    plan, kept = read("plan.json"), read(f"{out}.run.json")["planned"]
    assert kept["losses"]["blk.1.attn_q.weight"] == plan["tensors"]["model.layers.1.self_attn.q_proj.weight"]["loss"]
    assert sum(kept["losses"].values()) == pytest.approx(sum(one["loss"] for one in plan["tensors"].values()))
    assert kept["curve"] == plan["curve"] and all(a[0] < b[0] and a[1] >= b[1] for a, b in pairwise(kept["curve"]))
    assert list(lacking(report("plan.json"))) == ["run"]

    # Another order, another spelling and other comments are the same plan.
    plan["tensors"]["lm_head.weight"] |= {"why": "mine", "decision": "quantize"}
    Path("plan.json").write_text(json.dumps(plan, sort_keys=True))
    assert not cli.json("inspect", "plan.json")["edited"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors, name: tensors[name].update(format="Q8_0"),
        lambda tensors, name: tensors[name].pop("guide"),
        lambda tensors, name: tensors.pop(name),
    ],
    ids=["format", "guide", "left out"],
)
def test_an_edited_plan_claims_no_losses(cli, report, original, out, edit):
    cli("plan", original, "--bits", 5, "--formats", "Q4_0,Q5_0", "-o", "plan.json")
    edit((plan := read("plan.json"))["tensors"], "model.layers.0.mlp.up_proj.weight")
    Path("plan.json").write_text(json.dumps(plan))
    cli("run", "plan.json", "-o", out)
    assert "planned" not in read(f"{out}.run.json")
    for path in ("plan.json", out):
        assert "edited" in lacking(page := report(path))["curve"] and "of the loss" not in page


def test_a_record_speaks_only_for_its_own_artifact(cli, report, original, out):
    cli("quantize", original, "--type", "Q4_0", "-o", out)
    assert "--size or --bits" in lacking(report(out))["curve"]
    cli("quantize", original, "--type", "IQ4_NL", "-o", "other.gguf")
    assert out.stat().st_size == Path("other.gguf").stat().st_size
    shutil.copy("other.gguf", out)
    assert "is of another file" in lacking(report(out))["run"]
    assert "has changed" in lacking(report(record := Path(f"{out}.run.json")))["map"]
    out.unlink()
    assert "not beside" in lacking(page := report(record))["map"] and "Q4_0" in page and "blk.0." in page
    Path("other.gguf.run.json").write_text("{")
    assert "is damaged" in lacking(report("other.gguf"))["run"]


def test_a_run_that_could_not_execute_is_shown_as_such(cli, report, monkeypatch):
    monkeypatch.setenv("PATH", "")
    ir = [op("LOAD", [], "a", data=[[1, 2], [3, 4]]), op("GEMM", ["a", "a"], "b"), op("EMIT", ["b"], "c")]
    cli("run", write_ir(Path("ir.json"), *ir), "--backend", "cuda", "-o", "c.safetensors", status=3)
    page = report("c.safetensors.failed.json")
    assert "The run failed" in page and "NOT EXECUTED" in page and ">EXECUTED" not in page


def test_the_page_never_takes_the_place_of_an_input(cli, model):
    cli("quantize", model, "--type", "Q8_0", "-o", "m.gguf")
    for index, (path, read) in enumerate(
        [
            ("m.gguf", "m.gguf"),
            ("m.gguf", "m.gguf.run.json"),
            ("m.gguf.run.json", "m.gguf"),
            (model, model / "config.json"),
        ]
    ):
        before = Path(read).read_bytes()
        (link := Path(f"{index}.html")).hardlink_to(read)
        assert "name another output" in cli("inspect", path, "--html", link, status=2).stderr
        assert "end the name in .html" in cli("inspect", path, "--html", read, status=2).stderr
        assert link.read_bytes() == before
    assert "regular file" in cli("inspect", "m.gguf", "--html", model, status=2).stderr
    cli("inspect", "absent.gguf", "--html", "new.html", status=2)
    assert not list(Path().glob("new.html*"))


def test_a_roll_op_shows_its_leaves(cli, report):
    load = op("LOAD", [], "a", data=np.arange(512).reshape(8, 64).tolist())
    ops = load, op("ROLL", ["a"], "b", depth=2), op("QUANTIZE", ["b"], "c", bits=4), op("EMIT", ["c"], "w")
    cli("run", write_ir(Path("ir.json"), *ops), "-o", "w.safetensors")
    assert cli.json("inspect", "w.safetensors")["decisions"]["QUANTIZE"]["leaves"] == 4
    assert "`- [6:8, :]" in cli("inspect", "w.safetensors").stdout and "[6:8, :]" in report("w.safetensors")


def test_adapters_and_quantized_checkpoints_are_named(cli, report, model):
    assert "note" not in cli.json("inspect", model)
    tiny.edit_json(model / "config.json", quantization_config={"quant_method": "gptq"})
    assert "note" not in cli.json("inspect", model)
    tiny.edit_weights(model, lambda tensors: tensors.update({"fc.qweight": tensors["model.norm.weight"].int()}))
    assert "already quantized (gptq)" in cli("inspect", model).stdout and "(gptq)" in report(model)
    (model / "config.json").unlink()
    tiny.edit_json(model / "adapter_config.json", base_model_name_or_path="base")
    assert "LoRA adapter for base" in cli.json("inspect", model)["note"]


def test_in_a_browser(cli, report, original, out, tmp_path):
    cli("quantize", original, "--bits", 5, "-o", out)
    report(out, "model.html")
    save_file({name: np.ones((2, 32), np.float32) for name in NAMES}, "source.safetensors")
    cli("quantize", "source.safetensors", "--type", "F32", "-o", "<b>odd.safetensors")
    report("<b>odd.safetensors", "names.html")
    experts = product(range(48), range(132), ("gate", "up", "down"))
    plan = {
        f"model.layers.{layer}.mlp.experts.{n}.{kind}.weight": {
            "decision": "QUANTIZE",
            "cost_params": {"bits": 3 + n % 3},
        }
        for layer, n, kind in experts
    }
    Path("experts.json").write_text(json.dumps(plan))
    assert len(plan) > 19_000 and len(report("experts.json", "experts.html")) < 6_000_000
    pages = ("model.html", 1200), ("model.html", 400), ("names.html", 1200), ("experts.html", 1200)
    wide, _, odd, many = seen = look_at(tmp_path, *pages)

    for page in seen:
        assert page["fetched"] == page["overflow"] == 0 and min(cell["width"] for cell in page["cells"]) >= 5
        assert not {"script", "img", "link"} & set(page["tags"])
        assert not {"onclick", "src", "href"} & set(page["attributes"])

    stored, cells = formats(out), {cell["tip"].partition(":")[0]: cell for cell in wide["cells"]}
    assert not wide["names"] and wide["chosen_on_line"]
    assert cells.keys() == {name for name in stored if name.startswith("blk.")}
    colours = {}
    for name, cell in cells.items():
        assert f": {stored[name]};" in cell["tip"]
        assert colours.setdefault(re.search(r"[\d.]+ bits", cell["tip"])[0], cell["colour"]) == cell["colour"]
    assert len(set(colours.values())) == len(colours) > 2
    first, beside, below = (cells[f"blk.{name}.weight"] for name in ("0.ffn_up", "1.ffn_up", "0.attn_k"))
    assert first["y"] == beside["y"] < below["y"] and first["x"] == below["x"] < beside["x"]

    assert odd["title"].startswith("<b>odd") and set(odd["names"]) == {*NAMES[:2], r"bell\x07\n\u202e.1.b"}
    assert wide["cut_short"] == many["cut_short"] == 0
    assert len(many["cells"]) == 48 * 3 and len(many["names"]) == len(plan) and many["height"] < 2000
