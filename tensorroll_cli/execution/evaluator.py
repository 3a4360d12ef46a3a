"""Makes a piece by pulling just its rows back through the ops."""

import time
from collections.abc import Callable, Mapping, Sequence
from threading import Lock
from typing import NamedTuple

from ..backends.protocol import Backend
from ..ir.ops import AnyOp, Gather, Gemm, Quantize
from ..ir.ops.layout import Pad
from ..ir.values import ValueType
from ..runtime.parallel import check_wanted
from ..sources.scan import digest
from ..sources.tensor import Values
from .operations import Operations
from .pieces import Ops, PieceTrace, Schedule, Step


class _Window(NamedTuple):
    """One piece's share of an op."""

    rows: range
    made: dict[str, Values]
    """The piece's values that are made and not yet used."""
    trace: PieceTrace


class Evaluator:
    """A value that the schedule holds is made once, whole, under its own lock. Any other is made for each window."""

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

    def rows(self, name: str, rows: range, trace: PieceTrace) -> Values:
        """These rows of a value, as a matrix: of floats, or of whole blocks once it is packed."""
        return self.together(name, [(rows, trace)])[0]

    def together(self, name: str, windows: Sequence[tuple[range, PieceTrace]]) -> list[Values]:
        """The same for each window, as if it were alone, but a QUANTIZE gives its back end all of them at once."""
        wanted = self._wanted(name, [rows for rows, _ in windows])
        made: list[dict[str, Values]] = [{} for _ in windows]
        traces = [trace for _, trace in windows]
        for current in sorted(wanted, key=self._seq_of.__getitem__):
            if current in self._locks:
                self._hold(current, wanted[current][0], traces[0])
                continue
            op = self._ops[self._seq_of[current]]
            shares = list(map(_Window, wanted[current], made, traces))
            batches = [shares] if isinstance(op, Quantize) else [[window] for window in shares]
            for batch in batches:
                for window, values in zip(batch, self._evaluate(op, batch), strict=True):
                    window.made[current] = values
        return [self._take(name, rows, of_piece) for (rows, _), of_piece in zip(windows, made, strict=True)]

    def _wanted(self, name: str, windows: list[range]) -> dict[str, list[range]]:
        """For each window, the rows that it needs of each value."""
        wanted = {name: windows}
        pending = [name]
        while pending:
            current = pending.pop()
            if current in self._locks:
                wanted[current] = [range(self._types[current].rows)] * len(windows)
            if current not in self._outcomes:
                op = self._ops[self._seq_of[current]]
                by_input = zip(*(self._needs(op, rows) for rows in wanted[current]), strict=True)
                needs = {source: list(ranges) for source, ranges in zip(op.inputs, by_input, strict=True)}
                pending += [source for source in needs if source not in wanted]
                wanted = needs | wanted
        return wanted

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

    def _hold(self, name: str, rows: range, trace: PieceTrace) -> None:
        with self._locks[name]:
            if name not in self._outcomes:
                try:
                    (self._held[name],) = self._evaluate(self._ops[self._seq_of[name]], [_Window(rows, {}, trace)])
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

    def _evaluate(self, op: AnyOp, batch: Sequence[_Window]) -> list[Values]:
        seq = self._seq_of[op.outputs[0]]
        given = []
        check_wanted()
        for rows, made, trace in batch:
            needs = zip(op.inputs, self._needs(op, rows), strict=True)
            given.append(([self._take(source, window, made) for source, window in needs], rows))
            trace.running = seq
        backend = self._placed(seq)
        started = time.perf_counter()
        results = self._operations.apply(op, backend, given)
        seconds = round((time.perf_counter() - started) / len(batch), 7)
        for (*_, trace), (inputs, _), (values, loss) in zip(batch, given, results, strict=True):
            trace.steps.append(
                Step(seq, seconds, self._digest(op, inputs, values, trace), loss, backend.name, backend.device)
            )
        return [values for values, _ in results]

    def _digest(self, op: AnyOp, inputs: list[Values], values: Values, trace: PieceTrace) -> str:
        """An op that hands on all that the last step made has that step's digest."""
        if not (inputs and values is inputs[0] and trace.steps and trace.steps[-1].seq == self._seq_of[op.inputs[0]]):
            return digest(values)
        part = op.inputs[0] in self._locks and len(values) < self._types[op.inputs[0]].rows
        return digest(values) if part else trace.steps[-1].digest
