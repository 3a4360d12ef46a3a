"""From IR to a program: named passes, then offsets."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import repeat, starmap

from ..backends import BackendSpec, backend_spec, toolchain_of
from ..backends.circuits.trace import TRACE
from ..formats import format_named
from ..formats.forms import Leaf, every_form
from ..formats.protocol import RowFormat
from ..models import Model
from ..runtime.errors import InputError, some
from ..runtime.observer import warn
from ..statistics.references import MeasuredRef
from ..targets import TARGETS, target_named
from ..targets.layout import Layout, Stored
from ..targets.target import Target
from .circuits import gates_run, trace_of
from .fusion import fuse_circuits
from .ops import AnyOp, Emit, GateOp, Gemm, Ir, Measure, Quantize, Reconstruct, Rotate
from .padding import pad_gemm_operands
from .program import Program, ProgramManifest, ProgramOutput
from .verifier import value_types
from .windowing import Types, piece_rows


def name_formats(ops: Sequence[AnyOp], types: Types, target: type[Target]) -> list[AnyOp]:
    """Replaces `bits` by the format that it stands for in the target."""

    def named(op: Quantize) -> Quantize:
        value = types[op.inputs[0]]
        bits = 8 if op.params.bits is None else op.params.bits
        format = target.plain_format(bits, value.columns) or op.formats(value)[0]
        return op.model_copy(update={"params": op.params.model_copy(update={"format": format.name, "bits": None})})

    return [named(op) if isinstance(op, Quantize) and not (op.params.format or op.params.formats) else op for op in ops]


def _stored(ops: Sequence[AnyOp], types: Types) -> list[Stored]:
    stored = []
    for op in ops:
        if isinstance(op, Emit):
            value = types[op.outputs[0]]
            also = op.params.also or ()
            stored.append(Stored(op.tensor, value.format, value.shape, value.form, op.params.slices, also))
    return stored


def target_of_ir(ir: Ir, model: Model, implied: type[Target] | None = None) -> Target:
    """The IR's, else the one that the output's name implies, else the first that can hold what it stores."""

    def can_hold(target: type[Target]) -> bool:
        ops = name_formats(ir.ops, value_types(ir.ops, model), target)
        return target.can_hold(model, ir.source, _stored(ops, value_types(ops, model)))

    kind = target_named(ir.target) if ir.target else implied or next(filter(can_hold, TARGETS.values()))
    return kind(model, ir.source, ir.target_options)


def lower_ir(ir: Ir, target: Target, backend: str) -> Program:
    model = target.model
    spec = backend_spec(backend)
    ops: Sequence[AnyOp] = ir.ops
    types = value_types(ops, model)
    passes = partial(name_formats, target=type(target)), partial(pad_gemm_operands, tile=spec.gemm_tile), fuse_circuits
    for rewrite in passes:
        rewritten = rewrite(ops, types)
        if rewritten != list(ops):
            ops = rewritten
            types = value_types(ops, model)

    stored = _stored(ops, types)
    layout = target.layout(stored)
    if faults := target.faults(stored, list(ir.merged)):
        warn(f"as edited, the file is not a model that the runtime can run: {some(faults)}")
    if ir.budget_bytes is not None and layout.bytes > ir.budget_bytes:
        warn(f"as edited, the file takes {layout.bytes:,} bytes, more than the {ir.budget_bytes:,} it was planned for")

    outputs = _outputs(ops, types, layout)
    source = target.source.model_copy(update={"model": model.source.model})
    placement = tuple(backend_of(op, types, spec, backend) for op in ops)
    texts, uses = _sources(ops, placement, types, backend)
    if spec.simulators and backend not in placement:
        warn(f"no op runs the circuit, so {backend} has nothing to do; plan a container with --quantum-policy force")
    manifest = ProgramManifest(
        target=target.name,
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


def _outputs(ops: Sequence[AnyOp], types: Types, layout: Layout) -> tuple[ProgramOutput, ...]:
    """Where each EMIT's bytes go."""
    emits = [(seq, op) for seq, op in enumerate(ops) if isinstance(op, Emit)]
    rows_a_piece = piece_rows(ops, types)
    places = zip(emits, layout.offsets, layout.homes or repeat(None), strict=False)
    outputs = []
    for number, ((seq, op), offset, file) in enumerate(places):
        value = types[op.outputs[0]]
        outputs.append(
            ProgramOutput(
                seq=seq,
                tensor=op.tensor,
                format=value.label,
                shape=value.shape,
                file=file,
                offset=offset,
                planes=layout.planes.get(number),
                bytes=value.bytes,
                piece_rows=rows_a_piece[op.outputs[0]],
            )
        )
    return tuple(outputs)


