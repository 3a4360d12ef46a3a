"""Every kernel through the real nvcc, for each generation of card."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from outside import tool

from tensorroll_cli.backends.cuda import sources
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.group import AFFINE_NAMES, NAMES, group_format

FAMILIES = (75, 80, 90, 120)
GROUP_FORMATS = [group_format(name, 128, dtype) for name in (*NAMES, *AFFINE_NAMES) for dtype in ("F16", "BF16")]


def complaints(folder, name, text, architectures=FAMILIES):
    """What nvcc has to say, which includes any spill of registers."""
    (folder / name).write_text(text)
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures]
    command = [tool("nvcc"), "-fatbin", *sources.OPTIONS, *targets, "-Xptxas", "-warn-spills", name]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_every_kernel_compiles_without_a_spill(tmp_path):
    texts = sources.every_kernel([*FORMATS.values(), *GROUP_FORMATS, group_format("FP8", 128, "none")])
    # The formats share nearly all their code, so all but a few take the generations in turn.
    everywhere = sources.every_kernel([FORMATS["Q4_K"], group_format("AFFINE4", 128, "BF16")])
    only = {name: [FAMILIES[turn % len(FAMILIES)]] for turn, name in enumerate(sorted(texts.keys() - everywhere))}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = pool.map(lambda name: complaints(tmp_path, name, texts[name], only.get(name, FAMILIES)), texts)
        said = dict(zip(texts, found, strict=True))
    assert {name: words for name, words in said.items() if words} == {}


def test_a_format_without_a_packed_gemm_has_no_source_for_one():
    names = sources.every_kernel([replace(FORMATS["Q4_0"], packed_gemm=False)])
    assert sorted(names) == ["dense.cu", "encode-Q4_0.cu", "feedback-Q4_0.cu", "runs.cu"]


def test_a_spill_is_noticed(tmp_path):
    name, text = sources.source("encode", "Q4_0")
    cramped = text.replace("__launch_bounds__(128, 2)", "__launch_bounds__(1024, 2)")
    assert "spilled" in complaints(tmp_path, name, cramped, [90])
