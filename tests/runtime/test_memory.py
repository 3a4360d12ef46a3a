"""The cap holds at the least that the command asks for, with tensors that are larger than its room."""

import json
import re
import subprocess
import sys
import threading
import time

import converted
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file
from waiting import HANG_SECONDS

import tensorroll_cli as tensorroll
from tensorroll_cli.ir import windowing
from tensorroll_cli.runtime import memory
from tensorroll_cli.runtime.memory import Footprint
from tensorroll_cli.runtime.parallel import run_jobs
from tensorroll_cli.sources import scan

WATCHED = """
import atexit, sys
from tensorroll_cli.commands.app import main
from tensorroll_cli.runtime import memory
atexit.register(lambda: print(memory._peak()))
main()
"""


def at_its_least(*command):
    """Runs a command under the cap that its refusal names, with more threads than fit, and gives that cap."""
    start = [sys.executable, "-c", WATCHED, *map(str, command), "--quiet", "--threads", "8", "--memory"]
    refusal = subprocess.run([*start, "1MB"], capture_output=True, text=True)
    assert refusal.returncode == 2, refusal.stderr
    cap = int(re.search(r"give at least --memory (\d+)MB", refusal.stderr)[1]) * 10**6
    done = subprocess.run([*start, str(cap)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert 0 < int(done.stdout) <= cap
    return cap


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")


@linux_only
def test_tensors_larger_than_the_cap(tmp_path):
    values = np.resize(np.random.default_rng(0).standard_normal(1 << 20, np.float32), (2, 9 << 20))
    ids = np.arange(7 << 22)
    save_file({"wide": values, "ids": ids}, model := tmp_path / "model.safetensors")
    (plan := tmp_path / "plan.json").write_text(json.dumps({"wide": {"decision": "QUANTIZE", "format": "Q8_0"}}))
    rolled, back = tmp_path / "rolled.safetensors", tmp_path / "back.safetensors"
    assert at_its_least("run", plan, "--model", model, "-o", rolled) < ids.nbytes
    assert at_its_least("restore", rolled, "-o", back) < ids.nbytes
    restored = load_file(back)
    assert np.array_equal(restored["ids"], ids) and np.abs(restored["wide"] - values).max() < 0.05
    for path in (model, rolled, back):
        path.unlink()


@linux_only
@pytest.mark.parametrize("name", ["m.gguf", "m.safetensors"])
def test_the_least_holds_for_every_stage(original, tmp_path, name):
    at_its_least("quantize", original, "--bits", 5, "-o", tmp_path / name)


@linux_only
def test_a_gguf_source_larger_than_the_cap(tmp_path, out):
    values = np.resize(np.random.default_rng(0).standard_normal(1 << 20, np.float32), (4, 3 << 10, 4096))
    source = converted.write(tmp_path / "in.gguf", {"blk.0.ffn_up_exps.weight": (values, "F32")})
    assert at_its_least("quantize", source, "--type", "Q4_0", "-o", out) < values.nbytes
    source.unlink()


@linux_only
def test_a_long_ladder(tmp_path):
    folder = tiny.write_model(tmp_path / "model", hidden_size=32, intermediate_size=32, num_hidden_layers=44)
    budgets = [word for step in range(16) for word in ("--bits", 9 + step / 4)]
    at_its_least("quantize", folder, *budgets, "-o", tmp_path / "{budget}.gguf")


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """Its logits, not its weights, are what is large."""
    folder = tmp_path_factory.mktemp("wordy") / "model"
    return tiny.write_model(folder, hidden_size=32, num_hidden_layers=1, vocab_size=250_000)


@linux_only
def test_eval_with_a_large_vocabulary(wordy, built, out):
    built(wordy)
    at_its_least("eval", out, "--against", wordy)


@linux_only
@pytest.mark.parametrize("command", ["release --type Q8_0", "quantize --max-kl 9 --calibrate --target gguf"])
def test_the_least_holds_for_calibrating_and_scoring(original, tmp_path, command):
    at_its_least(*command.split(), original, "--tokens", 64, "-o", tmp_path / "out")


@linux_only
@pytest.mark.parametrize("name", ["m.gguf", "m.safetensors"])
def test_the_least_holds_with_statistics(cli, tmp_path, name):
    folder = tiny.write_model(tmp_path / "model", hidden_size=256, intermediate_size=1024, num_hidden_layers=1)
    cli("calibrate", folder, "--tokens", 64, "-o", "m.stats")
    at_its_least("quantize", folder, "--bits", 5, "--stats", "m.stats", "-o", name)


def test_a_hessian_that_does_not_fit_is_refused_before_anything_is_read(tmp_path, refused, monkeypatch):
    folder = tiny.write_model(tmp_path / "model", hidden_size=8, intermediate_size=32768, num_hidden_layers=1)
    monkeypatch.setattr(scan, "_SCANNING", None)
    said = refused(folder, "--bits", 9, "--calibrate", "--memory", f"{memory.resident() + 300_000_000}")
    assert "Hessian" in said and int(re.search(r"at least --memory (\d+)MB", said)[1]) < 4 * 32768**2 / 1e6


def test_a_huge_transposed_matrix_goes_by_columns(cli, tmp_path, built, out, monkeypatch):
    folder = tiny.write_model(tmp_path / "model", "gpt2")
    whole = built(folder, "--bits", 10)
    cli("restore", out, "-o", "whole.safetensors")
    monkeypatch.setattr(windowing, "HUGE_WEIGHTS", 1)
    monkeypatch.setattr(scan, "CHUNK_WEIGHTS", 1024)
    assert built(folder, "--bits", 10) == whole
    cli("restore", out, "-o", "cut.safetensors")
    assert (tmp_path / "cut.safetensors").read_bytes() == (tmp_path / "whole.safetensors").read_bytes()
    for name in ("out.gguf", "cut.safetensors"):
        ops = cli.json("inspect", f"{name}.run.json")["ops"]
        whole = [op["outputs"][0] for op in ops if op["op"] == "TRANSPOSE" and op["detail"]["pieces"] == 1]
        assert all(name == "cut.safetensors" and "mlp.c_proj" in one for one in whole), "only those of one block a row"

    cli("plan", folder, "--bits", 10, "-o", "plan.json")
    tiny.edit_weights(folder, lambda tensors: tensors["transformer.h.1.mlp.c_fc.weight"][-1, -1].add_(1))
    assert "has changed since it was planned" in cli("run", "plan.json", "-o", out, status=2).stderr


@pytest.mark.parametrize("own_process", [False, True])
def test_a_library_users_allocator_is_tuned_only_on_request(own_process, original, out, monkeypatch):
    called = set()
    monkeypatch.setattr(memory, "_glibc", lambda name, *_: called.add(name))
    running = tensorroll.RunOptions(own_process=True) if own_process else None
    tensorroll.quantize(original, out, tensorroll.Budget(bits=5), running=running)
    assert ("mallopt" in called) == own_process


def test_jobs_wait_for_room(monkeypatch):
    monkeypatch.setattr(memory.Memory, "room", lambda *_: 100)
    footprints = [Footprint(10 + index % 5 * 7, shared=30, group=index // 6) for index in range(48)]
    running, seen, lock = [], [], threading.Lock()
    # These two fit side by side, once the jobs before them have given their room back.
    pair, meeting = footprints[24:26], threading.Barrier(2, timeout=HANG_SECONDS)

    def work(footprint):
        with lock:
            running.append(footprint)
            seen.append((len(running), sum(one.per_job for one in running) + 30 * len({one.group for one in running})))
        if any(footprint is one for one in pair):
            meeting.wait()
        time.sleep(0.005)  # Gives a gate that admits too many the chance to show it.
        with lock:
            running.remove(footprint)

    run_jobs(8, memory.Memory(), "", work, footprints, lambda footprint: 1, lambda footprint: footprint)
    assert max(size for _, size in seen) <= 100 and max(count for count, _ in seen[24:]) > 1


@pytest.mark.parametrize(
    ("listed", "folder", "limit", "used"),
    [("0::/a/b\n", "a", "memory.max", "anon"), ("4:memory:/a/b\n", "memory", "memory.limit_in_bytes", "total_rss")],
)
def test_the_default_is_half_of_what_a_container_has_left(tmp_path, monkeypatch, listed, folder, limit, used):
    (tmp_path / folder / "b").mkdir(parents=True)
    (tmp_path / "cgroup").write_text(listed)
    (tmp_path / folder / "b" / limit).write_text("max\n")
    (tmp_path / folder / limit).write_text("90000000\n")
    (tmp_path / folder / "memory.stat").write_text(f"file 70000000\n{used} 10000000\n")
    for name, value in (("_CGROUPS", tmp_path), ("_OWN", tmp_path), ("resident", lambda: 0)):
        monkeypatch.setattr(memory, name, value)
    assert memory.Memory(None).cap == 40_000_000
