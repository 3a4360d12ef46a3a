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
from .pieces import Piece, Schedule, Step, Trace
from .record import OpRecord, Worker, without_folders


def cause(error: BaseException) -> str:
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
        self._manifest, self._types, self._needed, self._held = manifest, types, schedule.evaluations, schedule.held
        self.traces = {piece: Trace() for piece in pieces}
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
            self.failures[piece.seq if trace.running is None else trace.running] = cause(error)

    def workers(self) -> tuple[Worker, ...]:
        pieces, devices = Counter[str](), defaultdict[str, set[str]](set)
        for trace in self.traces.values():
            if trace.worker:
                pieces[trace.worker] += 1
                devices[trace.worker] |= {step.device for step in trace.steps}
        return tuple(
            Worker(name=name, pieces=pieces[name], devices=tuple(sorted(devices[name]))) for name in sorted(pieces)
        )

    def ops(self, stopped: str | None) -> tuple[OpRecord, ...]:
        """An op was executed only if it has done its share of every piece that needs it."""
        steps: dict[int, list[Step]] = defaultdict(list)
        for trace in self.traces.values():
            for step in trace.steps:
                # A value that is made whole is made again after a resume, and by each worker that needs it.
                if not (steps[step.seq] and self._manifest.ir.ops[step.seq].outputs[0] in self._held):
                    steps[step.seq].append(step)
        needed = self._needed

        # A fused op has run only once the op that carries its gates has.
        ops, carriers = self._manifest.ir.ops, dict[int, int]()
        consumers = {name: seq for seq, op in enumerate(ops) for name in op.inputs}
        for seq, op in reversed(list(enumerate(ops))):
            if self._types[op.outputs[0]].wires.waiting and (after := consumers.get(op.outputs[0])):
                carriers[seq] = carriers.get(after, after)
                steps[seq] = steps[seq] if steps[after] else []

        records = []
        for seq, (op, backend) in enumerate(zip(self._manifest.ir.ops, self._manifest.placement, strict=True)):
            outcome: dict[str, Any]
            if seq in self.failures:
                outcome = {"state": "FAILED", "reason": self.failures[seq]}
            elif not needed[op.outputs[0]]:
                outcome = {"state": "NOT EXECUTED", "reason": "no EMIT depends on it"}
            elif len(steps[seq]) < needed[op.outputs[0]]:
                begun = f" after {len(steps[seq])} of {needed[op.outputs[0]]} pieces" if steps[seq] else ""
                states = {
                    name: state for name, state in self.source_states.items() if seq in self._manifest.sources[name]
                }
                sources = "".join(f"; {name}: {state}" for name, state in states.items())
                outcome = {"state": "NOT EXECUTED", "reason": f"the run stopped{begun}: {stopped}{sources}"}
                outcome |= {"detail": {"sources": states}} if states else {}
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
