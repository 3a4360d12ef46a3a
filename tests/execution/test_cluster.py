"""A Dask cluster on this host writes the bytes that one process does."""

import filecmp
import json
import os
import pickle
import signal
import zlib
from concurrent.futures import CancelledError
from pathlib import Path

import dask
import pytest
from distributed import Client, LocalCluster
from waiting import HANG_SECONDS, wait_until

from tensorroll_cli.execution import cluster as clusters
from tensorroll_cli.execution import worker
from tensorroll_cli.execution.piece_writer import PieceWriter


@pytest.fixture(scope="module", autouse=True)
def patience():
    """A worker or a scheduler that is slow to start or to answer is not taken for lost."""
    limits = ("comm.timeouts.connect", "comm.timeouts.tcp", "scheduler.worker-ttl")
    with (
        dask.config.set({f"distributed.{limit}": f"{HANG_SECONDS}s" for limit in limits}),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(clusters, "_CONNECT_SECONDS", HANG_SECONDS)
        patch.setattr(clusters, "_DESERTED_SECONDS", HANG_SECONDS)
        yield


@pytest.fixture(scope="module")
def local(patience):
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, silence_logs=50, **loopback) as made:
        yield made


def record(name):
    return json.loads(Path(f"{name}.run.json").read_text())


def test_a_gguf_source_with_matched_statistics(cli, original, local, monkeypatch):
    monkeypatch.setattr("tensorroll_cli.calibration.calibrate.LENGTH", 8)
    cli("calibrate", original, "-o", "m.stats")
    cli("quantize", original, "--type", "BF16", "-o", "in.gguf")
    for name, where in (("here", ()), ("there", ("--cluster", local.scheduler_address))):
        cli("quantize", "in.gguf", "--bits", 5, "--stats", "m.stats", "-o", f"{name}.gguf", *where)
    assert filecmp.cmp("here.gguf", "there.gguf", shallow=False) and record("there.gguf")["workers"]


@pytest.mark.parametrize("name", ["m.gguf", "m.safetensors"])
def test_the_same_bytes_and_no_weights_through_the_scheduler(cli, original, local, name, monkeypatch):
    on, sent, real = ("--cluster", local.scheduler_address), [], Client.submit
    monkeypatch.setattr(Client, "submit", lambda *given, **named: (sent.append(given[2:]), real(*given, **named))[1])
    for folder, where in (("here", ()), ("there", on)):
        cli("quantize", original, "--bits", 5, "-o", f"{folder}/{name}", *where)
        cli("restore", f"{folder}/{name}", "-o", f"{folder}/back.safetensors", *where)
        cli("verify", f"{folder}/{name}", *where)
    for made in (name, "back.safetensors"):
        assert filecmp.cmp(f"here/{made}", f"there/{made}", shallow=False)
    here, there = record(f"here/{name}"), record(f"there/{name}")
    assert [op["detail"].get("digest") for op in here["ops"]] == [op["detail"].get("digest") for op in there["ops"]]
    assert {one["name"] for one in there["workers"]} <= set(local.scheduler.workers) and "workers" not in here
    assert sum(one["pieces"] for one in there["workers"]) >= 21
    sizes = [len(argument) for arguments in sent for argument in arguments if isinstance(argument, bytes)]
    assert 0 < sum(sizes) < (original / "model.safetensors").stat().st_size / 10


def test_workers_are_checked_first(cli, original, local, out, monkeypatch):
    command = ("quantize", original, "--bits", 5, "-o", out, "--cluster", local.scheduler_address)
    assert "worker tcp://" in cli(*command, "--memory", "1MB", status=2).stderr
    terms = clusters.Requirements
    for change, status, message in (
        (lambda versions, *rest: terms(versions | {"tensorroll": "0.0"}, *rest), 3, "not 0.0"),
        (lambda versions, inputs, *rest: terms(versions, inputs | {out: "1 1"}, *rest), 2, "is not there"),
        (lambda *first: terms(*first[:2], dict.fromkeys(first[2], "another host's"), None), 2, "cannot write"),
    ):
        monkeypatch.setattr(clusters, "Requirements", change)
        assert message in cli(*command, status=status).stderr
    assert not list(out.parent.iterdir())
    monkeypatch.setattr(clusters, "Requirements", terms)
    assert "on a worker" in cli(*command, "--backend", "cuda", "--device", 99, status=3).stderr


def test_clusters_that_cannot_be_used(cli, original, refused, out, monkeypatch):
    assert "this host only" in refused(original, "--bits", 5, "--cluster", "local", "--backend", "qsharp")
    assert "an address like" in refused(original, "--bits", 5, "--cluster", "pigeon://loft")
    monkeypatch.setattr(clusters, "find_spec", lambda name: None)
    assert "'.[cluster]'" in cli("quantize", original, "--bits", 5, "-o", out, "--cluster", "local", status=3).stderr


def test_a_worker_writes_nothing_once_its_run_has_ended(cli, original, local, out, monkeypatch):
    def outlived(self, work, tasks, footprints):
        if isinstance(writer := getattr(getattr(work, "func", None), "__self__", None), PieceWriter):
            tasks, seen["work"] = tasks[:1], writer
            seen["task"] = pickle.dumps((tasks[0], footprints[0]))
            seen["packed"] = zlib.compress(pickle.dumps((self._requirements, work)))
            client.submit(worker.serve, "old", seen["packed"], pickle.dumps(([], footprints[0])), workers=one).result()
            raise KeyboardInterrupt
        return real(self, work, tasks, footprints)

    real, seen, one = clusters.DaskCluster.run, {}, list(local.scheduler.workers)[:1]
    monkeypatch.setattr(clusters.DaskCluster, "run", outlived)
    with Client(local, set_as_default=False) as client:
        cli("quantize", original, "--bits", 5, "-o", out, "--cluster", local.scheduler_address, status=130)
        ((_, error),) = client.submit(worker.serve, "old", seen["packed"], seen["task"], workers=one).result()
    assert isinstance(error, CancelledError) and not any(seen["work"].files[0].read_bytes())


def test_a_lost_workers_pieces_are_redone(cli, original, local, built, out, tmp_path):
    def mined(mark):
        from tensorroll_cli.execution import piece_writer

        real = piece_writer.write_at

        def dying(descriptor, data, offset):
            if len(data) > 10000 and not mark.exists():
                mark.touch()
                real(descriptor, bytes(len(data) // 2), offset)
                os.kill(os.getpid(), signal.SIGKILL)
            real(descriptor, data, offset)

        piece_writer.write_at = dying

    clean = built(original, "--bits", 5)
    with Client(local, set_as_default=False) as client:
        client.run(mined, tmp_path / "died")
    assert built(original, "--bits", 5, "--cluster", local.scheduler_address) == clean and (tmp_path / "died").exists()
    wait_until(lambda: len(local.scheduler.workers) == 2)  # So that the cluster is not closed while a worker starts.


def test_a_local_cluster(original, built, out):
    assert built(original, "--bits", 5) == built(original, "--bits", 5, "--cluster", "local", "--threads", 1)
    assert len(record(out)["workers"]) == 1
