"""From a plan's trees to the ops that fill a roll container."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..formats import format_for_bits, format_named
from ..formats.forms import Balanced, usual_haar_size, usual_qubits
from ..formats.protocol import RowFormat
from ..models import Model
from ..planning.document import CostParams, Plan, TensorPlan
from ..planning.roll.survey import BAND_WEIGHTS, identity
from ..runtime.documents import parse
from ..runtime.errors import InputError
from ..runtime.jobs import Resources
from ..runtime.observer import warn
from ..sources.scan import Chunks, Scan, refuse_non_finite, scan
from ..sources.tensor import Tensor
from ..sources.windows import Slices, bands, enclosing_run, halves, read_window, shape_of, slices_of, spans_of
from ..statistics.references import StatisticsRef
from .ops import AnyOp, Ir

_LEFT_OUT = TensorPlan(decision="PRESERVE")


@dataclass(frozen=True)
class _Leaf:
    entry: TensorPlan
    places: tuple[Slices | None, ...]
    """Where it is read from, then the others that have the same values."""


def roll_ops(plan: Plan, model: Model, resources: Resources) -> tuple[Sequence[AnyOp], dict[str, Chunks]]:
    """The ops, and the digests of the tensors that they do not read whole."""
    _ = model.checkpoint.config  # It refuses what is no full model.
    entries = dict.fromkeys(model.tensors, _LEFT_OUT) | plan.tensors
    tensors = {name: model.tensor(name) for name in entries}
    scans = {name: entry.scan for name, entry in entries.items() if entry.scan}
    scans |= scan([tensor for name, tensor in tensors.items() if name not in scans], resources)

    alike = defaultdict(list)
    for name in sorted(entries, key=lambda name: entries[name].decision == "MERGED"):
        alike[identity(tensors[name], scans[name])].append(name)
    copies = defaultdict(list)
    merged = {}
    for name in [name for name, entry in entries.items() if entry.decision == "MERGED"]:
        twins = alike[identity(tensors[name], scans[name])]
        if len(twins) < 2:
            raise InputError(f"{name}: it is MERGED, but no other tensor is identical to it; say PRESERVE or QUANTIZE")
        if name == twins[0]:
            entries[name] = _LEFT_OUT
        else:
            named = entries[name].twin
            copies[named if named in twins and entries[named].decision != "MERGED" else twins[0]].append(name)
            merged[name] = scans[name].chunks

    ops: list[AnyOp] = []
    for name, entry in entries.items():
        if entry.decision != "MERGED":
            try:
                leaves = list(_leaves(tensors[name], entry, None))
                written = _TensorOps(tensors[name], scans[name], entry.guide).ops(leaves, copies[name])
            except InputError as error:
                raise InputError(f"{name}: {str(error).removeprefix(f'{name}: ')}") from error
            ops += parse(Ir, {"ops": written}, name).ops
            if any(len(leaf.places) > 1 for leaf in leaves):
                merged[name] = scans[name].chunks
    return ops, merged


def _bands_of(tensor: Tensor, entry: TensorPlan, slices: Slices | None) -> list[Slices | None]:
    """A leaf is encoded whole, so a huge one that was written by hand is cut up, if that keeps its meaning."""
    counted = entry.groups or (entry.cost_params and entry.cost_params.keep)
    if entry.bytes is not None or counted or entry.decision not in ("QUANTIZE", "QUANTUM-ENCODED", "PRUNED"):
        return [slices]
    huge = math.prod(shape_of(slices, tensor.shape)) > 4 * BAND_WEIGHTS
    return bands(tensor.shape, BAND_WEIGHTS, slices) if huge else [slices]


def _leaves(tensor: Tensor, entry: TensorPlan, slices: Slices | None) -> Iterator[_Leaf]:
    if entry.decision != "PRESERVE" and not tensor.numeric:
        raise InputError(f"it is {tensor.dtype} {list(tensor.shape)}, with no floats to compute on; say PRESERVE")
    if entry.decision == "MERGED":
        raise InputError("only a tensor, or the second of two halves, can be MERGED")
    if entry.decision != "SPLIT":
        yield from (_Leaf(entry, (band,)) for band in _bands_of(tensor, entry, slices))
        return
    if not entry.halves:
        raise InputError("a SPLIT needs its two `halves`")
    axis = entry.axis or 0
    first, second = halves(slices, tensor.shape, axis)
    if entry.halves[1].decision != "MERGED":
        yield from _leaves(tensor, entry.halves[0], first)
        yield from _leaves(tensor, entry.halves[1], second)
        return
    if not np.array_equal(read_window(tensor, first), read_window(tensor, second)):
        raise InputError("a half is MERGED, but is not identical to the half before it")

    def moved(place: Slices | None) -> Slices | None:
        spans = list(spans_of(place, tensor.shape))
        shift = shape_of(first, tensor.shape)[axis]
        spans[axis] = slice(spans[axis].start + shift, spans[axis].stop + shift)
        return slices_of(tuple(spans), tensor.shape)

    for leaf in _leaves(tensor, entry.halves[0], first):
        yield replace(leaf, places=(*leaf.places, *map(moved, leaf.places)))


class _TensorOps:
    """One tensor's ops, as a user would write them."""

    def __init__(self, tensor: Tensor, scanned: Scan, guide: StatisticsRef | None) -> None:
        self._tensor, self._scan, self._guide = tensor, scanned, guide
        self._ops: list[dict[str, object]] = []

    def _add(self, op: str, *inputs: str, **params: object) -> str:
        name = f"{self._tensor.name}:{len(self._ops)}:{op.lower()}"
        given = {key: value for key, value in params.items() if value is not None}
        self._ops.append({"op": op, "inputs": inputs, "outputs": [name], "params": given})
        return name

    def ops(self, leaves: Sequence[_Leaf], copies: Sequence[str]) -> list[dict[str, object]]:
        name, shape = self._tensor.name, self._tensor.shape
        loaded: dict[Slices | None, str] = {}
        for leaf in leaves:
            slices = leaf.places[0]
            run, rest = enclosing_run(slices, shape)
            if run not in loaded:
                loaded[run] = self._add("LOAD", tensor=name, chunks=self._scan.chunks, slices=run)
            value = self._add("SLICE", loaded[run], slices=rest) if rest else loaded[run]
            if leaf.entry.decision != "PRESERVE":
                refuse_non_finite(name, self._scan.non_finite)
                guide = self._guide and self._guide.model_copy(update={"tensor": name, "slices": slices})
                value = self._decided(value, leaf.entry, shape_of(slices, shape), guide)
            elif self._scan.non_finite:
                warn(f"{name} is preserved with {self._scan.non_finite:,} values that are NaN or infinite")
            also = [{"tensor": other, "slices": place} for other in (name, *copies) for place in leaf.places][1:]
            self._add("EMIT", value, tensor=name, slices=slices, also=also or None)
        return self._ops

    def _decided(self, value: str, entry: TensorPlan, shape: tuple[int, ...], guide: StatisticsRef | None) -> str:
        """Adds the ops for the entry's decision, and gives the name of their result."""
        decision = entry.decision
        params = entry.cost_params or CostParams()
        source = value
        if decision == "RECONSTRUCTED":
            first = entry.first or TensorPlan(decision="FACTORIZE", cost_params=CostParams(rank=params.rank))
            if first.decision not in ("FACTORIZE", "PRUNED"):
                raise InputError(f"a `first` stage is FACTORIZE or PRUNED, not {first.decision}")
            value = self._add("RESIDUAL", value, self._decided(value, first, shape, None))
        if params.depth:
            value = self._add("ROLL", value, depth=params.depth, axis=entry.axis)
        if decision == "FACTORIZE":
            value = self._add("FACTOR", value, rank=params.rank)
            guide = None
        if decision == "PRUNED":
            value = self._add("PRUNE", value, keep=params.keep)
            guide = None
            if params.keep == 0:
                return value
        value = self._rotated(value, entry, params, shape, guide)

        bits = 8 if params.bits is None else params.bits
        if entry.format and params.bits is not None:
            raise InputError("it has both a format and cost_params.bits; keep one")
        formats = [entry.format or format_for_bits(bits).name]
        if entry.groups and (entry.format or params.bits is not None):
            raise InputError("its `groups` have their own formats; remove them, or its format or cost_params.bits")
        if entry.groups and decision not in ("ROUTED", "RECONSTRUCTED", "PRUNED"):
            raise InputError(f"{decision} takes no `groups`; remove them, or say ROUTED")
        if entry.groups:
            value = self._add("ROUTE", value, counts=[group.rows for group in entry.groups], guide=guide)
            formats = [group.format for group in entry.groups]
        elif decision == "ROUTED":
            value = self._add("ROUTE", value, guide=guide)
            formats = formats * 2 if entry.format or bits > 8 else [f"INT{min(bits + 1, 8)}", f"INT{max(bits - 1, 2)}"]
        # Alone and on plain values, one of GGUF's formats would need rows of whole blocks.
        if len(formats) > 1 or (value == source and isinstance(format_named(formats[0]), RowFormat)):
            return self._add("QUANTIZE", value, formats=formats, guide=guide)
        return self._add("QUANTIZE", value, format=formats[0], guide=guide)

    def _rotated(
        self, value: str, entry: TensorPlan, params: CostParams, shape: tuple[int, ...], guide: StatisticsRef | None
    ) -> str:
        rotation = "circuit" if entry.decision == "QUANTUM-ENCODED" else entry.rotation
        shape = Balanced(transposed=entry.balance == "rows" or None, seed=0).part_shapes(shape)[0]
        qubits = len(params.angles) if isinstance(params.angles, tuple) else params.n_qubits or usual_qubits(shape)
        size = params.size or usual_haar_size(shape) if rotation == "haar" else 1 << qubits
        if entry.balance:
            block = size if rotation else None
            value = self._add(
                "BALANCE", value, transposed=entry.balance == "rows", block=block, seed=params.seed, guide=guide
            )
        if rotation == "haar":
            return self._add("ROTATE", value, haar=size, seed=params.seed)
        if rotation == "circuit":
            value = self._add("ENTANGLE", self._add("ROTATE", value, n_qubits=params.n_qubits, angles=params.angles))
            return self._add("MEASURE", value, shots=params.shots, seed=params.seed)
        return value
