"""For each parser: a function of any bytes, which may raise only InputError, and the seeds that it starts from."""

import json
import math
import random
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from tensorroll_cli.api.build_ir import build_ir
from tensorroll_cli.api.inputs import open_model
from tensorroll_cli.api.lower import lower
from tensorroll_cli.api.verify import verify
from tensorroll_cli.backends.cpu import CpuBackend
from tensorroll_cli.calibration.corpus import sample
from tensorroll_cli.commands.listings import listing_of
from tensorroll_cli.commands.subjects import open_subject
from tensorroll_cli.execution.options import RunOptions
from tensorroll_cli.execution.reading import restored_values
from tensorroll_cli.formats import F32, format_named
from tensorroll_cli.formats.group import group_format
from tensorroll_cli.ir import restoring
from tensorroll_cli.ir.lowering import check_program, lower_ir, target_of_ir
from tensorroll_cli.ir.program import Program
from tensorroll_cli.planning.budget import Budget
from tensorroll_cli.planning.request import PlanOptions, parse_setting
from tensorroll_cli.runtime import journal
from tensorroll_cli.runtime.documents import load_json, parse
from tensorroll_cli.runtime.errors import InputError
from tensorroll_cli.sources.adapter.config import read_config
from tensorroll_cli.sources.file_type import CONTAINER
from tensorroll_cli.sources.gguf.header import encode_metadata, read_header
from tensorroll_cli.sources.safetensors.file import read_metadata, read_tensors
from tensorroll_cli.sources.tensor import ARRAY_TYPES
from tensorroll_cli.sources.windows import shape_of
from tensorroll_cli.statistics.file import StatisticsFile
from tensorroll_cli.statistics.imatrix import Imatrix
from tensorroll_cli.statistics.references import ImatrixRef
from tensorroll_cli.targets import open_artifact, target_named
from tensorroll_cli.targets.compressed_tensors.modules import modules_of, run_of
from tensorroll_cli.targets.compressed_tensors.reader import SOURCE_DTYPES, CompressedFolder
from tensorroll_cli.targets.folder import weights_file
from tensorroll_cli.targets.gguf import container as gguf
from tensorroll_cli.targets.gguf.overrides import overridden
from tensorroll_cli.targets.layout import Stored
from tensorroll_cli.targets.origins import KEY as ORIGINS
from tensorroll_cli.targets.roll.container import MANIFEST
from tensorroll_cli.targets.roll.manifest import ContainerManifest
from tensorroll_cli.targets.safetensors_header import DIGITS, Entry, lay_out

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures/0.1"
MODEL = open_model(FIXTURES / "model")
STATISTICS = "tensorroll.statistics"
_SMALL = 1 << 16
Target = Callable[[bytes], object]
TARGETS: dict[str, tuple[Target, Sequence[bytes]]] = {}


def target(*seeds: object) -> Callable[[Target], Target]:
    def listed(function: Target) -> Target:
        TARGETS[function.__name__] = function, [s if isinstance(s, bytes) else json.dumps(s).encode() for s in seeds]
        return function

    return listed


def stored(*names: str) -> list[bytes]:
    return [(FIXTURES / name).read_bytes() for name in names]


def written(name: str, data: bytes) -> Path:
    (path := Path(name)).unlink(missing_ok=True)  # Truncating a file makes some file systems flush it.
    path.write_bytes(data)
    return path


@cache
def copied(folder: str) -> Path:
    return shutil.copytree(FIXTURES / folder, Path(folder), dirs_exist_ok=True)


def inspected(path: Path) -> None:
    json.dumps(listing_of(path, open_subject(str(path))))


def restored(artifact) -> None:
    """Its ops are lowered, and those of small tensors are run."""
    ir, tensors = restoring.restoring_ir(artifact.path, restorables := artifact.restorables())
    lower_ir(ir, target_of_ir(ir, tensors), "cpu")
    for one in restorables:
        if one.dtype in ARRAY_TYPES and 0 < math.prod(one.shape) <= _SMALL:
            with np.errstate(all="ignore"):
                restored_values(artifact.path, one, CpuBackend())


def _chain(*steps: tuple[str, dict[str, object]]) -> object:
    steps = (("LOAD", {"data": list(range(64)), "shape": [2, 32]}), *steps, ("EMIT", {"tensor": "w"}))
    twice = {"LOAD": 0, "GEMM": 2, "RESIDUAL": 2}
    ops = [
        {"op": op, "inputs": [f"v{at - 1}"] * twice.get(op, 1), "outputs": [f"v{at}"], "params": params}
        for at, (op, params) in enumerate(steps)
    ]
    return {"ir_version": 1, "ops": ops}


_HEADER = lay_out({"format": "pt"}, [Entry("w", "F32", (2, 3), 24), Entry("b", "BOOL", (), 1)]).header
_SUMS = gguf.lay_out(
    encode_metadata({"general.alignment": 32, "texts": ["a", "b"], "numbers": [1.5], "flag": True}),
    [Stored("w.in_sum2", F32, (1, 8))],
)
_SMALL_GGUF = _SUMS.header.ljust(_SUMS.bytes, b"\0")


