"""The cuda back end without a GPU: real pycuda and the real sources over a stand-in, and hosts that lack parts."""

import ctypes
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest
import stand_in
import tiny
from ir.test_gemm import EXPECTED, attention_output
from numpy.testing import assert_allclose
from outside import ROOT, SMOL, call, real_model, tool, weights
from programs import write_ir
from rolls import normal, save

from tensorroll_cli.backends import probe, speeds
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.backends.cuda import toolchain
from tensorroll_cli.backends.cuda.compiler import Compiler
from tensorroll_cli.backends.protocol import Kind
from tensorroll_cli.backends.speeds import Speeds, cuda_is_faster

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


def test_auto_times_each_kind_of_work_once_and_leaves_a_slower_gpu_alone(host, gemm_ir, tmp_path, out):
    host = host | {"XDG_CACHE_HOME": str(tmp_path)}
    large = f"from {probe.__name__} import cuda_pays; print(cuda_pays(dict(rounding=10**10, products=1), None))"

    def lowered(**settings):
        done = stand_in.run(host, *TENSORROLL, "lower", gemm_ir, "-o", tmp_path / "program", "--json", **settings)
        return json.loads(done.stdout)["backend"], done.stderr

    assert lowered(crash=1) == ("cpu", "") and not list(tmp_path.glob("tensorroll/*.json"))
    assert stand_in.run(host, sys.executable, "-c", large).stdout == "False\n"
    kept = {path.name.split("-")[0]: Speeds.read(path) for path in tmp_path.glob("tensorroll/*.json")}
    assert kept.keys() == {"rounding", "products"} and all(one.opening_seconds for one in kept.values())
    assert lowered(crash=1) == ("cpu", "")

    for path in tmp_path.glob("tensorroll/*.json"):
        Speeds(cpu=1, cuda=2).write(path)
    assert lowered() == ("cuda", "")
    backend, said = lowered(flipped_bits=1)
    assert backend == "cpu" and "using cpu, because" in said
    model = tiny.write_model(tmp_path / "small", num_hidden_layers=1)
    stand_in.run(host, *TENSORROLL, "quantize", model, "--type", "Q4_K", "-o", out, status=1, lost_after_launches=3)
    assert json.loads(out.with_name("out.gguf.failed.json").read_text())["backend"] == "auto"


def test_a_faster_gpu_must_have_work_enough_to_make_up_for_opening_it():
    speeds = {"rounding": Speeds(cpu=1e9, cuda=4e9, opening_seconds=1), "samples": Speeds(cpu=1e8, cuda=1e7)}
    assert not cuda_is_faster({"rounding": 10**9}, speeds, None)
    assert cuda_is_faster({"rounding": 10**10}, speeds, None)
    assert not cuda_is_faster({"rounding": 10**10, "samples": 10**9}, speeds, None)


@pytest.mark.parametrize("kind", get_args(Kind))
def test_every_kind_of_work_has_a_trial(kind, monkeypatch):
    monkeypatch.setattr(speeds, "_MOST_ROWS", 8)
    found = speeds.measure([kind], CpuBackend())[kind]
    assert min(found.cpu, found.cuda) > 0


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


def test_the_gpu_check_runs_to_its_end(host, tmp_path):
    """Only a rehearsal: its figures mean nothing here."""
    real_model(SMOL)
    call(sys.executable, ROOT / "benchmarks/sample.py")
    command = (sys.executable, ROOT / "scripts/gpu_check.py", report := tmp_path / "report.md", "--installed")
    stand_in.run(host | {"HF_HUB_OFFLINE": "1"}, *command, "--rehearse", "")
    assert report.read_text().count("\nDone after") == 7 and "wrote the same bytes" in report.read_text()
    stand_in.run(host, *command, "--seconds", 1, status=3, hang=1)
    assert "STOPPED at its limit" in report.read_text()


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
    assert doctor(host | {"PYTHONPATH": ""})["causes"] == ["no-pycuda", "no-nvrtc"]
    assert doctor(host | {"PATH": os.devnull})["ok"]
    assert doctor(host | {"TENSORROLL_PROBE_SECONDS": "2"}, hang=1)["causes"] == ["hung"]


def test_a_hung_probe_that_nobody_stops_ends_itself(host, tmp_path):
    probe = (sys.executable, "-m", "tensorroll_cli.backends.probe", "cuda", tmp_path / "probe.json", 0, "")
    stand_in.run(host | {"TENSORROLL_PROBE_SECONDS": "1"}, *probe, status=-signal.SIGALRM, hang=1)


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


def test_a_tegra_cubin_is_not_chosen_for_another_card(host):
    compiler = Compiler(ctypes.CDLL(f"{host['XDG_CACHE_HOME']}/site/nvidia/cu13/lib/libnvrtc.so.13"))
    assert [compiler.architecture("card", (8, minor), 13000) for minor in (7, 9)] == ["sm_87", "sm_86"]
