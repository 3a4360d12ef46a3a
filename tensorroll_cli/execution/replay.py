"""Replays sampled blocks of a container through a back end's gates."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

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
    parts = sections(form, shape, data)[1]
    if isinstance(form, Circuit):
        yield partial(decoded, *parts[0], CpuBackend())
    for part in parts:
        yield from _stored(*part)


def _sample(artifact: Artifact, count: int) -> dict[Gates, Floats]:
    """The same blocks each time. Those of all zeros are no state, so spare ones take their places."""
    tensors = artifact.restorables() if artifact.target.holds_trees else []
    parts = {p.data: (p.form, shape_of(p.slices, one.shape)) for one in tensors for p in one.parts if p.form}
    found = [(data, at, *one) for data, part in parts.items() for at, one in enumerate(circuits_in(*part))]
    random, ends = np.random.default_rng(0), np.cumsum([0, *(blocks for *_, blocks in found)])
    picks = np.sort(random.choice(ends[-1], min(count, ends[-1]), replace=False))
    shares = np.diff(np.searchsorted(picks, ends))
    drawn, spare = list[tuple[Gates, Floats]](), list[tuple[Gates, Floats]]()
    for index in np.argsort(-shares, kind="stable"):
        if not shares[index] and len(drawn) + len(spare) >= count:
            break
        data, at, circuit, _ = found[index]
        decode = list(_stored(*parts[data], data.raw().read(range(1))[0]))[at]
        blocks = decode().reshape(-1, 1 << circuit.n_qubits)
        rows = random.permutation(np.flatnonzero(blocks.any(axis=1)))[:count]
        states = [(gates_of(circuit), block) for block in blocks[rows]]
        drawn += states[: shares[index]]
        spare += states[shares[index] :][: max(count - len(spare), 0)]
    taken = defaultdict(list)
    for gates, block in (drawn + spare)[:count]:
        taken[gates].append(block)
    return {gates: np.array(blocks) for gates, blocks in taken.items()}


def replay(artifact: Artifact, backend: Backend, count: int) -> tuple[Replay, list[str]]:
    """What was done, and any problems."""
    if not (sample := _sample(artifact, count)):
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
        found = backend.apply_gates(blocks, gates)
        for expected in (CpuBackend().apply_gates(blocks, gates), replayed(blocks, spelt_out(gates))):
            differences.append(largest_difference(found, expected))
        if max(differences) > tolerance:
            raise TensorRollError(f"{backend.device} and the gate trace differ by {max(differences):.2g}")
        return found

    try:
        for gates, blocks in sample.items():
            compared(compared(blocks, replace(gates, inverse=True)), gates)
    except TensorRollError as error:
        return done, [f"its blocks do not replay: {error}"]
    return done.model_copy(update={"largest_difference": max(differences)}), []
