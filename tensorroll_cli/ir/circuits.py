"""Which gates a program's ops run, and on how many blocks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ..backends.circuits.trace import TOLERANCE, GateTrace, TracedCircuit, largest_difference, replayed, trial_block
from ..backends.cpu import CpuBackend
from ..formats.forms import OPEN, Circuit, Leaf, StorageForm, circuits_in
from ..formats.forms.transforms import gates_of
from ..formats.kernels import Gates
from ..formats.protocol import Shape
from ..runtime.errors import TensorRollError
from .ops import AnyOp, GateOp, Reconstruct
from .values import ValueType

Types = Mapping[str, ValueType]
Readout = tuple[Gates, int | None]
"""Gates, and the shots that read them out."""


def _added(before: StorageForm, after: StorageForm, shape: Shape) -> Iterator[tuple[Circuit, int]]:
    """The circuits that `after` has in place of the leaves of `before`, each with its number of blocks."""
    if isinstance(before, Leaf):
        yield from circuits_in(after, shape)
    else:
        for old, (new, inner) in zip(before.parts, after.inside(shape), strict=True):
            yield from _added(old, new, inner)


def gates_run(op: AnyOp, types: Types) -> Counter[Readout]:
    """The number of blocks for each set of gates and shots."""
    blocks: Counter[Readout] = Counter()
    for value in (types[name] for name in op.inputs):
        if isinstance(op, Reconstruct):
            for circuit, count in circuits_in(value.form or OPEN, value.shape):
                blocks[gates_of(circuit, inverse=True), None] += count
        elif isinstance(op, GateOp):
            for circuit, count in _added(value.form or OPEN, types[op.outputs[0]].form or OPEN, value.shape):
                blocks[gates_of(circuit), circuit.shots] += count
    return blocks


def trace_of(ops: Sequence[AnyOp], types: Types) -> GateTrace:
    """Each distinct circuit once, with the ops that run it and those that are fused into them."""
    needed = {op.outputs[0] for op in ops if op.op == "EMIT"}
    for op in reversed(ops):
        needed.update(op.inputs if op.outputs[0] in needed else ())
    blocks: Counter[Readout] = Counter()
    users: dict[Readout, list[int]] = defaultdict(list)
    waiting: dict[str, list[int]] = {}
    for seq, op in enumerate(ops):
        together = [*(fused for name in op.inputs for fused in waiting.get(name, ())), seq]
        if types[op.outputs[0]].wires.waiting:
            waiting[op.outputs[0]] = together
        for key, count in gates_run(op, types).items():
            blocks[key] += count if op.outputs[0] in needed else 0
            users[key] += together
    trace = GateTrace.of([TracedCircuit.of(*key, count, users[key]) for key, count in blocks.items()])
    for circuit in trace.circuits:
        values = trial_block(circuit.n_qubits)
        by_butterfly = CpuBackend().apply_gates(values, circuit.arguments)
        if largest_difference(by_butterfly, replayed(values, circuit.gates)) > TOLERANCE:
            raise TensorRollError(
                f"the butterfly does not apply the gates of op {circuit.ops[-1]}; reinstall tensorroll"
            )
    return trace
