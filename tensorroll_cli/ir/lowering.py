"""From IR to a program: named passes, then offsets."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import repeat, starmap

from ..backends import BackendSpec, backend_spec, toolchain_of
from ..backends.circuits.trace import TRACE
from ..formats import F32, for_bits, format_named
from ..formats.forms import Leaf, every_form
from ..formats.protocol import RowFormat
from ..runtime.errors import InputError, some
from ..runtime.observer import warn
from ..sources import Checkpoint
from ..targets import open_model, target_named
from ..targets.gguf import GgufModel
from ..targets.model import Model, Role, Stored
from .circuits import gates_run, trace_of
from .fusion import fuse_circuits
from .ops import AnyOp, Emit, GateOp, Gemm, Ir, Measure, Quantize, Reconstruct, Rotate
from .padding import pad_gemm_operands
from .program import Manifest, Output, Program
from .verifier import value_types
from .windowing import Types, piece_rows


def name_formats(ops: Sequence[AnyOp], types: Types, spec: BackendSpec, target: str) -> list[AnyOp]:
    """Replaces `bits` by the format that it stands for in the target."""

    def named(op: Quantize) -> Quantize:
        value, bits = types[op.inputs[0]], 8 if op.params.bits is None else op.params.bits
        format = for_bits(bits, value.columns) if target == "gguf" else op.formats(value)[0]
        return op.model_copy(update={"params": op.params.model_copy(update={"format": format.name, "bits": None})})

    return [named(op) if isinstance(op, Quantize) and not (op.params.format or op.params.formats) else op for op in ops]


def lower_ir(ir: Ir, checkpoint: Checkpoint, backend: str, target: str | None = None) -> Program:
    """For the IR's target, else `target`, else GGUF if that can hold it."""
    if target := ir.target or target:
        return _lower(ir, checkpoint, backend, target)
    try:
        return _lower(ir, checkpoint, backend, "gguf")
    except InputError:
        return _lower(ir, checkpoint, backend, "roll")


def _lower(ir: Ir, checkpoint: Checkpoint, backend: str, target: str) -> Program:
    ops: Sequence[AnyOp] = ir.ops
    spec, types = backend_spec(backend), value_types(ops, checkpoint)
    for rewrite in (partial(name_formats, target=target), pad_gemm_operands, fuse_circuits):
        if (rewritten := rewrite(ops, types, spec)) != list(ops):
            ops, types = rewritten, value_types(rewritten, checkpoint)

    emits = [(seq, op, types[op.outputs[0]]) for seq, op in enumerate(ops) if isinstance(op, Emit)]
    if (bare := target_named(target).bare) and not (ir.source or checkpoint.side_file("config.json")):
        model = bare()
    else:
        model = open_model(target, checkpoint, ir.source or checkpoint.source, ir.target_options)
    stored = [
        Stored(op.tensor, value.format, value.shape, value.form, op.params.slices, op.params.also or ())
        for _, op, value in emits
    ]
    layout = model.layout(stored)
    if model.parameters and (faults := _faults(model, stored, ir)):
        warn(f"as edited, the file is not a model that the runtime can run: {some(faults)}")
    if ir.budget_bytes is not None and layout.bytes > ir.budget_bytes:
        warn(f"as edited, the file takes {layout.bytes:,} bytes, more than the {ir.budget_bytes:,} it was planned for")

    rows_a_piece = piece_rows(ops, types)
    outputs = tuple(
        Output(
            seq=seq,
            tensor=op.tensor,
            format=value.label,
            shape=value.shape,
            file=home,
            offset=offset,
            bytes=value.bytes,
            piece_rows=rows_a_piece[op.outputs[0]],
        )
        for (seq, op, value), offset, home in zip(emits, layout.offsets, layout.homes or repeat(None), strict=False)
    )
    source = (ir.source or checkpoint.source).model_copy(update={"model": checkpoint.source.model})
    placement = tuple(backend_of(op, types, spec, backend) for op in ops)
    texts, uses = _sources(ops, placement, types, backend)
    if spec.simulators and backend not in placement:
        warn(
            f"no op here runs the circuit, so {backend} has nothing to do; plan a container with --quantum-policy force"
        )
    manifest = Manifest(
        target=target,
        backend=backend,
        bytes=layout.bytes,
        header_sha256=hashlib.sha256(layout.header).hexdigest(),
        files=layout.files or None,
        outputs=outputs,
        placement=placement,
        sources=uses,
        ir=ir.model_copy(update={"ops": tuple(ops), "source": source if source.model else None}),
        open_ir=None if ir.target else ir,
    )
    return Program(manifest, layout.header, texts)


def backend_of(op: AnyOp, types: Types, spec: BackendSpec, backend: str) -> str:
    """NumPy does Haar blocks, formats without kernels, and the readout of a state that no gate waits for."""
    if spec.simulators:
        return backend if types[op.outputs[0]].wires.waiting or gates_run(op, types) else "cpu"
    hosted = (isinstance(op, Rotate) and op.params.haar) or (
        isinstance(op, Measure) and not types[op.inputs[0]].wires.waiting
    )
    if isinstance(op, Quantize):
        hosted = "encode" not in types[op.outputs[0]].format.native
    if isinstance(op, Reconstruct):
        hosted = "decode" not in types[op.inputs[0]].format.native
    return backend if op.op in spec.ops and not hosted else "cpu"


