"""From a plan to the ops that fill a flat target, which has one format for each tensor."""

from collections.abc import Sequence

from ..formats.protocol import PlanarFormat, RowFormat
from ..models.parameters import Parameter
from ..planning.document import Plan, TensorPlan
from ..planning.offer import is_copy_of_twin
from ..runtime.errors import InputError
from ..runtime.jobs import Resources
from ..runtime.observer import warn
from ..sources.scan import Chunks, Scan, refuse_non_finite, scan
from ..sources.tensor import as_matrix
from ..statistics.references import StatisticsRef
from ..targets.target import FlatTarget
from .ops import AnyOp
from .ops.data import Emit, EmitParams, Load, LoadParams, Quantize, QuantizeParams
from .ops.layout import padding_op
from .steps import step_ops

WHOLE_DECISIONS = ("PRESERVE", "QUANTIZE", "MERGED")
_LEFT_OUT = TensorPlan(decision="PRESERVE")


def flat_ops(plan: Plan, target: FlatTarget, resources: Resources) -> tuple[Sequence[AnyOp], dict[str, Chunks]]:
    """The ops, and the digests of the tensors that are left out for being copies of another."""
    for name, entry in plan.tensors.items():
        target.model.tensor(name)
        if entry.decision not in WHOLE_DECISIONS:
            choices = ", ".join(WHOLE_DECISIONS)
            raise InputError(
                f"{name}: {target.name} cannot hold {entry.decision}; choose from {choices}, or write a roll container"
            )
        if name in target.dropped:
            warn(f"{name} is planned, but dropped: {target.dropped[name]}")

    # A hand-written plan comes without a scan.
    scans = {name: entry.scan for name, entry in plan.tensors.items() if entry.scan}
    scans |= scan(
        [parameter.source for parameter in target.parameters if parameter.source.name not in scans], resources
    )

    ops: list[AnyOp] = []
    for parameter in target.parameters:
        name = parameter.source.name
        entry = plan.tensors.get(name) or plan.tensors.get(parameter.source_names[-1], _LEFT_OUT)
        if entry.decision != "MERGED":
            format = _format(target, parameter, entry, scans[name])
            ops += _parameter_ops(target, parameter, format, entry.guide, scans[name])
        elif not is_copy_of_twin(parameter, scans):
            raise InputError(f"{name}: {target.name} can merge only an output head that is identical to the embedding")
    for name, values in target.constants.items():
        ops.append(Load(outputs=(f"{name}:data",), params=LoadParams(data=list(values))))
        ops.append(Emit(inputs=(f"{name}:data",), outputs=(f"{name}:stored",), params=EmitParams(tensor=name)))
    merged = [name for name, entry in plan.tensors.items() if entry.decision == "MERGED" and name in scans]
    return ops, {name: scans[name].chunks for name in merged}


def _format(target: FlatTarget, parameter: Parameter, entry: TensorPlan, scanned: Scan) -> RowFormat | None:
    """None where it stays in its source's type."""
    name = parameter.source.name
    bits = entry.cost_params.bits if entry.cost_params else None
    if entry.decision == "PRESERVE":
        if entry.format not in (None, parameter.source.dtype):
            warn(f"{name} is preserved, so its format {entry.format} is ignored; to use that, say QUANTIZE")
        if scanned.non_finite:
            warn(f"{name} is preserved with {scanned.non_finite:,} values that are NaN or infinite")
        return target.kept_as(parameter)
    if entry.format and bits is not None:
        raise InputError(f"{name}: it has both a format and cost_params.bits; keep one")
    try:
        wanted = entry.format or target.for_bits(parameter, 8 if bits is None else bits, scanned.largest)
        format = target.formats(parameter).get(wanted)
        if not format:
            raise InputError(target.why_not(parameter, target.format_name(wanted)))
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    refuse_non_finite(name, scanned.non_finite)
    format.check(name, as_matrix(parameter.stored_shape)[1], scanned.largest)
    return format


def _parameter_ops(
    target: FlatTarget, parameter: Parameter, format: RowFormat | None, guide: StatisticsRef | None, scanned: Scan
) -> list[AnyOp]:
    source, name = parameter.source, parameter.source.name
    loading = LoadParams(tensor=name, chunks=scanned.chunks)
    is_decoded = format and not source.numeric
    if is_decoded:
        loading = loading.model_copy(update={"format": source.dtype, "shape": source.shape})
    ops: list[AnyOp] = [Load(outputs=(name,), params=loading), *step_ops(parameter.steps, name, name, name)]
    if parameter.padding:
        ops.append(padding_op(ops[-1].outputs[0], f"{name}:padded", parameter.padding))
    dtype = "F32" if any(step.changes_values for step in parameter.steps) else source.dtype
    if format and (is_decoded or format.name != dtype):
        scale_dtype = format.scale_dtype if isinstance(format, PlanarFormat) else None
        params = QuantizeParams(format=format.name, scale_dtype=scale_dtype, guide=guide and guide.following(parameter))
        ops.append(Quantize(inputs=ops[-1].outputs, outputs=(f"{name}:encoded",), params=params))
    stored = EmitParams(**dict(target.place(parameter)))
    return [*ops, Emit(inputs=ops[-1].outputs, outputs=(f"{name}:stored",), params=stored)]
