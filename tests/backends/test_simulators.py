"""CUDA-Q and Q#, through the commands. test_backends.py has their arithmetic."""

import hashlib
import json
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import roll_reader
from numpy.testing import assert_allclose, assert_array_equal
from outside import ROOT, SIMULATORS
from programs import op, write_ir
from rolls import normal, relative_error, restored, save
from safetensors.numpy import load_file
from waiting import HANG_SECONDS, wait_until

from tensorroll_cli import TensorRollError
from tensorroll_cli.backends.circuits import backend as simulator_module
from tensorroll_cli.backends.circuits.trace import largest_difference
from tensorroll_cli.backends.circuits.workers import Workers
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.formats.kernels import Gates

W = normal(5, 13)
W[2:4] = 0
ANGLES = [0.3, -1e-05, 2.1]
CIRCUIT = {"decision": "QUANTUM-ENCODED", "cost_params": {"bits": 32, "angles": ANGLES}}
FAULTS = [([0, 1, 0], ()), ([0, 0], ()), ([3, 4], ()), ([np.nan, 1], ()), ([0, 1], (1.0, 2.0)), ([0, 1], (np.inf,))]

pytestmark = pytest.mark.parametrize("name", SIMULATORS)


@pytest.fixture
def work(tmp_path):
    """Writes a plan, and gives the arguments that name it and its checkpoint."""
    source = save(tmp_path / "m.safetensors", {"w": W, "other": normal(4, 32)})

    def write(**params):
        entry = CIRCUIT | {"cost_params": CIRCUIT["cost_params"] | params}
        (tmp_path / "plan.json").write_text(json.dumps({"w": entry, "other": {"decision": "QUANTIZE"}}))
        return "plan.json", "--model", source

    return write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.fixture
def lowered(cli, work, name, tmp_path):
    def lower(**params):
        cli("build-ir", *work(**params), "-o", "ir.json")
        cli("lower", "ir.json", "--backend", name, "-o", "program")
        return tmp_path / "program"

    return lower


@pytest.fixture(scope="module")
def kept_workers():
    return cache(Workers)


@pytest.fixture
def warm(installed, kept_workers, monkeypatch):
    """Commands share their workers, which are slow to start. Their clock counts 10 ms for a call, and 10 for a shot."""
    clock, call = SimpleNamespace(seconds=0, perf_counter=lambda: clock.seconds), Workers.call

    def timed(self, method, calls):
        clock.seconds += sum(0.01 + (0.01 * arguments[2] if method == "counts" else 0) for arguments in calls)
        return call(self, method, calls)

    monkeypatch.setattr(Workers, "call", timed)
    monkeypatch.setattr(simulator_module, "time", clock)
    monkeypatch.setattr(simulator_module, "Workers", kept_workers)


@pytest.fixture
def absent(monkeypatch):
    """Only the repository's own folders have the toolchains' names."""
    monkeypatch.syspath_prepend(ROOT)
    if any(getattr(find_spec(package), "origin", None) for package in SIMULATORS.values()):
        pytest.skip("a toolchain is installed beside tensorroll")


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def read(path, suffix=""):
    return json.loads(Path(f"{path}{suffix}").read_text())


def test_the_circuits_ops_run_there_and_the_rest_on_cpu(cli, work, out, name, warm):
    said = cli("run", *work(), "--backend", name.replace("cudaq", "CUDA-Q"), "-o", out)
    assert "9 blocks will take about" in said.stderr and "7 blocks on" in said.stdout
    for one in read(out, ".run.json")["ops"]:
        gate = one["op"] in ("ROTATE", "ENTANGLE", "MEASURE")
        assert (one["state"], one["backend"]) == ("EXECUTED", name if gate else "cpu")
        assert ("simulator" in one["detail"]["device"]) == gate == ("trace_circuits" in one["detail"])
    assert_allclose(roll_reader.read(out)["w"], W, atol=2e-6)

    cli("restore", out, "--backend", name, "-o", "back.safetensors")
    ops = read("back.safetensors.run.json")["ops"]
    assert [(one["op"], one["inputs"]) for one in ops if one["backend"] == name] == [("RECONSTRUCT", ["w:0"])]
    assert_allclose(load_file("back.safetensors")["w"], W, atol=2e-6)


