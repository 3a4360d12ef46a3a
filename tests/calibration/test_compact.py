"""Low-rank statistics, BF16, and what keeps calibration within a large model's means."""

import json

import numpy as np
import pytest
import tiny
import torch
from numpy.testing import assert_allclose

import tensorroll_cli as tensorroll
from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.calibration import calibrate, devices, network, sampling, weights
from tensorroll_cli.calibration.progress import SavedSteps
from tensorroll_cli.calibration.sizes import Sizes
from tensorroll_cli.calibration.sums import Sums
from tensorroll_cli.formats.low_rank import LowRank, weighted_sum, whole
from tensorroll_cli.runtime.journal import Section
from tensorroll_cli.statistics import file as statistics
from tensorroll_cli.statistics import matrix
from tensorroll_cli.statistics.factor_cache import FactorCache

DOWN = "model.layers.0.mlp.down_proj.weight"


def vectors(count, columns=300):
    """Twenty strong directions above noise, in columns of very different sizes, one of them dead."""
    chance = torch.Generator().manual_seed(count)
    strong = torch.randn(count, 20, generator=chance) / torch.arange(1, 21) @ torch.randn(20, columns, generator=chance)
    return (3 * strong + torch.randn(count, columns, generator=chance)) * torch.arange(columns) ** 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [0, 5, 500, 3000])
def test_the_sketch_is_the_top_of_the_eigendecomposition(dtype, count):
    sums = Sums((1, 300), 16, torch.empty(0, dtype=dtype), count)
    for run in vectors(count).split(200):
        sums.add(run.clone())
    found, exact = sums.statistics(1).hessian, (vectors(count).double().T @ vectors(count).double() / 2).numpy()
    assert_allclose(found.entries, exact.diagonal(), 1e-4)
    sizes = np.sqrt(exact.diagonal()).clip(min=1e-9)
    values, turn = np.linalg.eigh(exact / np.outer(sizes, sizes))
    expected = turn[:, -16:] * (values[-16:] - values[1:-16].mean()) @ turn[:, -16:].T
    assert_allclose((unit := found.vectors / sizes[:, None]) @ unit.T, expected, atol=0.02)
    assert (sums.tensors[0].numel() == 0) == (count < 600)


def test_one_sequence_with_a_vast_gradient_does_not_drown_the_others():
    sums, gradient = Sums((2, 8), None, torch.empty(0)), torch.tensor([1.0, 0]).repeat(8, 3, 1)
    gradient[1] = torch.tensor([0, 1e4])
    for inputs, own in zip(torch.eye(8)[:, None].repeat(1, 3, 1).split(4), gradient.split(4), strict=True):
        sums.add_product(inputs, own, 4)
    assert_allclose(sums.statistics(24).hessian.diagonal() * 16, [1, 4, 1, 1, 1, 1, 1, 1], 1e-5)
    assert_allclose(sums.statistics(24).shares, [7 / 11, 4 / 11], 1e-5)


def test_nor_does_one_of_an_experts_tokens():
    sums, gradient = Sums((1, 100), None, torch.empty(0)), torch.ones(100, 1)
    gradient[7] = 1e4
    sums.add_product(torch.eye(100), gradient, None)
    assert sums.statistics(100).samples == pytest.approx(100)


def test_joined_matrices_keep_their_rank():
    v = np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32)
    terms = [
        (weight, LowRank(2 * np.square(own).sum(1), own)) for weight, own in ((1, v), (3, v * np.arange(8, dtype="f")))
    ]
    joined = weighted_sum(terms)
    assert joined.rank == 8
    assert_allclose(whole(joined), whole(terms[0][1]) + 3 * whole(terms[1][1]), atol=1e-2)


