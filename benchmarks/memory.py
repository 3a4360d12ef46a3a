"""Time and peak memory under a cap, as the checkpoint grows tenfold. The peer has no cap."""

import argparse
import sys
import tempfile
from pathlib import Path

import generated
from peer import TENSORROLL, converter, program, timed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--memory", default="500MB")
parser.add_argument("--peer", action="store_true", help="also llama.cpp's converter and llama-quantize, on the smaller")
arguments = parser.parse_args()
SIZES = ((2048, 6, 49152), (4096, 17, 106496))
"""Width, layers and vocabulary: 1 GB, and 10 GB with an embedding of 872 MB."""

print("| Checkpoint | Command | Seconds | Peak MB |\n|---|---|---|---|")
for size in SIZES:
    with tempfile.TemporaryDirectory() as name:
        model, out, back = generated.write_llama(Path(name, "model"), *size), Path(name, "m.gguf"), Path(name, "back")
        label, capped = f"{(model / 'model.safetensors').stat().st_size / 1e9:.2f} GB", ("--memory", arguments.memory)
        commands = {
            "quantize --bits 4.5": (TENSORROLL, "quantize", model, "--bits", 4.5, "-o", out, *capped),
            "verify": (TENSORROLL, "verify", out, *capped),
            "restore": (TENSORROLL, "restore", out, "-o", back, *capped),
        }
        if arguments.peer and size == SIZES[0]:
            commands["convert_hf_to_gguf.py"] = (sys.executable, converter(), model, "--outfile", back)
            commands["llama-quantize Q4_K_S"] = (program("llama-quantize"), back, out, "Q4_K_S")
        for title, command in commands.items():
            cost = timed(*command)
            print(f"| {label} | {title} | {cost.seconds:.1f} | {cost.peak_bytes / 1e6:.0f} |", flush=True)
