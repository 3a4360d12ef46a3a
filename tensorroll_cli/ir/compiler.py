"""From a plan's decisions to ops."""

from collections.abc import Iterator

from ..formats import BY_BITS, F32, FORMATS, for_bits, row_format_named
from ..formats.group import GroupFormat
from ..formats.protocol import RowFormat
from ..planning.document import Plan, TensorPlan
from ..planning.importance import GuideRef
from ..planning.planner import is_copy_of_twin
from ..runtime.errors import InputError
from ..runtime.observer import warn
from ..sources import Checkpoint, NoCheckpoint, Source
from ..sources.scan import Chunks, Scan, refuse_non_finite, scan
from ..sources.tensor import as_matrix
from ..targets import COMPRESSED, open_model, target_named, usual_target
from ..targets.compressed_tensors import CompressedModel
from ..targets.model import Model, Parameter, Role
from .module_compiler import module_format
from .ops import AnyOp, Ir
from .ops.data import Add, AddParams, Emit, EmitParams, Load, LoadParams, Quantize, QuantizeParams
from .ops.layout import Gather, GatherParams, Transpose
from .roll_compiler import roll_ops
from .verifier import value_types

_WHOLE_DECISIONS = ("PRESERVE", "QUANTIZE", "MERGED")
_LEFT_OUT = TensorPlan(decision="PRESERVE")


def compile_plan(plan: Plan, checkpoint: Checkpoint, target: str | None = None) -> Ir:
    """For the plan's target, else `target`, else GGUF if the checkpoint and the decisions suit it."""
    if isinstance(checkpoint, NoCheckpoint):
        raise InputError("the plan names no checkpoint; give one with --model")
    held = all(entry.decision in _WHOLE_DECISIONS for entry in plan.tensors.values())
    target_named(target := plan.target or target or (usual_target(checkpoint) if held else "roll"))
    source = plan.source or checkpoint.source
    by_slots = target in ("gguf", COMPRESSED)
    ops, merged = _model_ops(plan, checkpoint, source, target) if by_slots else roll_ops(plan, checkpoint)
    value_types(ops, checkpoint)
    return Ir(
        target=target,
        source=source.model_copy(update={"model": checkpoint.source.model}),
        target_options=plan.target_options,
        guide_files=plan.guide_files,
        budget_bytes=plan.budget_bytes,
        merged=merged,
        ops=tuple(ops),
    )


def _model_ops(
    plan: Plan, checkpoint: Checkpoint, source: Source, target: str
) -> tuple[list[AnyOp], dict[str, Chunks]]:
    model = open_model(target, checkpoint, source, plan.target_options)
    for name, entry in plan.tensors.items():
        checkpoint.tensor(name)
        if entry.decision not in _WHOLE_DECISIONS:
            choices = ", ".join(_WHOLE_DECISIONS)
            raise InputError(
                f"{name}: {target} cannot hold {entry.decision}; choose from {choices}, or write a roll container"
            )
        if name in model.dropped:
            warn(f"{name} is planned, but dropped: {model.dropped[name]}")

    # A hand-written plan comes without a scan.
    scans = {name: entry.scan for name, entry in plan.tensors.items() if entry.scan}
    if unscanned := [parameter.source for parameter in model.parameters if parameter.source.name not in scans]:
        scans |= scan(unscanned, threads=None)

    ops: list[AnyOp] = []
    for parameter in model.parameters:
        name = parameter.source.name
        entry = plan.tensors.get(name) or plan.tensors.get(
            parameter.within.tensor if parameter.within else name, _LEFT_OUT
        )
        if entry.decision != "MERGED":
            ops += _parameter_ops(parameter, _format(model, parameter, entry, scans[name]), entry.guide, scans[name])
        elif not is_copy_of_twin(parameter, scans):
            raise InputError(f"{name}: {target} can merge only an output head that is identical to the embedding")
    for name, values in model.constants.items():
        ops.append(Load(outputs=(f"{name}:data",), params=LoadParams(data=list(values))))
        ops.append(Emit(inputs=(f"{name}:data",), outputs=(f"{name}:stored",), params=EmitParams(tensor=name)))
    merged = [name for name, entry in plan.tensors.items() if entry.decision == "MERGED" and name in scans]
    return ops, {name: scans[name].chunks for name in merged}


def _format(model: Model, parameter: Parameter, entry: TensorPlan, found: Scan) -> RowFormat | None:
    """None for its source's."""
    name, columns = parameter.source.name, as_matrix(parameter.shape)[1]
    bits = entry.cost_params.bits if entry.cost_params else None
    if entry.decision == "PRESERVE":
        if entry.format not in (None, parameter.source.dtype):
            warn(f"{name} is preserved, so its format {entry.format} is ignored; to use that, say QUANTIZE")
        if found.non_finite:
            warn(f"{name} is preserved with {found.non_finite:,} values that are NaN or infinite")
        return F32 if parameter.role == Role.EXACT and not isinstance(model, CompressedModel) else None
    if entry.format and bits is not None:
        raise InputError(f"{name}: it has both a format and cost_params.bits; keep one")
    if isinstance(model, CompressedModel):
        return module_format(model, parameter, entry, found)
    try:
        format = (
            row_format_named(entry.format)
            if entry.format
            else for_bits(8 if bits is None else bits, columns, found.largest)
        )
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    if parameter.role == Role.EXACT and format != F32:
        raise InputError(f"{name}: the runtime reads it only as F32, not as {format.name}; say PRESERVE")
    if bits is not None and format.name != BY_BITS[bits]:
        warn(f"{name}: {format.name} instead of {bits} bits: {FORMATS[BY_BITS[bits]].refusal(columns, found.largest)}")
    refuse_non_finite(name, found.non_finite)
    format.check(name, columns, found.largest)
    return format


def _parameter_ops(
    parameter: Parameter, format: RowFormat | None, guide: GuideRef | None, found: Scan
) -> Iterator[AnyOp]:
    name = value = parameter.source.name
    yield Load(outputs=(value,), params=LoadParams(tensor=name, chunks=found.chunks))
    if parameter.transposed:
        yield Transpose(inputs=(value,), outputs=(value := f"{name}:transposed",))
    if parameter.order:
        yield Gather(
            inputs=(value,), outputs=(value := f"{name}:reordered",), params=GatherParams(order=parameter.order)
        )
    if parameter.added:
        yield Add(inputs=(value,), outputs=(value := f"{name}:raised",), params=AddParams(value=parameter.added))
    if format and format.name != ("F32" if parameter.added else parameter.source.dtype):
        scale_dtype = format.scale_dtype if isinstance(format, GroupFormat) else None
        yield Quantize(
            inputs=(value,),
            outputs=(value := f"{name}:encoded",),
            params=QuantizeParams(format=format.name, scale_dtype=scale_dtype, guide=guide),
        )
    yield Emit(
        inputs=(value,), outputs=(f"{name}:stored",), params=EmitParams(tensor=parameter.name, slices=parameter.slices)
    )
