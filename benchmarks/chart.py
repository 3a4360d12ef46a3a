"""Draws KL divergence against size from the results that quality.py left in its work folders."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("work", nargs="+", type=Path)
parser.add_argument("-o", "--output", type=Path, required=True)
arguments = parser.parse_args()

SIDES = {"peer": ("llama-quantize with an importance matrix", "#777777"), "ours": ("tensorroll --calibrate", "#0b62c4")}
figure, panels = plt.subplots(1, len(arguments.work), figsize=(max(4.8 * len(arguments.work), 7.2), 3.8), squeeze=False)
for panel, work in zip(panels[0], arguments.work, strict=True):
    rows = sorted(
        (json.loads(path.read_text()) for path in work.glob("row-calibrated-*.json")), key=lambda row: row["bytes"]
    )
    sizes = [row["bytes"] / 1e6 for row in rows]
    for side, (label, colour) in SIDES.items():
        for text, style in (("prose", "o-"), ("code", "s--")):
            panel.semilogy(
                sizes, [row[side][text] for row in rows], style, color=colour, ms=4, label=f"{label}, {text}"
            )
    panel.set(title=rows[0]["model"], xlabel="file size, MB")
    panel.grid(which="both", alpha=0.2)
panels[0][0].set_ylabel("mean KL divergence (lower is better)")
figure.legend(*panels[0][0].get_legend_handles_labels(), loc="lower center", ncols=2, frameon=False, fontsize=9)
figure.tight_layout(rect=(0, 0.11, 1, 1))
figure.savefig(arguments.output, dpi=110)
