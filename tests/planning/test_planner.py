import itertools
import json
import re

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from outside import formats

from tensorroll_cli.planning.solver import Cost, solve
from tensorroll_cli.runtime.sizes import parse_size

OPTIONS = st.builds(Cost, st.integers(1, 2000), st.integers(0, 1000).map(float))


def total(options):
    return Cost(sum(option.bytes for option in options), sum(option.loss for option in options))


@given(st.lists(st.lists(OPTIONS, min_size=1, max_size=4), min_size=1, max_size=5), st.integers(0, 5000))
def test_the_solver_finds_what_brute_force_finds(items, spare):
    budget = sum(min(costs).bytes for costs in items) + spare
    found = total([costs[index] for costs, index in zip(items, solve(items, budget), strict=True)])
    assert found.bytes <= budget
    assert found.loss == min(one.loss for one in map(total, itertools.product(*items)) if one.bytes <= budget)


def test_the_solver_gives_up_many_small_gains_for_one_large_one():
    items = [[Cost(0, 2.0), Cost(1000, 0.0)]] * 500 + [[Cost(0, 900.0), Cost(480_000, 0.0)]]
    chosen = solve(items, 500_000)
    assert (chosen[-1], sum(chosen[:-1])) == (0, 500)
    items[-1] = [Cost(0, 950.0), Cost(480_000, 0.0)]
    chosen = solve([*items[100:]], 500_000)
    assert (chosen[-1], sum(chosen[:-1])) == (1, 20)


@pytest.mark.parametrize(
    ("text", "size"),
    [("90MB", 90_000_000), ("90 mb", 90_000_000), ("1.5GiB", 3 << 29), ("123", 123), (" 4.1gb ", 4_100_000_000)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_a_ladder_fits_each_budget_within_one_percent(cli, model, tmp_path, built):
    sizes = range(520_000, 1_450_000, 93_001)
    cli("quantize", model, *itertools.chain(*(("--size", size) for size in sizes)), "-o", "m-{budget}.gguf")
    for size in sizes:
        assert 0.99 * size <= (tmp_path / f"m-{size}.gguf").stat().st_size <= size
    assert built(model, "--size", sizes[3]) == (tmp_path / f"m-{sizes[3]}.gguf").read_bytes()


def test_bits_count_the_whole_file(cli, model, out):
    (artifact,) = cli.json("quantize", model, "--bits", 4.5, "-o", out)["artifacts"]
    assert artifact["weights"] == 2 * 416 * 256 + 2 * (3 * 512 * 256 + 3 * 256 * 256 + 2 * 256) + 256
    assert 4.45 < 8 * out.stat().st_size / artifact["weights"] <= 4.5


def test_an_impossible_budget_names_the_smallest_possible_size(model, refused, built):
    least = int(re.search(r"--size (\d+)", refused(model, "--size", "1kB").split(";")[1])[1])
    refused(model, "--size", least - 1)
    assert len(built(model, "--size", least)) == least


def test_a_generous_budget_keeps_the_source_and_says_so(cli, model, out):
    assert "takes only" in cli("quantize", model, "--size", "1GB", "-o", out).stderr
    assert set(formats(out).values()) == {"F32"}


def test_type_falls_back_to_the_smallest_format_that_is_no_narrower(cli, tmp_path, out):
    folder = tiny.write_model(tmp_path / "model", hidden_size=576, intermediate_size=172, num_hidden_layers=1)
    warnings = cli("quantize", folder, "--type", "q4_k", "-o", out).stderr
    assert "rows of 576 values do not split into Q4_K" in warnings and "F16 instead of Q4_K in 1 of" in warnings
    found = formats(out)
    assert found["blk.0.attn_q.weight"] in ("IQ4_NL", "Q4_0") and found["blk.0.ffn_down.weight"] == "F16"
    cli("quantize", folder, *(unpadded := ("--bits", 7, "--pad", "off")), "-o", out)
    assert formats(out)["blk.0.ffn_down.weight"] == "F16"
    assert (
        "these fit: F16, BF16, F32"
        in cli("quantize", folder, *unpadded, "--set", "down=Q4_0", "-o", out, status=2).stderr
    )


def test_set_and_formats(model, built, out):
    data = built(
        model, "--size", "1.1MB", "--formats", "q4_0, Q8_0", "--set", r"layers\.0\.=Q6_K", "--set", "0.mlp.up=Q2_K"
    )
    found = formats(out)
    assert [found[f"blk.0.{name}.weight"] for name in ("attn_q", "ffn_up", "attn_norm")] == ["Q6_K", "Q2_K", "F32"]
    assert {format for name, format in found.items() if "blk.0" not in name} == {"Q4_0", "Q8_0", "F32"}
    assert len(data) <= 1_100_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--type", "Q4_K_XL"], "--preset Q4_K_M"),
        (["--size", "1,5GB"], "no commas"),
        (["--bits", "4,5"], "no comma"),
        (["--bits", "nan"], "positive number"),
        (["--bits", 4, "--bits", 5], "{budget}"),
        (["--bits", 5, "--set", "ffn_out=Q6_K"], "matches no tensor"),
        (["--bits", 5, "--set", "*.weight=Q6_K"], "not a regular expression"),
        (["--bits", 5, "--set", "norm=Q8_0"], "stay exact"),
        (["--bits", 5, "--threads", 0], "1 or more"),
        (["--bits", 5, "--revision", "main"], "local path"),
        (["--threads", 1], "no budget"),
    ],
)
def test_bad_requests(model, refused, arguments, message):
    assert message in refused(model, *arguments)


def test_a_plan_explains_each_choice(cli, model, tmp_path):
    cli("plan", model, "--bits", 5, "-o", "plan.json")
    entry = json.loads((tmp_path / "plan.json").read_text())["tensors"]["lm_head.weight"]
    (line,) = (line for line in cli("inspect", "plan.json").stdout.splitlines() if line.startswith("lm_head"))
    assert entry["format"] != entry["runner_up"] and entry["runner_up"] in entry["why"]
    assert all(entry[key] in line for key in ("format", "runner_up", "why"))