@pytest.mark.parametrize(
    ("matrices", "experts"),
    [
        ([(2048, 2048)] * 4 + [(8192, 2048)] * 2 + [(2048, 8192)], []),
        ([(4096, 4096), (1024, 4096), (14336, 4096)] * 2 + [(4096, 14336)], []),
        ([(4096, 2048), (512, 2048), (512, 2048), (2048, 4096)], [(1536, 2048), (2048, 768)] * 128),
    ],
)
def test_a_real_layers_statistics_take_under_a_tenth_of_it(matrices, experts):
    shapes = [*((shape, False) for shape in matrices), *((shape, True) for shape in experts)]
    entries = [statistics.MatrixEntry(weights="", shape=one[0], rank=statistics.rank_for(*one)) for one in shapes]
    manifest = statistics.StatisticsManifest(
        model="", text="", tokens=1, matrices={str(n): e for n, e in enumerate(entries)}
    )
    assert statistics.Writer(-1, manifest).bytes < 0.1 * sum(2 * rows * columns for (rows, columns), _ in shapes)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide") / "model"
    tiny.write_model(folder, dtype=torch.bfloat16, hidden_size=256, intermediate_size=1280, num_hidden_layers=1)
    tensorroll.calibrate(folder, folder / "m.stats", tokens=2000)
    return folder


def test_low_rank_does_nearly_as_well_as_whole_in_each_target(cli, wide, monkeypatch):
    monkeypatch.setattr(statistics, "WHOLE_COLUMNS", 4096)
    tensorroll.calibrate(wide, "whole.stats", tokens=2000)
    low, full = (statistics.StatisticsFile(path) for path in (wide / "m.stats", wide.cwd() / "whole.stats"))
    assert low.read(DOWN, low.shape(DOWN)).hessian.rank == 512 and full.manifest.matrices[DOWN].rank is None
    for output, asked in (
        ("{}.gguf", ("--type", "Q3_K")),
        ("{}", ("--type", "INT4:channel", "--target", "compressed-tensors")),
        ("{}.safetensors", ("--bits", 4)),
    ):
        given = {"low": ("--stats", low.path), "full": ("--stats", full.path), "plain": ()}
        for name, more in given.items():
            cli("quantize", wide, *asked, *more, "-o", output.format(name))
        found = cli.json("eval", *map(output.format, given), "--against", wide)["artifacts"]
        assert found[0]["kl"] < min(1.1 * found[1]["kl"], 0.9 * found[2]["kl"])


@pytest.mark.parametrize("target", ["gguf", "compressed-tensors"])
def test_a_matrix_is_factored_once_for_a_ladder(cli, wide, tmp_path, monkeypatch, target):
    calls, factorize = [], matrix.factorize
    monkeypatch.setattr(matrix, "factorize", lambda *args, **more: calls.append(1) or factorize(*args, **more))
    command = "quantize", wide, "--target", target, "--stats", wide / "m.stats", "--bits", 6.5, "--bits", 7, "--bits", 8
    cli(*command, "-o", "kept-{budget}")
    in_floats = target == "compressed-tensors"  # Its embedding.
    assert len(calls) == len(statistics.StatisticsFile(wide / "m.stats").manifest.matrices) - in_floats
    assert not list(tmp_path.glob("*.journal*"))
    monkeypatch.setattr(FactorCache, "put", lambda *_: None)
    cli(*command, "-o", "again-{budget}")
    kept, again = (
        [json.loads(path.read_text())["artifacts"][0]["sha256"] for path in sorted(tmp_path.glob(f"{name}*.run.json"))]
        for name in ("kept", "again")
    )
    assert len(kept) == 3 and kept == again


