"""--preset, --fit and --max-kl, and the labels that files get."""

import json
import math
import re
import struct
import subprocess
from pathlib import Path

import families
import outside
import pytest
import tiny

from tensorroll_cli import Budget, TensorRollError
from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.formats.presets import PRESETS
from tensorroll_cli.models.naming import name_parts
from tensorroll_cli.planning.budget import TooSmallError
from tensorroll_cli.planning.document import Plan, TensorPlan
from tensorroll_cli.planning.smallest import smallest_plan
from tensorroll_cli.targets.gguf import GgufTarget

WIDE = {"hidden_size": 256, "intermediate_size": 256}


def said_by(name, *arguments):
    done = subprocess.run([outside.tool(name), *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: tiny.write_model(folder, num_hidden_layers=17, num_key_value_heads=1, **WIDE),
        lambda folder: tiny.write_model(folder, hidden_size=256, intermediate_size=288, tie_word_embeddings=True),
        lambda folder: tiny.write_model(folder, "gpt2", n_embd=256, n_layer=8),
        lambda folder: families.write(folder, "mixtral", num_experts=8, num_local_experts=8, **WIDE),
    ],
    ids=["shared-heads", "odd-and-tied", "fused", "eight-experts"],
)
def test_presets_have_the_sizes_of_llama_quantize(cli, tmp_path, out, write):
    cli("quantize", model := write(tmp_path / "model"), "--type", "F16", "-o", out)
    (imatrix := tmp_path / "imatrix.dat").write_bytes(struct.pack("<ii1siif", 1, 1, b"x", 1, 1, 1))
    targets = [GgufTarget(open_model(one)) for one in (model, out)]
    for preset in PRESETS:
        said = said_by("llama-quantize", "--dry-run", "--imatrix", imatrix, out, preset)
        wanted = float(re.findall(r"quant size += +(\S+) MiB", said)[0]) * 2**20
        for target in targets:
            ours = target.preset_bytes(preset) - target.fixed_bytes(target.parameters, None)
            assert ours == pytest.approx(wanted, abs=0.0051 * 2**20), preset


def test_a_preset_is_filled_and_labelled(built, model, out):
    data = built(model, "--preset", "q4_k_m")
    assert 0.97 < len(data) / GgufTarget(open_model(model)).preset_bytes("Q4_K_M") <= 1
    assert outside.metadata(out)["general.file_type"] == 15
    assert (
        built(model, "--type", "Q4_K_M")
        == built(model, "--preset", "Q4_K")
        == built(model, "--size", len(data))
        == data
    )


@pytest.mark.parametrize(
    ("arguments", "file_type"),
    [
        ("--type IQ2_M", 29),
        ("--type q5_0 --set (gate|up|down)_proj=Q8_0", 8),
        ("--bits 8.7", 7),
        ("--bits 16.2 --formats F16", 1),
        ("--bits 5 --metadata general.file_type=iq3_m", 27),
        ("--preset Q6_K --metadata general.file_type=int:14", 14),
    ],
)
def test_labels(cli, built, model, out, arguments, file_type):
    data = built(model, *arguments.split())
    assert outside.metadata(out)["general.file_type"] == file_type
    cli("plan", model, *arguments.split(), "-o", "plan.json")
    cli("run", "plan.json", "-o", out)
    assert out.read_bytes() == data


def test_the_card_reaches_the_header(built, model, out):
    card = "license: other\nlicense_name: own\nlanguage: [no, en]\n"
    card += "tags:\n- a\n- base_model:adapter:/home/me/base\npipeline_tag: text-generation"
    (model / "README.md").write_text(f"---\n{card}\nbase_model:\n- some/base\n- /home/me/base\n---\n", newline="\r\n")
    built(model.rename(model.with_name("Tiny-Llama-1.4m-Chat-v0.2")))
    found = {key.removeprefix("general."): value for key, value in outside.metadata(out).items()}
    wanted = {"basename": "Tiny-Llama", "size_label": "1.4M", "finetune": "Chat", "version": "v0.2"}
    wanted |= {"license": "other", "license.name": "own", "languages": ["no", "en"], "tags": ["a", "text-generation"]}
    wanted |= {"base_model.count": 1, "base_model.0.repo_url": "https://huggingface.co/some/base"}
    assert {key: found[key] for key in wanted} == wanted


@pytest.mark.parametrize(
    ("title", "weights", "parts"),
    [
        ("openai-community/gpt2", 124_439_808, "gpt2 124M"),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507", 30 * 10**9, "Qwen3 30B-A3B Instruct-2507"),
        ("Mixtral-8x7B-Instruct-v0.1", 47 * 10**9, "Mixtral 8x7B Instruct v0.1"),
        ("DeepSeek-V3-0324", 671 * 10**9, "DeepSeek-V3-0324 671B"),
        ("Qwen2.5-7B-Instruct-1M", 7 * 10**9, "Qwen2.5 7B Instruct-1M"),
        ("Phi-3-mini-128k-instruct", 3_821_079_552, "Phi-3-mini-128k 3.8B instruct"),
    ],
)
def test_names(title, weights, parts):
    assert list(name_parts(title, weights).values()) == parts.split()