@target(_HEADER[8:], _HEADER + bytes(25))
def safetensors(data: bytes) -> None:
    """A header alone is given its length and some data."""
    whole = len(data).to_bytes(8, "little") + data + bytes(64) if data.startswith(b"{") else data
    inspected(written("m.safetensors", whole))


@target(_SMALL_GGUF)
def gguf_header(data: bytes) -> None:
    inspected(path := written("m.gguf", data))
    verify(path, RunOptions(threads=1))
    restored(open_artifact(path))


_REAL = read_header(FIXTURES / "gguf.gguf")


@target(str(_REAL.metadata[ORIGINS]).encode())
def origins(data: bytes) -> None:
    artifact = open_artifact(FIXTURES / "gguf.gguf")
    artifact._header = replace(_REAL, metadata={ORIGINS: data.decode(errors="replace")})
    restored(artifact)


@target(_SMALL_GGUF, np.uint32([1, 1]).tobytes() + b"w" + np.uint32([1, 8, *range(8)]).tobytes())
def imatrix(data: bytes) -> None:
    Imatrix(written("m.imatrix", data)).read(ImatrixRef(imatrix="w"), (1, 8))


@target(read_metadata(FIXTURES / "model.stats")[STATISTICS].encode())
def statistics(data: bytes) -> None:
    name = "model.layers.0.self_attn.q_proj.weight"
    header = lay_out({STATISTICS: data.decode(errors="replace")}, [Entry(name, "F32", (5,), 20)]).header
    inspected(path := written("m.stats", header + bytes(20)))
    StatisticsFile(path).read(name, (2, 2))


@target(
    *(
        {"roll_version": 1, "tensors": {name: described}}
        for file in ("forms.safetensors", "roll.safetensors")
        for name, described in json.loads(read_metadata(FIXTURES / file)[MANIFEST])["tensors"].items()
    )
)
def container(data: bytes) -> None:
    """A manifest, sealed over noise of the sizes that it asks for, so that the forms' decoders are reached."""
    sizes = {}
    try:
        for one in parse(ContainerManifest, load_json(data, "it"), "it").tensors.values():
            sizes |= {p.data: min(p.form.bytes_of(shape_of(p.slices, one.shape)), _SMALL) for p in one.parts}
    except (InputError, ValueError):
        sizes = {}
    keys = {CONTAINER: "0" * DIGITS * (len(sizes) + 1), MANIFEST: data.decode(errors="replace")}
    header = lay_out(keys, [Entry(key, "U8", (size,), size) for key, size in sizes.items()]).header
    noise = random.Random(data).randbytes(sum(sizes.values()))
    inspected(path := written("m.safetensors", target_named("roll").seal(header, []) + noise))
    restored(open_artifact(path))


_PARAMS = {"bits": 4, "rank": 2, "depth": 1, "keep": 5, "n_qubits": 2, "angles": [1, 2], "shots": 9, "seed": 1}
_HALVES = [{"decision": "ROUTED", "groups": [{"rows": 16, "format": "INT4"}]}, {"decision": "PRESERVE"}]


@target(
    *stored("gguf-plan.json", "roll-plan.json"),
    *(
        {"model.layers.0.mlp.down_proj.weight": {"decision": decision, "cost_params": _PARAMS, "halves": _HALVES}}
        for decision in ("QUANTIZE", "FACTORIZE", "PRUNED", "ROUTED", "RECONSTRUCTED", "QUANTUM-ENCODED", "SPLIT")
    ),
)
def plan(data: bytes) -> None:
    inspected(path := written("plan.json", data))
    build_ir(path, MODEL)


@target(
    *stored("gguf-ir.json", "roll-ir.json"),
    _chain(("PAD", {"length": 32, "axis": 0, "layout": [{"shape": [2, -1]}]}), ("QUANTIZE", {"bits": 8}), ("GEMM", {})),
    _chain(("TRANSPOSE", {"axes": [1, 0]}), ("GATHER", {"order": [1, 0]}), ("SLICE", {"slices": [[0, 3], None]})),
    _chain(("RESHAPE", {"shape": [8, -1]}), ("ROLL", {"depth": 2, "axis": 0}), ("FACTOR", {"rank": 1})),
    _chain(
        ("PRUNE", {"keep": 4}), ("RESIDUAL", {}), ("ROUTE", {"counts": [1, 1]}), ("RECONSTRUCT", {"shape": [2, 32]})
    ),
    _chain(("BALANCE", {"block": 4}), ("ROTATE", {"angles": [1]}), ("ENTANGLE", {}), ("MEASURE", {"shots": 8})),
)
def ir(data: bytes) -> None:
    inspected(path := written("ir.json", data))
    lower(path, "cpu", MODEL).manifest.as_bytes()