def _kernels(op: AnyOp, types: Types) -> list[tuple[str, RowFormat | None]]:
    """The kernels that a placed op launches, each with its format."""
    inputs, result = [types[name] for name in op.inputs], types[op.outputs[0]]
    kernels: list[tuple[str, RowFormat | None]] = []
    forms = [form for value in (*inputs, result) if value.form for form in every_form(value.form)]
    made = [format_named(form.format) for form in forms if isinstance(form, Leaf)]
    if isinstance(op, Gemm):
        packed = op.packed_operand(inputs)
        kernels.append(("dense", None) if packed is None else ("gemm", inputs.pop(packed).format))
    if isinstance(op, Quantize | Reconstruct) and not result.form:
        made.append(result.format)
    fed = isinstance(op, Quantize) and op.params.guide and (op.params.guide.statistics or forms)
    kernels += [
        (name, one) for one in made if isinstance(one, RowFormat) for name in ("encode", "feedback")[: 1 + bool(fed)]
    ]
    kernels += [("decode", value.format) for value in inputs if value.packed]
    kernels += [("runs", None)] * bool(forms or isinstance(op, GateOp))
    return [(name, format) for name, format in kernels if format is None or name in format.native]


def _sources(
    ops: Sequence[AnyOp], placement: Sequence[str], types: Types, backend: str
) -> tuple[dict[str, str], dict[str, tuple[int, ...]]]:
    """Each source file's text, and the ops that use it."""
    if (spec := backend_spec(backend)).simulators:
        trace, placed = trace_of(ops, types), tuple(seq for seq, name in enumerate(placement) if name == backend)
        files = toolchain_of(backend).sources(trace) | {TRACE: trace.as_fixed_bytes().decode()}
        return files, dict.fromkeys(sorted(files), placed)
    texts, uses = {}, defaultdict(set)
    for seq, op in enumerate(ops):
        if spec.source and placement[seq] != "cpu":
            for name, text in starmap(spec.source, _kernels(op, types)):
                texts[name] = text
                uses[name].add(seq)
    return texts, {name: tuple(sorted(uses[name])) for name in sorted(uses)}


def _faults(model: Model, stored: Sequence[Stored], ir: Ir) -> list[str]:
    by_place = {(tensor.name, tensor.slices): tensor for tensor in stored}
    faults = [f"{name} is missing" for name in model.constants if not by_place.pop((name, None), None)]
    for parameter in model.parameters:
        if (tensor := by_place.pop((parameter.name, parameter.slices), None)) is None:
            expert = f"expert {parameter.expert.number} of " if parameter.expert else ""
            faults += [f"{expert}{parameter.name} is missing"] * (parameter.source.name not in ir.merged)
        elif tensor.shape != parameter.shape:
            faults.append(f"{parameter.name} must have the shape {list(parameter.shape)}")
        elif parameter.role == Role.EXACT and tensor.format != F32 and isinstance(model, GgufModel):
            faults.append(f"{parameter.name} must be F32")
    return faults + [f"{name} has no place in it" for name, _ in by_place]


def expected_sources(manifest: Manifest, types: Types) -> dict[str, str]:
    return _sources(manifest.ir.ops, manifest.placement, types, manifest.backend)[0]


def check_program(program: Program, checkpoint: Checkpoint) -> Types:
    """The types of its values; fails unless the ops still give what the header and the offsets were made for."""
    manifest = program.manifest
    ops, types = manifest.ir.ops, value_types(manifest.ir.ops, checkpoint)
    emitted = [(seq, op.tensor, types[op.outputs[0]]) for seq, op in enumerate(ops) if isinstance(op, Emit)]
    made = [(seq, name, value.label, value.shape, value.bytes) for seq, name, value in emitted]
    if (
        made != [(output.seq, output.tensor, output.format, output.shape, output.bytes) for output in manifest.outputs]
        or not _fits(program)
        or len(manifest.placement) != len(ops)
    ):
        raise InputError("the program's ops no longer fit its layout; edit the IR instead, and run `lower` again")
    return types


def _fits(program: Program) -> bool:
    """Whether each output lies in its file, after the header and apart from the others."""
    files, spans = program.files, defaultdict(list)
    for output in program.manifest.outputs:
        spans[output.file or 0].append((output.offset, output.offset + output.bytes))
    edges = [
        [file.header_bytes, *(edge for span in sorted(spans.pop(index, ())) for edge in span), file.bytes]
        for index, file in enumerate(files)
    ]
    named = len({file.name for file in files}) == len(files) and not spans
    return named and all(own == sorted(own) for own in edges) and sum(own[0] for own in edges) == len(program.header)
