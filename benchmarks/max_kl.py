"""How many measurements --max-kl takes, and whether a file that is 3% smaller would have done."""

import argparse
import logging
import tempfile
from logging.handlers import BufferingHandler
from pathlib import Path

import tensorroll_cli as tensorroll

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--stats", type=Path)
parser.add_argument("--limits", nargs="+", default=["0.005", "0.02", "0.05"])
arguments = parser.parse_args()
said, options = BufferingHandler(1 << 20), tensorroll.PlanOptions(stats=arguments.stats)
logging.getLogger("tensorroll").addHandler(said)
logging.getLogger("tensorroll").setLevel(logging.INFO)

print("| Limit | Measurements | Bytes | KL | KL at 3% fewer bytes |\n" + "|---" * 5 + "|")
for limit in arguments.limits:
    said.flush()
    found = tensorroll.plan(arguments.model, tensorroll.Budget(max_kl=limit), options)
    count = sum("has a KL of" in record.getMessage() for record in said.buffer)
    with tempfile.TemporaryDirectory() as folder:
        smaller = Path(folder, "smaller.gguf")
        tensorroll.quantize(arguments.model, smaller, tensorroll.Budget(size=int(found.bytes / 1.03)), options)
        (score,) = tensorroll.evaluate([smaller], arguments.model).artifacts
    print(f"| {limit} | {count} | {found.bytes:,} | {found.measured_kl:.4f} | {score.kl:.4f} |", flush=True)