def test_unfused_gates_and_shots_alone(cli, work, out, name, warm, tmp_path):
    ops = [
        op("LOAD", [], "a", tensor="w"),
        op("ROLL", ["a"], "halves"),
        op("ENTANGLE", ["halves"], "b", n_qubits=3),
        op("ROTATE", ["b"], "c", angles=[0.5, 1.5]),
        op("RECONSTRUCT", ["c"], "d"),
        op("MEASURE", ["d"], "e", shots=20),
        op("EMIT", ["d"], "exact"),
        op("EMIT", ["e"], "noisy"),
    ]
    cli("run", write_ir(tmp_path / "ir.json", *ops), *work()[1:], "--backend", name, "-o", out)
    assert [one["backend"] == name for one in read(out, ".run.json")["ops"]] == [0, 0, 1, 1, 1, 1, 0, 0]
    found = restored(cli, out)
    assert_allclose(found["exact"], W, atol=3e-6)
    assert 0.01 < relative_error(found["noisy"], W) < 1


def test_a_seed_repeats_on_any_number_of_processes(cli, work, out, name, warm):
    def values(seed, threads):
        cli("run", *work(shots=60, seed=seed), "--backend", name, "--threads", threads, "-o", out)
        return roll_reader.read(out)["w"]

    assert_array_equal(first := values(0, 1), values(0, 2))
    assert not np.array_equal(first, values(1, 1)) and 0.003 < relative_error(first, W) < 0.1


def test_without_the_toolchain_nothing_is_executed(cli, lowered, out, name, absent):
    program = lowered()
    assert not list(program.glob("*.ll"))
    (program / "main.py").unlink()
    assert "not installed" in cli("run", program, "-o", out, status=3).stderr and not out.exists()
    record = read(out, ".failed.json")
    assert {one["state"] for one in record["ops"]} == {"NOT EXECUTED"} and record["trace"] == read(
        program / "trace.json"
    )
    (measure,) = (one for one in record["ops"] if one["op"] == "MEASURE")
    assert "not installed" in measure["reason"] and measure["detail"]["trace_circuits"] == [0]
    assert measure["detail"]["sources"]["main.py"] == "missing"
    assert measure["detail"]["sources"]["trace.json"] == "present, not run"


def test_doctor_is_not_fooled_by_folders(cli, name, absent, monkeypatch):
    monkeypatch.chdir(ROOT)
    report = cli.json("doctor", "--require", name, status=3)
    assert [one["causes"] for one in report["backends"] if one["name"] == name] == [["not-installed"]]


def test_doctor_starts_only_a_simulator_that_is_required(cli, name, installed):
    (probe,) = (one for one in cli.json("doctor")["backends"] if one["name"] == name)
    assert probe["tried"] is False and "ran" not in probe["detail"]


def test_doctor_runs_a_circuit(cli, name, installed, monkeypatch):
    monkeypatch.chdir(ROOT)
    (probe,) = (one for one in cli.json("doctor", "--require", name)["backends"] if one["name"] == name)
    assert "two-qubit" in probe["detail"] and "simulator" in probe["detail"]


