"""Makes a piece by pulling just its rows back through the ops."""

import time
from collections.abc import Callable, Mapping
from threading import Lock

from ..backends.protocol import Backend
from ..ir.ops import AnyOp, Gather, Gemm
from ..ir.ops.layout import Pad
from ..ir.values import ValueType
from ..runtime.parallel import check_wanted
from ..sources.scan import digest
from ..sources.tensor import Values
from .operations import Operations
from .pieces import Ops, Schedule, Step, Trace


class Evaluator:
    def __init__(
        self,
        ops: Ops,
        placed: Callable[[int], Backend],
        types: Mapping[str, ValueType],
        schedule: Schedule,
        operations: Operations,
    ) -> None:
        self._ops, self._placed, self._types, self._operations = ops, placed, types, operations
        self._seq_of = {op.outputs[0]: seq for seq, op in ops.items()}
        self._locks = {name: Lock() for name in schedule.held}
        self._uses_left = {name: schedule.uses[name] for name in schedule.held}
        self._held: dict[str, Values] = {}
        self._outcomes: dict[str, BaseException | None] = {}

    def rows(self, name: str, rows: range, trace: Trace) -> Values:
        """These rows of a value, as a matrix: of floats, or of whole blocks once it is packed."""
        wanted, pending = {name: rows}, [name]
        while pending:
            if (current := pending.pop()) in self._locks:
                wanted[current] = range(self._types[current].rows)
            if current not in self._outcomes:
                op = self._ops[self._seq_of[current]]
                needs = dict(zip(op.inputs, self._needs(op, wanted[current]), strict=True))
                pending += [source for source in needs if source not in wanted]
                wanted = needs | wanted

        made: dict[str, Values] = {}
        for current in sorted(wanted, key=self._seq_of.__getitem__):
            if current in self._locks:
                self._hold(current, wanted[current], trace)
            else:
                made[current] = self._evaluate(current, wanted[current], made, trace)
        return self._take(name, rows, made)

    def _needs(self, op: AnyOp, rows: range) -> list[range]:
        """The rows of each input that these rows of the result depend on."""
        inputs = [self._types[name] for name in op.inputs]
        if op.outputs[0] in self._locks:
            return [range(value.rows) for value in inputs]
        if isinstance(op, Gemm):
            return [rows, range(inputs[1].rows)]
        if isinstance(op, Gather) and len(inputs[0].shape) == 2 and not op.params.columns:
            run = len(op.params.order)
            return [range(rows.start // run * run, -(-rows.stop // run) * run)]
        if isinstance(op, Pad) and op.pads_rows(inputs[0]):
            return [op.source_rows(inputs[0], rows)]
        return [rows] * len(inputs)

    def _hold(self, name: str, rows: range, trace: Trace) -> None:
        with self._locks[name]:
            if name not in self._outcomes:
                try:
                    self._held[name] = self._evaluate(name, rows, {}, trace)
                    self._outcomes[name] = None
                except BaseException as error:
                    self._outcomes[name] = error
        if failure := self._outcomes[name]:
            trace.running = self._seq_of[name]
            raise failure

    def _take(self, name: str, rows: range, made: dict[str, Values]) -> Values:
        if name not in self._locks:
            return made.pop(name)
        with self._locks[name]:
            self._uses_left[name] -= 1
            return (self._held[name] if self._uses_left[name] else self._held.pop(name))[rows.start : rows.stop]

    def _evaluate(self, name: str, rows: range, made: dict[str, Values], trace: Trace) -> Values:
        op = self._ops[seq := self._seq_of[name]]
        needs = self._needs(op, rows)
        inputs = [self._take(source, window, made) for source, window in zip(op.inputs, needs, strict=True)]
        check_wanted()
        trace.running = seq
        backend, started = self._placed(seq), time.perf_counter()
        values, loss = self._operations.apply(op, backend, inputs, rows)
        seconds = round(time.perf_counter() - started, 7)
        trace.steps.append(Step(seq, seconds, digest(values), loss, backend.name, backend.device))
        return values
