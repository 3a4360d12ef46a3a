"""From IR to a program: named passes, then offsets."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import starmap

from ..backends import Kind, kind_of
from ..checkpoint import Checkpoint
from ..checkpoint.scan import window_rows
from ..errors import InputError, some
from ..formats import F32
from ..observer import warn
from ..targets import open_bare, open_model
from ..targets.model import Model, Role, Stored
from .ops import AnyOp, Emit, Gemm, Ir, Quantize, QuantizeParams, Transpose
from .padding import pad_gemm_operands
from .program import Manifest, Output, Program
from .values import ValueType
from .verifier import value_types

Types = dict[str, ValueType]


def name_formats(ops: Sequence[AnyOp], types: Types, kind: Kind) -> list[AnyOp]:
    """Replaces `bits` by the format that it stands for."""

    def named(op: Quantize) -> Quantize:
        params: QuantizeParams = op.params.model_copy(update={"format": types[op.outputs[0]].format.name, "bits": None})
        return op.model_copy(update={"params": params})

    return [named(op) if isinstance(op, Quantize) and not op.params.format else op for op in ops]


def lower_ir(ir: Ir, checkpoint: Checkpoint, backend: str) -> Program:
    ops: Sequence[AnyOp] = ir.ops
    kind, types = kind_of(backend), value_types(ops, checkpoint)
    for rewrite in (name_formats, pad_gemm_operands):
        ops = rewrite(ops, types, kind)
        types = value_types(ops, checkpoint)

    emits = [(seq, op, types[op.outputs[0]]) for seq, op in enumerate(ops) if isinstance(op, Emit)]
    if ir.source or checkpoint.side_file("config.json"):
        model = open_model(ir.target, checkpoint, ir.source or checkpoint.source, ir.target_options)
    else:
        model = open_bare(ir.target)
    stored = [Stored(op.tensor, value.format, value.shape) for _, op, value in emits]
    layout = model.layout(stored)
    if model.slots and (faults := _faults(model, stored, ir)):
        warn(f"as edited, the file is not a model that the runtime can run: {some(faults)}")
    if ir.budget_bytes is not None and layout.bytes > ir.budget_bytes:
        warn(f"as edited, the file takes {layout.bytes:,} bytes, more than the {ir.budget_bytes:,} it was planned for")

    whole = _transposed(ops)
    outputs = tuple(
        Output(
            seq=seq,
            tensor=op.tensor,
            format=value.format.name,
            shape=value.shape,
            offset=offset,
            bytes=value.format.bytes_of(value.shape),
            piece_rows=value.rows if op.outputs[0] in whole else window_rows(value.shape),
        )
        for (seq, op, value), offset in zip(emits, layout.offsets, strict=True)
    )
    source = (ir.source or checkpoint.source).model_copy(update={"model": checkpoint.source.model})
    texts, uses = _sources(ops, types, kind)
    manifest = Manifest(
        backend=backend,
        bytes=layout.bytes,
        header_sha256=hashlib.sha256(layout.header).hexdigest(),
        outputs=outputs,
        placement=tuple(backend if op.op in kind.ops else "cpu" for op in ops),
        sources=uses,
        ir=ir.model_copy(update={"ops": tuple(ops), "source": source if source.model else None}),
    )
    return Program(manifest, layout.header, texts)


def _kernels(op: AnyOp, types: Types) -> list[tuple[str, str | None]]:
    """The kernels that a placed op launches, each with its format."""
    inputs, result = [types[name] for name in op.inputs], types[op.outputs[0]].format
    kernels: list[tuple[str, str | None]] = []
    if isinstance(op, Gemm):
        packed = op.packed_operand(inputs)
        kernels.append(("dense", None) if packed is None else ("gemm", inputs.pop(packed).format.name))
    if isinstance(op, Quantize):
        kernels.append(("encode", result.name))
        if op.params.guide and op.params.guide.statistics and result.block_size > 1:
            kernels.append(("feedback", result.name))
    return kernels + [("encode", value.format.name) for value in inputs if value.packed]


def _sources(ops: Sequence[AnyOp], types: Types, kind: Kind) -> tuple[dict[str, str], dict[str, tuple[int, ...]]]:
    """Each source file's text, and the ops that use it."""
    texts, uses = {}, defaultdict(set)
    for seq, op in enumerate(ops):
        if kind.source and op.op in kind.ops:
            for name, text in starmap(kind.source, _kernels(op, types)):
                texts[name] = text
                uses[name].add(seq)
    return texts, {name: tuple(sorted(uses[name])) for name in sorted(uses)}


def _faults(model: Model, stored: Sequence[Stored], ir: Ir) -> list[str]:
    by_name = {tensor.name: tensor for tensor in stored}
    faults = [f"{name} is missing" for name in model.constants if not by_name.pop(name, None)]
    for slot in model.slots:
        if (tensor := by_name.pop(slot.name, None)) is None:
            faults += [f"{slot.name} is missing"] * (slot.source.name not in ir.merged)
        elif tensor.shape != slot.shape:
            faults.append(f"{slot.name} must have the shape {list(slot.shape)}")
        elif slot.role == Role.EXACT and tensor.format != F32:
            faults.append(f"{slot.name} must be F32")
    return faults + [f"{name} has no place in it" for name in by_name]


def _transposed(ops: Sequence[AnyOp]) -> set[str]:
    """Values whose rows are scattered through memory, so that windows of them would each have to be gathered."""
    whole: set[str] = set()
    for op in ops:
        if isinstance(op, Transpose) or whole.intersection(op.inputs[:1]):
            whole.add(op.outputs[0])
    return whole


def expected_sources(manifest: Manifest, types: Types) -> dict[str, str]:
    return _sources(manifest.ir.ops, types, kind_of(manifest.backend))[0]


def check_program(program: Program, checkpoint: Checkpoint) -> Types:
    """The types of its values; fails unless the ops still give what the header and the offsets were made for."""
    manifest = program.manifest
    ops, types = manifest.ir.ops, value_types(manifest.ir.ops, checkpoint)
    emitted = [(seq, op.tensor, types[op.outputs[0]]) for seq, op in enumerate(ops) if isinstance(op, Emit)]
    made = [(seq, name, value.format.name, value.shape) for seq, name, value in emitted]
    starts = [len(program.header), *(output.offset + output.bytes for output in manifest.outputs)]
    ends = [*(output.offset for output in manifest.outputs), manifest.bytes]
    if (
        made != [(output.seq, output.tensor, output.format, output.shape) for output in manifest.outputs]
        or any(start > end for start, end in zip(starts, ends, strict=True))
        or len(manifest.placement) != len(ops)
    ):
        raise InputError("the program's ops no longer fit its layout; edit the IR instead, and run `lower` again")
    return types