def test_a_toolchain_that_crashes_is_unavailable(cli, work, out, name, monkeypatch, tmp_path):
    (tmp_path / f"{SIMULATORS[name]}.py").write_text("import os; print('bad wheel', flush=True); os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    assert "crashed (Aborted: bad wheel)" in cli("run", *work(), "--backend", name, "-o", out, status=3).stderr


def test_the_trace_is_these_gates(cli, lowered, name, absent):
    trace = read(path := lowered(shots=7) / "trace.json")
    (circuit,) = trace["circuits"]
    assert circuit["gates"] == [
        *({"gate": "RY", "qubits": [q], "angle": angle} for q, angle in enumerate(ANGLES)),
        {"gate": "CNOT", "qubits": [0, 1]},
        {"gate": "CNOT", "qubits": [1, 2]},
    ]
    assert (circuit["blocks"], circuit["shots"], len(circuit["ops"])) == (9, 7, 3)
    text = json.dumps(trace["circuits"], sort_keys=True, separators=(",", ":"))
    assert trace["sha256"] == hashlib.sha256(text.encode()).hexdigest()
    assert "CNOT 1 2" in cli("inspect", path).stdout
    path.write_text(path.read_text().replace("2.1", "2.2"))
    assert "checksum" in cli("inspect", path, status=2).stderr


def test_the_lowered_program_runs_on_its_own(cli, lowered, out, name, warm):
    program = lowered(shots=50)
    qir = (program / "circuit-0.ll").read_text()
    assert qir.count("call void @__quantum__qis__ry") == 3 and "double 2.1" in qir and "entry_point" in qir

    def alone():
        return subprocess.run([sys.executable, program / "main.py"], capture_output=True, text=True)

    assert "the kernels equal the trace" in (done := alone()).stdout and not done.returncode, done.stderr
    kernels = next(program.rglob("?ircuit.[pq]?"))
    kernels.write_text(kernels.read_text().replace("angles[q]", "angles[0]"))
    assert "trace's gates" in (done := alone()).stderr and done.returncode
    assert "run `lower` again" in cli("run", program, "-o", out, status=3).stderr


def test_a_long_simulation_is_refused(cli, work, out, name, warm):
    said = cli("run", *work(shots=2**31), "--backend", name, "--threads", 1, "-o", out, status=2).stderr
    assert f"9 blocks will take about {9 * 2**31 * 0.01 / 86400:,.1f} days" in said
    assert all(way in said for way in ("--time-limit is 3600 s", "fewer shots", "--backend cpu"))
    said = cli("run", *work(shots=99), "--backend", name, "--threads", 1, "--time-limit", 8, "-o", out, status=2).stderr
    assert "9 blocks will take about 9.0 s" in said and "--time-limit is 8 s" in said
    assert {one["state"] for one in read(out, ".failed.json")["ops"]} == {"NOT EXECUTED"} and not out.exists()


def test_an_interrupt_ends_the_workers(cli, work, out, name, installed):
    arguments = ["run", *work(shots=2**26), "--backend", name, "--time-limit", "inf", "-o", out]
    command = [sys.executable, "-m", "tensorroll_cli", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        assert "will take about" in run.stderr.readline()
        parent = psutil.Process(run.pid)
        first = min(parent.children(), key=psutil.Process.create_time)
        idle = first.cpu_times().user
        wait_until(lambda: first.cpu_times().user > idle + 0.1)
        workers = parent.children(recursive=True)
        run.send_signal(signal.SIGINT)
        assert run.wait(HANG_SECONDS) == 130
    wait_until(lambda: all(map(has_ended, workers)))
    assert "FAILED" not in {one["state"] for one in read(out, ".failed.json")["ops"]}


def test_verify_replays_what_the_butterfly_encoded(cli, work, out, name, warm, monkeypatch):
    cli("run", *work(bits=4, depth=1), "--backend", "cpu", "-o", out)
    found = cli.json("verify", out, "--backend", name, "--blocks", 99)["replay"]
    assert (found["backend"], found["blocks"]) == (name, 7) and found["largest_difference"] < 1e-6
    assert [cli.json("verify", out, "--blocks", n)["replay"]["blocks"] for n in range(1, 8)] == list(range(1, 8))

    butterfly = CpuBackend.apply_gates

    def reversed_on_three_qubits(self, blocks, gates):
        return butterfly(self, blocks, replace(gates, angles=gates.angles[::-1]) if gates.qubits == 3 else gates)

    monkeypatch.setattr(CpuBackend, "apply_gates", reversed_on_three_qubits)
    for backend in (name, "cpu"):
        assert "do not replay" in cli.json("verify", out, "--backend", backend, "--blocks", 9, status=1)["problems"][0]


def test_a_container_without_circuits(cli, work, out, name, warm):
    said = cli("quantize", work()[2], "--size", 5000, "--quantum-policy", "off", "--backend", name, "-o", out)
    assert "nothing to do" in said.stderr and "on cpu." in said.stdout
    assert "no circuit to replay" in cli("verify", out, "--backend", name, status=2).stderr


@pytest.mark.parametrize(
    "wrong",
    [
        {"angles": [1.0, float("nan")]},
        {"angles": [1.0] * 9},
        {"angles": []},
        {"n_qubits": 2},
        {"n_qubits": 0},
        {"shots": 0},
        {"shots": 1.5},
        {"shots": 9, "seed": -1},
        {"shots": 9, "seed": 2**63},
        ("--simulator", "ionq"),
        ("--time-limit", "nan"),
        ("--device", 0),
    ],
    ids=str,
)
def test_bad_settings_are_refused_before_anything_runs(cli, work, out, name, wrong, monkeypatch):
    monkeypatch.setattr(simulator_module, "Workers", lambda *_: pytest.fail("a toolchain was started"))
    arguments = work(**wrong) if isinstance(wrong, dict) else (*work(), *wrong)
    cli("run", *arguments, "--backend", name, "-o", out, status=2)
    assert not list(out.parent.glob("out*"))


def test_a_thousand_states_in_one_process_with_failures_between(name, simulators):
    backend, random = simulators(name, threads=1), np.random.default_rng(3)
    (worker,), resident = backend.workers.idle.queue, []
    for number in range(1000):
        qubits = int(random.integers(1, 9 if number % 11 == 0 else 5))  # The cost doubles with each qubit.
        gates = Gates(qubits, tuple(random.uniform(-4, 4, qubits).tolist()), True, inverse=bool(number % 2))
        block = (random.normal(size=(1, 2**qubits)) * (random.random(2**qubits) < random.random())).astype("f4")
        assert largest_difference(backend.apply_gates(block, gates), CpuBackend().apply_gates(block, gates)) < 1e-6
        if number % 25 == 0:
            state, angles = FAULTS[number // 25 % len(FAULTS)]
            with pytest.raises(TensorRollError, match=r"do not suit|must be 1"):
                backend.workers.call("amplitudes", [(np.array(state, float), Gates(1, angles, True))])
            resident.append(int(Path(f"/proc/{worker.process.pid}/statm").read_text().split()[1]) * 4096)
    assert backend.workers.idle.queue == [worker] and resident[-1] - resident[10] < 2e6


def test_a_worker_that_dies_or_fails_is_replaced(name, simulators):
    backend, gates = simulators(name, threads=1), Gates(1, (np.pi,), False)
    backend.workers.idle.queue[0].process.kill()
    with pytest.raises(TensorRollError, match="crashed"):
        backend.apply_gates(np.float32([[3, 0]]), gates)
    with pytest.raises(TensorRollError, match="failed"):
        backend.workers.call("counts", [(np.array([0.0, 1.0]), gates, 1, -1)])
    assert backend.workers.idle.empty()
    assert_allclose(backend.apply_gates(np.float32([[3, 0]]), gates), [[0, 3]], atol=1e-6)


def test_lowering_again_leaves_no_source_of_the_earlier_program(cli, lowered, name):
    (notes := lowered() / "notes.txt").write_text("mine")
    cli("lower", "ir.json", "--backend", "cpu", "-o", "program")
    assert {path.name for path in notes.parent.rglob("*.*")} == {"program.json", "header.bin", "notes.txt"}
