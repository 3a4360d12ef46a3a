"""From a plan's decisions to ops."""

from collections.abc import Iterator

from ..formats.protocol import PlanarFormat, RowFormat
from ..models import Model
from ..models.parameters import Parameter
from ..planning.document import Plan, TensorPlan
from ..planning.importance import GuideRef
from ..planning.menu import is_copy_of_twin
from ..runtime.errors import InputError
from ..runtime.jobs import Resources
from ..runtime.observer import warn
from ..sources.scan import Chunks, Scan, refuse_non_finite, scan
from ..sources.tensor import as_matrix
from ..targets import target_named, usual_target
from ..targets.target import FlatTarget, Target
from .ops import AnyOp, Ir
from .ops.data import Add, AddParams, Emit, EmitParams, Load, LoadParams, NegExp, Quantize, QuantizeParams
from .ops.layout import Gather, GatherParams, Reshape, ReshapeParams, Transpose, padding_op
from .roll_compiler import roll_ops
from .verifier import value_types

_WHOLE_DECISIONS = ("PRESERVE", "QUANTIZE", "MERGED")
_LEFT_OUT = TensorPlan(decision="PRESERVE")


def target_of_plan(plan: Plan, model: Model, implied: type[Target] | None = None) -> Target:
    """The plan's, else the one that the output's name implies, else the usual one for its model and decisions."""
    if not model.source.model:
        raise InputError("the plan names no checkpoint; give one with --model")
    trees = any(entry.decision not in _WHOLE_DECISIONS for entry in plan.tensors.values())
    kind = target_named(plan.target) if plan.target else implied or usual_target(model, trees)
    return kind(model, plan.source or model.source, plan.target_options)


def compile_plan(plan: Plan, target: Target, resources: Resources) -> Ir:
    flat = isinstance(target, FlatTarget) and target
    ops, merged = _flat_ops(plan, flat, resources) if flat else roll_ops(plan, target.model, resources)
    value_types(ops, target.model)
    return Ir(
        target=target.name,
        source=target.source.model_copy(update={"model": target.model.source.model}),
        target_options=plan.target_options,
        guide_files=plan.guide_files,
        budget_bytes=plan.budget_bytes,
        merged=merged,
        ops=tuple(ops),
    )


def _flat_ops(plan: Plan, target: FlatTarget, resources: Resources) -> tuple[list[AnyOp], dict[str, Chunks]]:
    for name, entry in plan.tensors.items():
        target.model.tensor(name)
        if entry.decision not in _WHOLE_DECISIONS:
            choices = ", ".join(_WHOLE_DECISIONS)
            raise InputError(
                f"{name}: {target.name} cannot hold {entry.decision}; choose from {choices}, or write a roll container"
            )
        if name in target.dropped:
            warn(f"{name} is planned, but dropped: {target.dropped[name]}")

    # A hand-written plan comes without a scan.
    scans = {name: entry.scan for name, entry in plan.tensors.items() if entry.scan}
    scans |= scan([one.source for one in target.parameters if one.source.name not in scans], resources)

    ops: list[AnyOp] = []
    for one in target.parameters:
        name = one.source.name
        entry = plan.tensors.get(name) or plan.tensors.get(one.within.whole if one.within else name, _LEFT_OUT)
        if entry.decision != "MERGED":
            ops += _parameter_ops(target, one, _format(target, one, entry, scans[name]), entry.guide, scans[name])
        elif not is_copy_of_twin(one, scans):
            raise InputError(f"{name}: {target.name} can merge only an output head that is identical to the embedding")
    for name, values in target.constants.items():
        ops.append(Load(outputs=(f"{name}:data",), params=LoadParams(data=list(values))))
        ops.append(Emit(inputs=(f"{name}:data",), outputs=(f"{name}:stored",), params=EmitParams(tensor=name)))
    merged = [name for name, entry in plan.tensors.items() if entry.decision == "MERGED" and name in scans]
    return ops, {name: scans[name].chunks for name in merged}


def _format(target: FlatTarget, parameter: Parameter, entry: TensorPlan, found: Scan) -> RowFormat | None:
    """None for its source's."""
    name, bits = parameter.source.name, entry.cost_params.bits if entry.cost_params else None
    if entry.decision == "PRESERVE":
        if entry.format not in (None, parameter.source.dtype):
            warn(f"{name} is preserved, so its format {entry.format} is ignored; to use that, say QUANTIZE")
        if found.non_finite:
            warn(f"{name} is preserved with {found.non_finite:,} values that are NaN or infinite")
        return target.kept_as(parameter)
    if entry.format and bits is not None:
        raise InputError(f"{name}: it has both a format and cost_params.bits; keep one")
    try:
        wanted = entry.format or target.for_bits(parameter, 8 if bits is None else bits, found.largest)
        if not (format := target.formats(parameter).get(wanted)):
            raise InputError(target.why_not(parameter, target.format_name(wanted)))
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    refuse_non_finite(name, found.non_finite)
    format.check(name, as_matrix(parameter.stored_shape)[1], found.largest)
    return format


def _parameter_ops(
    target: FlatTarget, parameter: Parameter, format: RowFormat | None, guide: GuideRef | None, found: Scan
) -> Iterator[AnyOp]:
    name = value = parameter.source.name
    loading = LoadParams(tensor=name, chunks=found.chunks)
    if packed := format and not parameter.source.numeric:
        loading = loading.model_copy(update={"format": parameter.source.dtype, "shape": parameter.source.shape})
    yield Load(outputs=(value,), params=loading)
    if parameter.transposed:
        yield Transpose(inputs=(value,), outputs=(value := f"{name}:transposed",))
    for op in _respelling_ops(parameter, value) if target.standard_spelling else ():
        value = op.outputs[0]
        yield op
    if parameter.padding:
        yield padding_op(value, value := f"{name}:padded", parameter.padding)
        guide = guide and guide.model_copy(update={"padding": parameter.padding})
    widened = target.standard_spelling and (parameter.added or parameter.logarithm)
    if guide and guide.column_order and not target.standard_spelling:
        guide = guide.model_copy(update={"column_order": None})
    if format and (packed or format.name != ("F32" if widened else parameter.source.dtype)):
        scale_dtype = format.scale_dtype if isinstance(format, PlanarFormat) else None
        params = QuantizeParams(format=format.name, scale_dtype=scale_dtype, guide=guide)
        yield Quantize(inputs=(value,), outputs=(value := f"{name}:encoded",), params=params)
    yield Emit(inputs=(value,), outputs=(f"{name}:stored",), params=EmitParams(**dict(target.place(parameter))))


def _respelling_ops(parameter: Parameter, value: str) -> Iterator[AnyOp]:
    name = parameter.source.name
    if parameter.source_shape:
        shape = ReshapeParams(shape=parameter.shape)
        yield Reshape(inputs=(value,), outputs=(value := f"{name}:reshaped",), params=shape)
    if parameter.order:
        rows = GatherParams(order=parameter.order)
        yield Gather(inputs=(value,), outputs=(value := f"{name}:reordered",), params=rows)
    if parameter.column_order:
        columns = GatherParams(order=parameter.column_order, columns=True)
        yield Gather(inputs=(value,), outputs=(value := f"{name}:columns",), params=columns)
    if parameter.added:
        yield Add(inputs=(value,), outputs=(value := f"{name}:raised",), params=AddParams(value=parameter.added))
    if parameter.logarithm:
        yield NegExp(inputs=(value,), outputs=(f"{name}:exponential",))