def test_the_cache_gives_nothing_that_is_damaged_and_leaves_room(tmp_path):
    made = matrix.MatrixStatistics(np.eye(32, dtype=np.float32), np.arange(999), 0.1).importance(None)
    (cache := FactorCache(tmp_path, 0)).put("a", made)
    assert cache.get("a").shares[-1] == 998 and cache.get("b") is None
    (path,) = tmp_path.iterdir()
    for damaged in (path.read_bytes().replace(b"\xe6\x03", b"\xe7\x03"), path.read_bytes()[:500], b""):
        path.write_bytes(damaged)
        assert cache.get("a") is None
    FactorCache(tmp_path, 1 << 60).put("b", made)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_bf16_measures_what_f32_does(tmp_path, monkeypatch, kind):
    folder, found = tiny.write_model(tmp_path / "model", kind, dtype=torch.bfloat16, num_hidden_layers=1), []
    tiny.edit_weights(
        folder, lambda all: all.update({name: one.float() * 1.001 for name, one in all.items() if "o_proj" in name})
    )
    (text := tmp_path / "text").write_text(" ".join(tiny.CORPUS) * 9)
    monkeypatch.setattr("tensorroll_cli.calibration.sweep.draw", lambda chances, points: (99 * points).long())
    for narrow in (False, True):
        monkeypatch.setattr(network, "has_bf16", lambda _, narrow=narrow: narrow)
        tensorroll.calibrate(folder, path := tmp_path / f"{narrow}.stats", text, tokens=400)
        found.append(statistics.StatisticsFile(path))
    assert found[0].digest != found[1].digest
    for name in (one for one in found[0].manifest.matrices if "expert" not in one):
        exact, rounded = (one.read(name, one.shape(name)).hessian for one in found)
        assert np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)
        assert all(map(np.array_equal, *(one.fingerprints(name) for one in found)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_model_with_more_digits_is_run_in_f32(tmp_path, monkeypatch, dtype):
    folder = tiny.write_model(tmp_path / "model", dtype=dtype)
    monkeypatch.setattr(network, "has_bf16", lambda _: True)
    assert network.Network(open_model(folder), "tested", "cpu").dtype == torch.float32


@pytest.mark.parametrize(("host", "reads"), [(10**9, 1), (0, 12)])
def test_blocks_that_a_gpu_cannot_hold_wait_in_host_memory(original, tmp_path, monkeypatch, host, reads):
    monkeypatch.setattr(sampling, "own_memory", lambda device: 0)
    with devices.torch_session(1):
        (running := network.Network(open_model(original), "tested", "cpu")).trace()
        names = []
        running.use(lambda tensor: names.append(tensor.name) or weights.source_values(tensor))
        tokens = sampling.opened_with([[5]], 12)
        sampling.write_text(
            running, tokens, torch.zeros(11, 1), SavedSteps(tmp_path / "kept", Section(), lambda: None), host
        )
    assert names.count(DOWN) == reads and Sizes(running, 12).placed(1, 0, 10**9) == (2, 0)


@pytest.mark.parametrize(
    ("backend", "number", "gpus", "apple", "expected"),
    [
        ("auto", None, 2, False, "cuda:0"),
        ("auto", 1, 2, False, "cuda:1"),
        ("cpu", None, 2, True, "cpu"),
        ("auto", None, 0, True, "mps"),
        ("cuda", None, 0, True, "cpu"),
    ],
)
def test_the_device(monkeypatch, backend, number, gpus, apple, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: apple)
    assert devices.device_for(backend, number) == expected


def test_the_commands_obey_the_device(cli, original, built, out, monkeypatch):
    built(original)
    for command in (("calibrate", original, "--tokens", 16, "-o", "m.stats"), ("eval", out, "--against", original)):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            assert "cuda" in cli(*command, "--device", 99, status=3).stderr
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "device_count", lambda: 1)
            assert "torch sees 1 GPU" in cli(*command, "--device", 99, status=2).stderr
            cli(*command, "--backend", "cpu")


def test_an_impossible_budget_is_refused_before_calibrating(original, refused, monkeypatch):
    monkeypatch.setattr(calibrate.Calibration, "write", None)
    assert "smallest" in refused(original, "--size", "1kB", "--calibrate")


def test_a_plain_quantize_says_what_calibration_would_add(cli, wide, out):
    for asked, lines in ((("--bits", 5), 1), (("--type", "Q8_0"), 0), (("--bits", 5, "--stats", wide / "m.stats"), 0)):
        assert cli("quantize", wide, *asked, "-o", out).stderr.count("--calibrate would add") == lines
