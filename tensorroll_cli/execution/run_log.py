"""Gathers what the pieces did, and states it op by op."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import xxhash
from pydantic import JsonValue

from ..backends.circuits.trace import GateTrace
from ..ir.ops import Emit, Gemm, Quantize
from ..ir.program import ProgramManifest
from ..ir.values import ValueType
from .pieces import Piece, PieceTrace, Schedule, Step
from .record import OpRecord, Worker, without_folders


def failure_reason(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    message = str(error.strerror if isinstance(error, OSError) and error.strerror else error)
    return without_folders(message) or type(error).__name__


class RunLog:
    def __init__(
        self,
        manifest: ProgramManifest,
        types: Mapping[str, ValueType],
        pieces: list[Piece],
        schedule: Schedule,
        gates: GateTrace | None,
    ) -> None:
        self._circuits: dict[int, list[JsonValue]] = defaultdict(list)
        for index, circuit in enumerate(gates.circuits if gates else ()):
            for seq in circuit.ops:
                self._circuits[seq].append(index)
        self._manifest, self._types = manifest, types
        self._needed, self._held = schedule.evaluations, schedule.held
        self.traces = {piece: PieceTrace() for piece in pieces}
        self.resumed = 0
        self.failures: dict[int, str] = {}
        self.checksums: dict[int, str] = {}
        """Of each EMIT's bytes in the file."""
        self.source_states: dict[str, str] = {}
        """Of each source file, where the back end could not be used."""

    def stop(self, piece: Piece, error: BaseException | None = None) -> None:
        """The piece did not reach the file, whatever its ops have done."""
        trace = self.traces[piece]
        trace.steps = [step for step in trace.steps if step.seq != piece.seq]
        if error:
            self.failures[piece.seq if trace.running is None else trace.running] = failure_reason(error)

    def workers(self) -> tuple[Worker, ...]:
        pieces: Counter[str] = Counter()
        devices: dict[str, set[str]] = defaultdict(set)
        for trace in self.traces.values():
            if trace.worker:
                pieces[trace.worker] += 1
                devices[trace.worker] |= {step.device for step in trace.steps}
        return tuple(
            Worker(name=name, pieces=pieces[name], devices=tuple(sorted(devices[name]))) for name in sorted(pieces)
        )

    def _steps_by_op(self) -> dict[int, list[Step]]:
        steps: dict[int, list[Step]] = defaultdict(list)
        for trace in self.traces.values():
            for step in trace.steps:
                # A value that is made whole is made again after a resume, and by each worker that needs it.
                if not (steps[step.seq] and self._manifest.ir.ops[step.seq].outputs[0] in self._held):
                    steps[step.seq].append(step)
        return steps

    def _not_executed(self, seq: int, done: int, needed: int, stopped: str | None) -> dict[str, Any]:
        begun = f" after {done} of {needed} pieces" if done else ""
        states = {name: state for name, state in self.source_states.items() if seq in self._manifest.sources[name]}
        sources = "".join(f"; {name}: {state}" for name, state in states.items())
        outcome: dict[str, Any] = {"state": "NOT EXECUTED", "reason": f"the run stopped{begun}: {stopped}{sources}"}
        if states:
            outcome["detail"] = {"sources": states}
        return outcome

    def ops(self, stopped: str | None) -> tuple[OpRecord, ...]:
        """An op was executed only if it has done its share of every piece that needs it."""
        ops = self._manifest.ir.ops
        steps = self._steps_by_op()

        # A fused op has run only once the op that carries its gates has.
        carriers: dict[int, int] = {}
        consumers = {name: seq for seq, op in enumerate(ops) for name in op.inputs}
        for seq, op in reversed(list(enumerate(ops))):
            after = consumers.get(op.outputs[0])
            if after and self._types[op.outputs[0]].wires.waiting:
                carriers[seq] = carriers.get(after, after)
                steps[seq] = steps[seq] if steps[after] else []

        records = []
        for seq, (op, backend) in enumerate(zip(ops, self._manifest.placement, strict=True)):
            needed = self._needed[op.outputs[0]]
            outcome: dict[str, Any]
            if seq in self.failures:
                outcome = {"state": "FAILED", "reason": self.failures[seq]}
            elif not needed:
                outcome = {"state": "NOT EXECUTED", "reason": "no EMIT depends on it"}
            elif len(steps[seq]) < needed:
                outcome = self._not_executed(seq, len(steps[seq]), needed, stopped)
            else:
                ms = round(1000 * sum(step.seconds for step in steps[seq]), 3)
                detail = self._detail(seq, steps[seq])
                backend = "+".join(sorted({step.backend for step in steps[seq]}))
                if seq in carriers:
                    detail = {"device": detail["device"], "fused_into": carriers[seq]}
                outcome = {"state": "EXECUTED", "ms": ms, "detail": detail}
            if seq in self._circuits:
                outcome["detail"] = outcome.get("detail", {}) | {"trace_circuits": self._circuits[seq]}
            named = {"seq": seq, "op": op.op, "inputs": op.inputs, "outputs": op.outputs, "backend": backend}
            records.append(OpRecord.model_validate(named | outcome))
        return tuple(records)

    def _detail(self, seq: int, steps: list[Step]) -> dict[str, JsonValue]:
        op = self._manifest.ir.ops[seq]
        digest = xxhash.xxh3_128_hexdigest("".join(step.digest for step in steps).encode())
        device = ", ".join(sorted({step.device for step in steps}))
        detail: dict[str, JsonValue] = {"device": device, "pieces": len(steps), "digest": digest}
        if isinstance(op, Quantize):
            loss = math.fsum(math.nan if step.loss is None else step.loss for step in steps)
            guide = op.params.guide.as_json() if op.params.guide else None
            detail |= {
                "format": op.params.format or " ".join(op.params.formats or ()),
                "guide": guide,
                "loss": loss if math.isfinite(loss) else None,
            }
        if isinstance(op, Gemm):
            inputs = [self._types[name] for name in op.inputs]
            packed = op.packed_operand(inputs)
            detail["kernel"] = "dense" if packed is None else f"packed {inputs[packed].format.name}"
        if isinstance(op, Emit):
            detail |= {"tensor": op.tensor, "sha256": self.checksums.get(seq), "artifact": op.params.artifact}
        return {key: value for key, value in detail.items() if value is not None}