@target(*stored("gguf-program/program.json", "roll-program/program.json"))
def program(data: bytes) -> None:
    folder = copied("gguf-program" if b"token_embd" in data else "roll-program")
    written(f"{folder}/program.json", data)
    inspected(folder)
    check_program(Program.read(folder), MODEL)


@target(*stored("gguf.gguf.run.json"))
def record(data: bytes) -> None:
    inspected(written("record.json", data))


def _with_side_file(name: str, data: bytes) -> None:
    model = open_model(written(f"{copied('model')}/{name}", data).parent)
    target_named("gguf")(model, model.source).layout([])


_CONFIG = json.loads(stored("model/config.json")[0])
_ROPE = {"factor": 2.0, "attention_factor": 1.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}


@target(
    *(_CONFIG | {"model_type": kind} for kind in ("llama", "mistral", "qwen3", "gpt2")),
    *({"text_config": _CONFIG | {"rope_scaling": _ROPE | {"type": kind}}} for kind in ("yarn", "llama3")),
)
def config(data: bytes) -> None:
    _with_side_file("config.json", data)


@target(*stored("model/tokenizer.json"))
def tokenizer(data: bytes) -> None:
    _with_side_file("tokenizer.json", data)


@target(*stored("model/tokenizer_config.json"), {"chat_template": [{"name": "a", "template": "b"}]})
def tokenizer_config(data: bytes) -> None:
    _with_side_file("tokenizer_config.json", data)


@target({"weight_map": {"model.norm.weight": "model.safetensors", "model.embed_tokens.weight": "model.safetensors"}})
def index(data: bytes) -> None:
    inspected(written(f"{copied('model')}/model.safetensors.index.json", data))


@target(b"---\nlicense: mit\nlanguage: [en, no]\nbase_model:\n- a/b\n---\n")
def card(data: bytes) -> None:
    _with_side_file("README.md", data)


@target({"peft_type": "LORA", "r": 4, "rank_pattern": {"q_proj": 2}, "trainable_token_indices": {"a": [1]}})
def adapter_config(data: bytes) -> None:
    read_config(written("adapter_config.json", data).parent, "adapter")


_CALL = {"id": "a", "function": {"name": "f", "arguments": '{"x": 1}'}}
_TURNS = [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "tool_calls": [_CALL]}]


@target(
    [{"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]}, {"text": "f"}, _TURNS],
    {"data": [{"conversations": [{"from": "function_call", "value": '{"name": "f"}'}], "tools": '[{"name": "f"}]'}]},
    {"request": {"messages": _TURNS, "functions": [{"name": "f"}]}, "response": {"choices": [{"message": _TURNS[1]}]}},
)
def training_records(data: bytes) -> None:
    sample(written("rows.json", data), 2, 64, True, str)


_BUDGETS = {b"s": "size", b"b": "bits", b"t": "type", b"p": "preset", b"f": "fit", b"k": "max_kl"}


@target(b"s1.5 GiB", b"b4.5", b"tTCQ4.125:128x128", b"tq4_k_m", b"k2e-2", b"f8GB", b"=^a{1,2}(b|c)$=INT4")
def flags(data: bytes) -> None:
    """The first byte says which."""
    kind, text = _BUDGETS.get(data[:1]), data[1:].decode(errors="surrogateescape")
    if kind:
        Budget(**{kind: text}).check_room(1000, 1000)
    else:
        parse_setting(text, format_named)


@target(b"llama.block_count=7", b"my.key=float:1.5e3", b"tokenizer.ggml.add_bos_token=bool:true")
def metadata(data: bytes) -> None:
    given = PlanOptions(metadata=[data.decode(errors="surrogateescape")]).for_target(target_named("gguf")).metadata
    encode_metadata(overridden({"general.architecture": "llama", "llama.block_count": 2}, dict(given or ())))


_MODULES = [("a.weight", "INT4", "BF16"), ("b.weight", "FP8", "F16"), ("embed_tokens.weight", "FP8", "none")]
_FOLDER = weights_file.lay_out(
    CompressedFolder.marks[0],
    [run_of(Stored(name, group_format(format, 32, dtype), (2, 32))) for name, format, dtype in _MODULES],
    {SOURCE_DTYPES: '{"": "F32"}'},
    {"config.json": b"{}"},
)


@target(_FOLDER.header.ljust(_FOLDER.bytes, b"\0"))
def folder(data: bytes) -> None:
    Path("folder").mkdir(exist_ok=True)
    files = [written("folder/model.safetensors", data)]
    verify("folder", RunOptions(threads=1))
    for module in modules_of(read_tensors(files[0])).values():
        if module.quantized:
            module.decoded().read(range(module.shape[0]))
    restored(open_artifact(Path("folder")))
    inspected(Path("folder"))


@target(journal._line({"section": "Scanning", "facts": {}}) + journal._line({"section": "Scanning", "done": {"w": 1}}))
def journals(data: bytes) -> None:
    with written("m.journal", data).open("rb") as file:
        journal.Journal(Path("m"), file.fileno(), list, {})
