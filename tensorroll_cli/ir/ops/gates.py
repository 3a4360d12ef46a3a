"""The circuit's ops. Each acts on every block of every leaf."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

from pydantic import model_validator

from ...formats.forms import OPEN, Angles, Circuit, Haar, HaarSize, Qubits, Seed, Shots, check_angles, usual_qubits
from ...formats.protocol import Shape
from ...models import Model
from ...runtime.documents import Document
from ..values import ValueType, Wires
from .roll import FormOp


class GateParams(Document):
    fused: Literal[True] | None = None
    """Set by lowering: its gates run in one pass with the next op's."""


def _gated(value: ValueType, wires: Wires, fused: bool | None, shots: int | None = None) -> ValueType:
    def circuit(shape: Shape) -> Circuit:
        qubits = wires.n_qubits or usual_qubits(shape)
        seed = (wires.seed or 0) if shots else None
        gates = {"angles": wires.angles, "entangled": wires.entangled, "shots": shots, "seed": seed}
        return Circuit.model_validate({"n_qubits": qubits, "parts": (OPEN,), **gates})

    if fused or not (wires.waiting or shots):
        return replace(value, wires=wires)
    return replace(value.grown(circuit), wires=replace(wires, angles=None, entangled=False))


class RotateParams(GateParams):
    n_qubits: Qubits | None = None
    angles: Angles | None = None
    haar: HaarSize | None = None
    """In place of gates: a random orthogonal matrix of this size, from `seed`."""
    seed: Seed | None = None

    @model_validator(mode="after")
    def _one_rotation(self) -> Self:
        check_angles(self.angles, self.n_qubits)
        if self.haar and (self.n_qubits or self.angles is not None or self.fused):
            raise ValueError("ROTATE takes either `haar`, or `angles` and `n_qubits`")
        return self


class Rotate(FormOp):
    op: Literal["ROTATE"] = "ROTATE"
    params: RotateParams = RotateParams()

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        value, params = inputs[0], self.params
        if size := params.haar:
            return value.grown(lambda shape: Haar(size=size, seed=params.seed or 0, parts=(OPEN,)))
        angles = math.pi / 2 if params.angles is None else params.angles
        qubits = len(angles) if isinstance(angles, tuple) else params.n_qubits
        return _gated(value, replace(value.wires, n_qubits=qubits, angles=angles), params.fused)


class EntangleParams(GateParams):
    n_qubits: Qubits | None = None


class Entangle(FormOp):
    op: Literal["ENTANGLE"] = "ENTANGLE"
    params: EntangleParams = EntangleParams()

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        wires = inputs[0].wires
        qubits = wires.n_qubits if wires.waiting else self.params.n_qubits or wires.n_qubits
        return _gated(inputs[0], replace(wires, n_qubits=qubits, entangled=True), self.params.fused)


class MeasureParams(Document):
    shots: Shots | None = None
    seed: Seed | None = None


class Measure(FormOp):
    op: Literal["MEASURE"] = "MEASURE"
    params: MeasureParams = MeasureParams()

    def result(self, inputs: Sequence[ValueType], model: Model) -> ValueType:
        wires = inputs[0].wires
        seeded = wires if self.params.seed is None else replace(wires, seed=self.params.seed)
        return _gated(inputs[0], seeded, None, self.params.shots or wires.shots)
