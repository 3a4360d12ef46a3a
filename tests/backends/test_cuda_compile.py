"""Every kernel through the real NVRTC, for each generation of card."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from outside import ROOT, missing

from tensorroll_cli.backends.cuda import sources
from tensorroll_cli.backends.cuda.compiler import Compiler
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.group import AFFINE_NAMES, NAMES, group_format
from tensorroll_cli.runtime.errors import UnavailableError

FAMILIES = (75, 80, 90, 120)
ONE_OF_EACH_KIND = {"Q4_0", "Q4_K", "IQ4_NL", "IQ2_XS", "MXFP4", "INT4", "AFFINE4"}
GROUP_FORMATS = [group_format(name, 128, dtype) for name in (*NAMES, *AFFINE_NAMES) for dtype in ("F16", "BF16")]


@pytest.fixture
def complaints(monkeypatch):
    """What the compiler has to say, which includes any spill of registers."""
    monkeypatch.syspath_prepend(ROOT / ".tools/nvrtc")
    compiler = Compiler.find() or missing("NVRTC (run `make nvrtc`)")

    def said(name, text, architectures):
        made = [compiler.compile(name, text, f"sm_{one}", "--ptxas-options=-warn-spills") for one in architectures]
        assert all(cubin.startswith(b"\x7fELF") for cubin, _ in made)
        return "".join(log for _, log in made)

    return said


def test_the_kernels_compile_without_a_spill(complaints):
    """A format of each kind, or under `make check-kernels` all of them."""
    formats = [*FORMATS.values(), *GROUP_FORMATS, group_format("FP8", 128, "none")]
    if not os.environ.get("EVERY_KERNEL"):
        formats = [format for format in formats if format.name in ONE_OF_EACH_KIND]
        assert {format.name for format in formats} == ONE_OF_EACH_KIND
    texts = sources.every_kernel(formats)
    # The formats share nearly all their code, so all but a few take the generations in turn.
    everywhere = sources.every_kernel([FORMATS["Q4_K"], group_format("AFFINE4", 128, "BF16")])
    only = {name: [FAMILIES[turn % len(FAMILIES)]] for turn, name in enumerate(sorted(texts.keys() - everywhere))}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = pool.map(lambda name: complaints(name, texts[name], only.get(name, FAMILIES)), texts)
        said = dict(zip(texts, found, strict=True))
    assert {name: words for name, words in said.items() if words} == {}


def test_a_format_without_a_packed_gemm_has_no_source_for_one():
    names = sources.every_kernel([replace(FORMATS["Q4_0"], packed_gemm=False)])
    assert sorted(names) == ["dense.cu", "encode-Q4_0.cu", "feedback-Q4_0.cu", "runs.cu"]


def test_a_spill_is_noticed(complaints):
    name, text = sources.source("encode", "Q4_0")
    cramped = text.replace("__launch_bounds__(128, 2)", "__launch_bounds__(1024, 2)")
    assert "spilled" in complaints(name, cramped, [90])


def test_an_error_is_quoted(complaints):
    with pytest.raises(UnavailableError, match=r"cannot compile k\.cu .*\"absent\" is undefined"):
        complaints("k.cu", "int one() { return absent; }", [90])
