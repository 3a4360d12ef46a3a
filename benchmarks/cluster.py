"""One-thread Dask workers on a compute-bound job: one, two, and two of which one is killed half-way."""

import argparse
import filecmp
import os
import signal
import tempfile
from pathlib import Path
from threading import Timer

from distributed import LocalCluster
from peer import TENSORROLL, local_folder, timed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("flags", nargs="*", default=["--bits", "4.5", "--target", "roll"], help="for quantize, after --")


def main() -> None:
    arguments = parser.parse_args()
    command = (TENSORROLL, "quantize", local_folder(arguments.model), *arguments.flags, "-o")
    print("| Where | Seconds |\n|---|---|")
    with tempfile.TemporaryDirectory() as name:
        seconds = timed(*command, clean := Path(name, "clean"), "--threads", 2).seconds
        print(f"| two threads, no cluster | {seconds:.1f} |", flush=True)
        for title, workers in (("one worker", 1), ("two workers", 2), ("two workers, one killed", 2)):
            loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            with LocalCluster(n_workers=workers, threads_per_worker=1, silence_logs=50, **loopback) as cluster:
                killer = Timer(seconds / 2, os.kill, (cluster.workers[0].pid, signal.SIGKILL))
                if killed := "killed" in title:
                    killer.start()
                seconds = timed(*command, out := Path(name, title), "--cluster", cluster.scheduler_address).seconds
                assert not killed or killer.finished.is_set(), "the job ended before a worker was killed"
            assert filecmp.cmp(out, clean, shallow=False), f"{title}: other bytes"
            print(f"| {title} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