def backend_of(op: AnyOp, types: Types, spec: BackendSpec, backend: str) -> str:
    """NumPy does Haar blocks, formats without kernels, and the readout of a state that no gate waits for."""
    if spec.simulators:
        return backend if types[op.outputs[0]].wires.waiting or gates_run(op, types) else "cpu"
    match op:
        case Quantize():
            placed = "encode" in types[op.outputs[0]].format.native
        case Reconstruct():
            placed = "decode" in types[op.inputs[0]].format.native
        case Measure():
            placed = types[op.inputs[0]].wires.waiting
        case _:
            placed = not (isinstance(op, Rotate) and op.params.haar)
    return backend if op.op in spec.ops and placed else "cpu"


def _kernels(op: AnyOp, types: Types) -> list[tuple[str, RowFormat | None]]:
    """The kernels that a placed op launches, each with its format."""
    inputs = [types[name] for name in op.inputs]
    result = types[op.outputs[0]]
    kernels: list[tuple[str, RowFormat | None]] = []
    forms = [form for value in (*inputs, result) if value.form for form in every_form(value.form)]
    made = [format_named(form.format) for form in forms if isinstance(form, Leaf)]
    if isinstance(op, Gemm):
        packed = op.packed_operand(inputs)
        kernels.append(("dense", None) if packed is None else ("gemm", inputs.pop(packed).format))
    if isinstance(op, Quantize | Reconstruct) and not result.form:
        made.append(result.format)
    guide = op.params.guide if isinstance(op, Quantize) else None
    feeds_back = guide and (isinstance(guide, MeasuredRef) or forms)
    names = ("encode", "feedback") if feeds_back else ("encode",)
    kernels += [(name, format) for format in made if isinstance(format, RowFormat) for name in names]
    kernels += [("decode", value.format) for value in inputs if value.packed]
    if forms or isinstance(op, GateOp):
        kernels.append(("runs", None))
    return [(name, format) for name, format in kernels if format is None or name in format.native]


def _sources(
    ops: Sequence[AnyOp], placement: Sequence[str], types: Types, backend: str
) -> tuple[dict[str, str], dict[str, tuple[int, ...]]]:
    """Each source file's text, and the ops that use it."""
    spec = backend_spec(backend)
    if spec.simulators:
        trace = trace_of(ops, types)
        placed = tuple(seq for seq, name in enumerate(placement) if name == backend)
        files = toolchain_of(backend).sources(trace) | {TRACE: trace.as_fixed_bytes().decode()}
        return files, dict.fromkeys(sorted(files), placed)
    texts = {}
    uses = defaultdict(set)
    for seq, op in enumerate(ops):
        if spec.source and placement[seq] != "cpu":
            for name, text in starmap(spec.source, _kernels(op, types)):
                texts[name] = text
                uses[name].add(seq)
    return texts, {name: tuple(sorted(uses[name])) for name in sorted(uses)}


def expected_sources(manifest: ProgramManifest, types: Types) -> dict[str, str]:
    return _sources(manifest.ir.ops, manifest.placement, types, manifest.backend)[0]


def check_program(program: Program, model: Model) -> Types:
    """The types of its values; fails unless the ops still give what the header and the offsets were made for."""
    manifest = program.manifest
    ops = manifest.ir.ops
    types = value_types(ops, model)
    emitted = [(seq, op.tensor, types[op.outputs[0]]) for seq, op in enumerate(ops) if isinstance(op, Emit)]
    made = [(seq, name, value.label, value.shape, value.bytes) for seq, name, value in emitted]
    if (
        made != [(output.seq, output.tensor, output.format, output.shape, output.bytes) for output in manifest.outputs]
        or not _fits(program, types)
        or len(manifest.placement) != len(ops)
    ):
        raise InputError("the program's ops no longer fit its layout; edit the IR instead, and run `lower` again")
    return types


def _fits(program: Program, types: Types) -> bool:
    """Whether each output lies in its file, after the header and apart from the others."""
    files = program.files
    spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for output in program.manifest.outputs:
        value = types[program.manifest.ir.ops[output.seq].outputs[0]]
        if output.planes and len(output.planes) + 1 != len(value.format.plane_widths):
            return False
        spans[output.file or 0] += [(span.start, span.stop) for span in output.spans(value, range(value.rows))]
    for index, file in enumerate(files):
        edges = [file.header_bytes, *(edge for span in sorted(spans.pop(index, ())) for edge in span), file.bytes]
        if edges != sorted(edges):
            return False
    names_differ = len({file.name for file in files}) == len(files)
    return names_differ and not spans and sum(file.header_bytes for file in files) == len(program.header)
