"""The cuda back end without a GPU: real pycuda and the real sources over a stand-in, and hosts that lack parts."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import stand_in
import tiny
from ir.test_gemm import EXPECTED, attention_output
from numpy.testing import assert_allclose
from outside import ROOT, SMOL, call, real_model, tool, weights
from programs import write_ir
from rolls import normal, save

from tensorroll_cli.backends.cuda import toolchain

TENSORROLL = (sys.executable, "-P", "-m", "tensorroll_cli")
without_a_gpu = pytest.mark.skipif(toolchain._driver_fault() is None, reason="this host has a GPU")


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return stand_in.environment(tmp_path_factory.mktemp("stand-in"))


@pytest.fixture
def gemm_ir(tmp_path):
    return write_ir(tmp_path / "ir.json", *attention_output())


def doctor(host, *arguments, **settings):
    report = json.loads(stand_in.run(host, *TENSORROLL, "doctor", "--json", *arguments, **settings).stdout)
    return next(probe for probe in report["backends"] if probe["name"] == "cuda")


def failed_ops(out):
    assert not out.exists()
    return json.loads(out.with_name("out.gguf.failed.json").read_text())["ops"]


def test_the_back_end_suite_on_the_stand_in(host):
    def run(choice):
        options = ("--noconftest", "-p", "no:cacheprovider", "-x", "--tb=short", "-k", f"({choice}) and not cudaq")
        suite = (sys.executable, "-m", "pytest", ROOT / "tests/backends/test_backends.py", *options)
        return stand_in.run(host | {"REQUIRE_CUDA": "1"}, *suite).stdout

    with ThreadPoolExecutor() as pool:
        for report in pool.map(run, ["cuda and _K", "cuda and not _K"]):
            assert " passed" in report and "skipped" not in report


def test_quantize_on_the_stand_in_writes_the_cpus_bytes(host, tmp_path, built, out):
    model = tiny.write_model(tmp_path / "small", num_hidden_layers=1)
    request = ("--bits", 7, "--formats", "Q4_K,Q8_0,Q5_0")
    expected = built(model, *request, "--backend", "cpu")
    stand_in.run(host, *TENSORROLL, "quantize", model, *request, "--device", 1, "--threads", 6, "-o", out, devices=2)
    assert out.read_bytes() == expected
    ops = json.loads(out.with_name("out.gguf.run.json").read_text())["ops"]
    placed = {(op["backend"], op["detail"]["device"]) for op in ops if op["op"] == "QUANTIZE"}
    assert placed == {("cuda", "a stand-in on the CPU (device 1)")}


def test_a_container_on_the_stand_in_has_the_cpus_bytes(host, cli, tmp_path):
    source = save(tmp_path / "m.safetensors", {"w": normal(40, 128) * normal(40, 1, seed=1)})
    request = ("quantize", source, "--bits", 8, "--quantum-policy", "force", "--formats", "TCQ", "-o")
    for name, command in (("rolled", request), ("plain", ("restore", "rolled.safetensors", "-o"))):
        cli(*command, f"{name}.safetensors", "--backend", "cpu")
        stand_in.run(host, *TENSORROLL, *command, f"cuda-{name}.safetensors", "--backend", "cuda")
        assert (tmp_path / f"cuda-{name}.safetensors").read_bytes() == (tmp_path / f"{name}.safetensors").read_bytes()
    ops = json.loads((tmp_path / "cuda-rolled.safetensors.run.json").read_text())["ops"]
    assert {op["op"] for op in ops if op["backend"] == "cuda"} == {"ROTATE", "ENTANGLE", "MEASURE", "QUANTIZE"}


def test_a_padded_program_on_the_stand_in(host, cli, gemm_ir, tmp_path, out):
    cli("lower", gemm_ir, "--backend", "cuda", "-o", "program")
    stand_in.run(host, *TENSORROLL, "run", "program", "-o", out)
    assert_allclose(weights(out)["result"], EXPECTED, atol=1e-4)
    (tmp_path / "program/gemm-Q4_0.cu").write_text("// edited")
    assert "run `lower` again" in stand_in.run(host, *TENSORROLL, "run", "program", "-o", out, status=3).stderr


def test_a_program_from_another_release_runs_on_this_ones_kernels(host, cli, gemm_ir, tmp_path, out):
    cli("lower", gemm_ir, "--backend", "cuda", "-o", "program")
    for source in (tmp_path / "program").glob("*.cu"):
        source.write_text("// Written by tensorroll, which compiles it with: nvcc -cubin\nnot this release's kernels")
    assert "another release's" in stand_in.run(host, *TENSORROLL, "run", "program", "-o", out).stderr
    assert_allclose(weights(out)["result"], EXPECTED, atol=1e-4)


@pytest.mark.parametrize(("flipped_bits", "backend"), [(0, "cuda"), (1, "cpu")])
def test_auto_picks_cuda_only_where_its_bytes_are_right(host, gemm_ir, out, flipped_bits, backend):
    done = stand_in.run(host, *TENSORROLL, "run", gemm_ir, "-o", out, "--json", flipped_bits=flipped_bits)
    assert json.loads(done.stdout)["artifacts"][0]["backend"] == backend
    assert ("using cpu, because" in done.stderr) == (backend == "cpu")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"memory": 5000}, "is out of memory"),
        ({"lost_after_launches": 3}, "failed or was lost"),
        ({"lost_after_launches": 3, "no_pop_after_launches": 3}, "failed or was lost"),
    ],
)
def test_a_device_that_gives_out_fails_the_op(host, gemm_ir, out, fault, message):
    done = stand_in.run(host, *TENSORROLL, "run", gemm_ir, "--backend", "cuda", "-o", out, status=1, **fault)
    (failed,) = (op for op in failed_ops(out) if op["state"] == "FAILED")
    assert message in failed["reason"] and "--backend cpu" in failed["reason"] and "Traceback" not in done.stderr


def test_a_device_that_gives_out_while_measuring_leaves_a_record(host, model, out):
    command = (*TENSORROLL, "quantize", model, "--type", "Q4_K", "--backend", "cuda", "-o", out)
    assert "is out of memory" in stand_in.run(host, *command, status=1, memory=20_000).stderr
    assert failed_ops(out) == []


def test_the_gpu_benchmarks_run_to_their_end(host):
    """Only a rehearsal: their figures mean nothing here."""
    real_model(SMOL)
    kernels = (ROOT / "benchmarks/gpu_kernels.py", "--side", 512, "--launches", 1, "--formats", "Q4_K")
    assert "| Q4_K |" in stand_in.run(host, sys.executable, *kernels).stdout


def test_a_torn_cache_entry_is_compiled_again(host, tmp_path):
    host = host | {"PYCUDA_CACHE_DIR": str(tmp_path)}
    assert doctor(host)["ok"]
    (entry,) = tmp_path.glob("*.cubin")
    entry.write_bytes(b"")
    assert doctor(host)["ok"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"devices": 0}, "no-device"),
        ({"init_status": 34}, "no-driver"),
        ({"init_status": 803}, "broken-driver"),
        ({"driver_version": 12080}, "toolkit-too-new"),
        ({"capability": 130}, "toolkit-too-old"),
        ({"capability": 61}, "card-too-old"),
        ({"flipped_bits": 4}, "wrong-bytes"),
        ({"crash": 1}, "crashed"),
    ],
)
def test_doctor_names_the_fault(host, settings, cause):
    assert doctor(host, "--require", "cuda", status=3, **settings)["causes"] == [cause]


def test_doctor_names_what_is_not_installed(host):
    assert doctor(host, "--require", "cuda", capability=89)["ok"]
    assert doctor(host, "--device", 1)["causes"] == ["no-device"]
    assert doctor(host | {"PYTHONPATH": ""})["causes"] == ["no-pycuda"]
    assert doctor(host | {"PATH": os.devnull})["causes"] == ["no-nvcc"]
    assert doctor(host | {"TENSORROLL_PROBE_SECONDS": "2"}, hang=1)["causes"] == ["hung"]


@without_a_gpu
def test_without_a_gpu_nothing_is_executed_and_each_source_is_accounted_for(cli, gemm_ir, tmp_path, out):
    tool("nvcc")
    assert "no-driver" in cli.json("doctor")["backends"][1]["causes"]
    assert cli.json("lower", gemm_ir, "--backend", "cuda", "-o", "p")["sources"] == ["encode-Q4_0.cu", "gemm-Q4_0.cu"]

    def states():
        assert "no NVIDIA driver" in cli("run", "p", "--backend", "cuda", "-o", out, status=3).stderr
        assert {op["state"] for op in failed_ops(out)} == {"NOT EXECUTED"}
        return [state for op in failed_ops(out) if "detail" in op for state in op["detail"]["sources"].values()]

    assert states() == ["present, compiles for sm_90"] * 2
    call("nvcc", "-cubin", "-std=c++17", "-arch=sm_90", (tmp_path / "p/gemm-Q4_0.cu").rename(tmp_path / "moved.cu"))
    (tmp_path / "p/encode-Q4_0.cu").write_text("not C++")
    broken, gone = states()
    assert broken.startswith("present, does not compile") and gone == "missing"


@without_a_gpu
def test_a_back_end_asked_for_is_never_swapped(cli, model, out):
    cli("quantize", model, "--type", "Q8_0", "--backend", "cuda", "-o", out, status=3)
    assert failed_ops(out) == [] and "no NVIDIA driver" in cli("inspect", "out.gguf.failed.json").stdout


def test_a_device_contradicts_the_cpu(refused, model):
    assert "leave one of them out" in refused(model, "--bits", 5, "--backend", "cpu", "--device", 0)


def test_a_tegra_cubin_is_not_chosen_for_another_card(monkeypatch):
    monkeypatch.setattr(toolchain, "_nvcc", lambda flag: "release 11.7 sm_80 sm_86 sm_87")
    assert [toolchain.choose_architecture("card", (8, minor), 12000) for minor in (7, 9)] == ["sm_87", "sm_86"]
