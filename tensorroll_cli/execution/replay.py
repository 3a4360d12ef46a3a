"""Replays sampled blocks of a container through a back end's gates."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..backends.circuits.backend import SimulatorBackend
from ..backends.circuits.trace import TOLERANCE, TracedCircuit, largest_difference, replayed, spelt_out
from ..backends.cpu import CpuBackend
from ..backends.protocol import Backend
from ..formats.arrays import Floats
from ..formats.forms import Circuit, StorageForm, circuits_in
from ..formats.forms.decoding import decoded, sections
from ..formats.forms.transforms import gates_of
from ..formats.kernels import Blocks, Gates
from ..formats.protocol import Shape
from ..runtime.documents import Document
from ..runtime.errors import InputError, TensorRollError
from ..sources.tensor import Tensor
from ..sources.windows import shape_of
from ..targets.artifact import Artifact

USUAL_BLOCKS = 16
_NOTHING_TO_REPLAY = "it holds no circuit to replay; check it without --blocks and --backend, or make it with "
_NOTHING_TO_REPLAY += "--quantum-policy force"


class Replay(Document):
    backend: str
    device: str
    blocks: int
    tolerance: float
    largest_difference: float | None = None
    """Of any amplitude from the butterfly's or the gate trace's, through the inverse circuit and forward again."""


def _stored(form: StorageForm, shape: Shape, data: Blocks) -> Iterator[Callable[[], Floats]]:
    """In the order of `circuits_in`: a function that decodes each circuit's blocks."""
    _, parts = sections(form, shape, data)
    if isinstance(form, Circuit):
        yield partial(decoded, *parts[0], CpuBackend())
    for part in parts:
        yield from _stored(*part)


class _StoredCircuit(NamedTuple):
    data: Tensor
    form: StorageForm
    shape: Shape
    position: int
    """Among the circuits in that form."""
    circuit: Circuit
    blocks: int

    def decoded_blocks(self) -> Floats:
        decoders = list(_stored(self.form, self.shape, self.data.raw().read(range(1))[0]))
        return decoders[self.position]().reshape(-1, 1 << self.circuit.n_qubits)


def _stored_circuits(artifact: Artifact) -> list[_StoredCircuit]:
    """Each once, however many tensors share its bytes. Only a file of ours has parts in forms."""
    tensors = artifact.restorables() if artifact.ours else []
    forms = {
        part.data: (part.form, shape_of(part.slices, tensor.shape))
        for tensor in tensors
        for part in tensor.parts
        if part.form
    }
    return [
        _StoredCircuit(data, form, shape, position, circuit, blocks)
        for data, (form, shape) in forms.items()
        for position, (circuit, blocks) in enumerate(circuits_in(form, shape))
    ]


def _sample(artifact: Artifact, count: int) -> dict[Gates, Floats]:
    """The same blocks each time. A block of all zeros is no state, so a spare one takes its place."""
    circuits = _stored_circuits(artifact)
    random = np.random.default_rng(0)
    ends = np.cumsum([0, *(stored.blocks for stored in circuits)])
    picks = np.sort(random.choice(ends[-1], min(count, ends[-1]), replace=False))
    shares = np.diff(np.searchsorted(picks, ends))
    drawn: list[tuple[Gates, Floats]] = []
    spare: list[tuple[Gates, Floats]] = []
    for index in np.argsort(-shares, kind="stable"):
        if not shares[index] and len(drawn) + len(spare) >= count:
            break
        blocks = circuits[index].decoded_blocks()
        rows = random.permutation(np.flatnonzero(blocks.any(axis=1)))[:count]
        states = [(gates_of(circuits[index].circuit), block) for block in blocks[rows]]
        drawn += states[: shares[index]]
        spare += states[shares[index] :][: max(count - len(spare), 0)]
    taken = defaultdict(list)
    for gates, block in (drawn + spare)[:count]:
        taken[gates].append(block)
    return {gates: np.array(blocks) for gates, blocks in taken.items()}


def replay(artifact: Artifact, backend: Backend, count: int) -> tuple[Replay, list[str]]:
    """What was done, and any problems."""
    sample = _sample(artifact, count)
    if not sample:
        raise InputError(f"{artifact.path}: {_NOTHING_TO_REPLAY}")
    tolerance = TOLERANCE
    if isinstance(backend, SimulatorBackend):
        circuits = [TracedCircuit.of(gates, None, len(blocks)) for gates, blocks in sample.items()]
        backend.check_time(circuits, "ask for fewer --blocks", passes=2)
        tolerance = backend.tolerance
    done = Replay(
        backend=backend.name, device=backend.device, blocks=sum(map(len, sample.values())), tolerance=tolerance
    )
    differences = []

    def compared(blocks: Floats, gates: Gates) -> Floats:
        result = backend.apply_gates(blocks, gates)
        for expected in (CpuBackend().apply_gates(blocks, gates), replayed(blocks, spelt_out(gates))):
            differences.append(largest_difference(result, expected))
        if max(differences) > tolerance:
            raise TensorRollError(f"{backend.device} and the gate trace differ by {max(differences):.2g}")
        return result

    try:
        for gates, blocks in sample.items():
            compared(compared(blocks, replace(gates, inverse=True)), gates)
    except TensorRollError as error:
        return done, [f"its blocks do not replay: {error}"]
    return done.model_copy(update={"largest_difference": max(differences)}), []
