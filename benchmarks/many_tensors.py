"""Solve, build-ir and lower on the layout of a 30B mixture of experts, with losses given and no weights read."""

import argparse
import gc
import math
import random
import resource
import tempfile
import time
from pathlib import Path

import generated

import tensorroll_cli as tensorroll
from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.protocol import legal
from tensorroll_cli.planning.document import Candidate, Plan, TensorPlan
from tensorroll_cli.planning.solver import solve
from tensorroll_cli.sources.scan import Chunks, Scan, window_rows

argparse.ArgumentParser(description=__doc__).parse_args()
gc.set_threshold(200_000)  # As the command does.
WIDTH, INNER, EXPERTS, LAYERS, VOCABULARY, BITS = 2048, 768, 128, 48, 151936, 4.5

block = {"q_proj": (4096, WIDTH), "k_proj": (512, WIDTH), "v_proj": (512, WIDTH), "o_proj": (WIDTH, 4096)}
block = {f"self_attn.{name}": shape for name, shape in (block | {"q_norm": (128,), "k_norm": (128,)}).items()}
block |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,), "mlp.gate": (EXPERTS, WIDTH)}
expert = {"gate_proj": (INNER, WIDTH), "up_proj": (INNER, WIDTH), "down_proj": (WIDTH, INNER)}
block |= {f"mlp.experts.{number}.{name}": shape for number in range(EXPERTS) for name, shape in expert.items()}
shapes = {f"model.layers.{layer}.{name}.weight": shape for layer in range(LAYERS) for name, shape in block.items()}
shapes |= {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "lm_head.weight": (VOCABULARY, WIDTH)}
shapes |= {"model.norm.weight": (WIDTH,)}
chance, weights = random.Random(0), sum(map(math.prod, shapes.values()))


def candidates(shape: tuple[int, ...]) -> list[Candidate]:
    matters = chance.lognormvariate(0, 1) * math.prod(shape) / weights
    formats = legal(FORMATS.values(), shape[-1], 1) if len(shape) > 1 else [FORMATS["F16"]]
    return [
        Candidate(format=one.name, bytes=one.bytes_of(shape), loss=matters * chance.uniform(1, 1.3) * 4**-one.bits)
        for one in formats
    ]


def entry(shape: tuple[int, ...], measured: list[Candidate], index: int) -> TensorPlan:
    count = -(-math.prod(shape[:-1]) // window_rows(shape))
    chunks = Chunks(rows=window_rows(shape), digests=tuple(chance.randbytes(16).hex() for _ in range(count)))
    scan = Scan(largest=1, non_finite=0, zeros=0, chunks=chunks)
    return TensorPlan(decision="QUANTIZE", format=measured[index].format, candidates=tuple(measured), scan=scan)


def done(stage: str) -> None:
    global started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"| {stage} | {time.perf_counter() - started:.1f} | {peak:.0f} |", flush=True)
    started = time.perf_counter()


with tempfile.TemporaryDirectory() as name:
    generated.write_weights(model := Path(name, "model.safetensors"), shapes, holes=True)
    items = [candidates(shape) for shape in shapes.values()]
    print(f"{len(shapes):,} tensors, {weights / 1e9:.1f} billion weights\n")
    print("| Stage | Seconds | Peak MB so far |\n|---|---|---|")
    started = time.perf_counter()
    chosen = solve(items, int(BITS * weights / 8))
    tensors = dict(zip(shapes, map(entry, shapes.values(), items, chosen), strict=True))
    Plan(target="roll", source=open_model(model).source, tensors=tensors).write(Path(name, "plan.json"))
    del items, tensors
    done("solve, and write the plan")
    tensorroll.build_ir(Path(name, "plan.json")).write(Path(name, "ir.json"))
    done("build-ir, file to file")
    (program := tensorroll.lower(Path(name, "ir.json"), "cpu")).write(Path(name, "program"))
    done("lower, file to file")
    print(f"\n{len(program.manifest.ir.ops):,} ops; {8 * program.manifest.bytes / weights:.3f} bits a weight")