@pytest.mark.parametrize(
    "kind", ["qwen3", "gemma3_text", "gemma4_text", "gpt_oss", "deepseek_v3", "granitemoehybrid", "qwen3_5_text"]
)
def test_fit_counts_what_llama_cpp_allocates(cli, tmp_path, out, kind):
    model = families.write(tmp_path / "model", kind)
    (made,) = cli.json("quantize", model, "--fit", "40MB", "--context", 4000, "-o", out)["artifacts"]
    cache, compute = outside.llama_buffers(out, 4000)
    assert made["overhead"]["cache"] == pytest.approx(cache, abs=0.011 * 2**20)
    assert compute <= made["overhead"]["compute"] <= 2 * compute


def test_fit_leaves_the_rest_to_the_weights(cli, refused, model, out):
    least = int(re.search(r"at least --fit (\d+)MB", refused(model, "--fit", "1MB"))[1])
    beside = GgufTarget(open_model(model)).overhead(None)
    assert beside.context == 256
    assert (least - 2) * 10**6 < beside.bytes < least * 10**6
    shown = cli("quantize", model, "--fit", beside.bytes + 900_000, "-o", out).stdout
    assert 0.98 * 900_000 < out.stat().st_size <= 900_000
    assert re.search("256 tokens: .* of weights .* of KV cache .* of compute buffers", shown)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--preset Q4_K_XL", "choose from Q4_K_S, Q4_K_M"),
        ("--preset F16", "give --type"),
        ("--bits 5 --context 100", "--context is for --fit"),
        ("--fit 1GB --context 0", "above 0"),
        ("--fit 1,5GB", "no commas"),
        ("--max-kl 0", "above 0"),
        ("--max-kl nan", "above 0"),
        ("--preset Q2_K --formats Q8_0", "--preset Q2_K is"),
        ("--bits 5 --metadata general.file_type=99", "a preset's name or its number"),
        ("--bits 5 --set ffn_down=Q4_K_M", "give --preset Q4_K_M"),
        (r"--bits 5 --set (\w*\.?\w*)+\1[XY]=Q4_0", "takes too long"),
    ],
)
def test_what_is_refused(refused, model, arguments, message):
    assert message in refused(model, *arguments.split())


def test_other_targets_have_presets_and_no_fit(cli, model):
    (made,) = cli.json("quantize", model, "--preset", "Q6_K", "-o", "m.safetensors")["artifacts"]
    assert 0.97 < made["bytes"] / GgufTarget(open_model(model)).preset_bytes("Q6_K") <= 1
    assert "llama.cpp's memory" in cli("quantize", model, "--fit", "1GB", "-o", "n.safetensors", status=2).stderr


def test_set_falls_back_to_the_names_of_the_target(built, model):
    assert built(model, "--bits", 6, "--set", "ffn_down=Q8_0") == built(model, "--bits", 6, "--set", "down_proj=Q8_0")


@pytest.mark.parametrize("estimates", [True, False])
@pytest.mark.parametrize(("times", "power"), [(1, 1), (3, 1), (0.2, 0.85), (5, 1.15)])
@pytest.mark.parametrize("limit", [0.002, 0.02, 0.3])
def test_the_search_comes_close_in_four_measurements(estimates, times, power, limit):
    def loss(size):
        return 20 * 4 ** -(size / 10**6)

    def planned(budget):
        if (size := min(budget.limit(1) or math.inf, 16 * 10**6)) < 10**6:
            raise TooSmallError
        tensors = {"w": TensorPlan(decision="QUANTIZE", loss=loss(size))}
        return Plan(bytes=size, weights=8 * 10**6, estimated_kl=1 if estimates else None, tensors=tensors)

    def measure(plan):
        sizes.append(plan.bytes)
        return times * loss(plan.bytes) ** power * (1 + 0.03 * math.sin(plan.bytes))

    sizes = []
    found = smallest_plan(Budget(max_kl=limit), planned, measure)
    assert found.measured_kl <= limit < times * loss(found.bytes / 1.03) ** power
    assert len(sizes) <= 4


def test_max_kl_with_calibration_gives_a_smaller_file_under_the_same_limit(cli, model, out):
    (plain,) = cli.json("quantize", model, "--max-kl", 0.05, "-o", "plain.gguf")["artifacts"]
    (made,) = cli.json("quantize", model, "--max-kl", 0.05, "--calibrate", "--tokens", 4000, "-o", out)["artifacts"]
    (score,) = cli.json("eval", out, "--against", model, "--max-kl", 0.05)["artifacts"]
    assert 0.03 < made["measured_kl"] == pytest.approx(score["kl"])
    assert made["bytes"] < plain["bytes"]


def test_max_kl_is_what_eval_then_measures(cli, model, out):
    (made,) = cli.json("quantize", model, "--max-kl", 0.05, "-o", out)["artifacts"]
    (score,) = cli.json("eval", out, "--against", model, "--max-kl", 0.05)["artifacts"]
    assert 0.03 < made["measured_kl"] == pytest.approx(score["kl"])
    assert json.loads(Path(made["record"]).read_text())["planned"]["budget"] == "--max-kl 0.05"
    failed = cli("quantize", model, "--max-kl", "1e-4", "--formats", "Q4_0", "-o", "no.gguf", status=1)
    assert "even the best file on offer" in failed.stderr


def test_a_budget_is_one_thing():
    with pytest.raises(TensorRollError, match="exactly one"):
        Budget(preset="Q8_0", fit="1GB")
