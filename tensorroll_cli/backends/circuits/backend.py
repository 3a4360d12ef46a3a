"""A back end whose gates run on a simulator, block by block. All that is classical is cpu's."""

import statistics
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np
import xxhash

from ...formats.arrays import Doubles, Floats
from ...formats.forms.seeded import words
from ...formats.kernels import Gates
from ...runtime.errors import InputError, TensorRollError, UnavailableError
from ...runtime.observer import note
from ...runtime.parallel import usable_cores
from ...runtime.sizes import show_duration
from .. import backend_spec
from ..cpu import CpuBackend
from ..protocol import Settings
from .toolchain import Toolchain
from .trace import TracedCircuit, largest_difference, replayed, spelt_out, trial_block
from .workers import Workers

_LONG_ENOUGH_SECONDS = 0.05


def _states(blocks: Floats) -> tuple[Doubles, Doubles]:
    """The norms, and a unit state for each block that is not all zeros: zeros are no state, and stay zeros."""
    wide = blocks.astype(np.float64)
    norms = np.linalg.norm(wide, axis=1)
    if not np.isfinite(norms).all():
        raise InputError("a block with NaN or infinity is no state; preserve its tensor")
    return norms, wide[norms > 0] / norms[norms > 0, None]


def _scaled(amplitudes: Doubles | list[Doubles], norms: Doubles, size: int) -> Floats:
    blocks = np.zeros((len(norms), size), np.float32)
    blocks[norms > 0] = np.reshape(amplitudes, (-1, size)) * norms[norms > 0, None]
    return blocks


def block_seeds(blocks: Floats, seed: int) -> list[int]:
    """From the place and the values, so that neither equal blocks nor two tensors' first blocks share one.

    They are far apart, since Q# counts on from a seed, and never 0, which CUDA-Q takes for no seed.
    """
    places = words(seed, len(blocks)).tolist()
    return [
        xxhash.xxh3_64_intdigest(block.tobytes(), place) >> 2 | 1 for block, place in zip(blocks, places, strict=True)
    ]


class SimulatorBackend(CpuBackend):
    def __init__(self, toolchain: type[Toolchain], settings: Settings) -> None:
        """Runs a two-qubit circuit, so one that opens does work."""
        super().__init__()
        if not toolchain.installed():
            remedy = f"run `pip install {toolchain.package}`"
            raise UnavailableError(f"the {toolchain.package} package is not installed; {remedy}", "not-installed")
        self.name, self._time_limit = toolchain.name, settings.time_limit
        simulator = settings.simulator or backend_spec(self.name).simulators[0]
        processes = 1 if toolchain.on_gpu(simulator) else settings.threads or usable_cores()
        self.workers = Workers(toolchain, simulator, processes)
        ((self.device, self.tolerance),) = self.workers.call("describe", [()])
        self.simulated: list[int] = []
        """How many blocks each call has sent to the simulator."""
        blocks = trial_block(2)
        gates = Gates(2, (0.4, 1.3), entangled=True)
        try:
            self._compare(self.apply_gates(blocks, gates), replayed(blocks, spelt_out(gates)), "the gate trace")
        except TensorRollError as error:
            raise UnavailableError(f"a two-qubit circuit went wrong: {error}", "wrong-result") from error
        self.simulated.clear()

    def apply_gates(self, blocks: Floats, gates: Gates) -> Floats:
        """The butterfly costs next to nothing beside a simulator, so every block is compared with it."""
        norms, states = _states(blocks)
        result = _scaled(self.workers.call("amplitudes", [(state, gates) for state in states]), norms, blocks.shape[1])
        self.simulated.append(len(states))
        self._compare(result, super().apply_gates(blocks, gates), "the butterfly")
        return result

    def sample_gates(self, blocks: Floats, gates: Gates, shots: int, seed: int) -> Floats:
        """Measurements give no signs, so those come from the butterfly."""
        norms, states = _states(blocks)
        seeds = block_seeds(blocks[norms > 0], seed)
        calls = [(state, gates, shots, block_seed) for state, block_seed in zip(states, seeds, strict=True)]
        counts = self.workers.call("counts", calls)
        self.simulated.append(len(states))
        magnitudes = _scaled(np.sqrt(np.array(counts) / shots), norms, blocks.shape[1])
        return np.copysign(magnitudes, super().apply_gates(blocks, gates))

    def qir(self, circuits: Sequence[TracedCircuit]) -> list[str]:
        return self.workers.call("qir", [(circuit.arguments,) for circuit in circuits])

    def check_time(self, circuits: Sequence[TracedCircuit], ways_out: str, passes: int = 1) -> None:
        """Times a few blocks of each size, and says what all will take or refuses."""
        blocks = Counter[tuple[int, int | None]]()
        for circuit in circuits:
            blocks[circuit.n_qubits, circuit.shots] += circuit.blocks
        processes = min(self.workers.count, usable_cores(), blocks.total())
        seconds = passes * sum(count * self._block_seconds(*kind) for kind, count in blocks.items()) / processes
        block_noun = "blocks" if blocks.total() > 1 else "block"
        process_noun = "processes" if processes > 1 else "process"
        estimate = (
            f"{blocks.total():,} {block_noun} will take about {show_duration(seconds)} "
            f"in {processes} {process_noun} of {self.device}"
        )
        if seconds > self._time_limit:
            raise InputError(f"{estimate}, and --time-limit is {self._time_limit:g} s; raise it, or {ways_out}")
        note(estimate)

    def _block_seconds(self, qubits: int, shots: int | None) -> float:
        gates = Gates(qubits, (1.0,) * qubits, entangled=True)
        _, (state,) = _states(trial_block(qubits))

        def timed(tried: int) -> float:
            started = time.perf_counter()
            if shots:
                self.workers.call("counts", [(state, gates, tried, 1)])
            else:
                self.workers.call("amplitudes", [(state, gates)])
            return time.perf_counter() - started

        def usual(tried: int) -> float:
            return statistics.median(timed(tried) for _ in range(3))

        tried = 1
        fixed = seconds = usual(tried)  # The first call compiles, and any may stall.
        while shots and tried < shots and seconds < 4 * fixed + _LONG_ENOUGH_SECONDS:
            tried = min(4 * tried, shots)
            seconds = usual(tried)
        return fixed + (seconds - fixed) * ((shots or 1) - 1) / max(tried - 1, 1)

    def _compare(self, result: Floats, expected: Floats | Doubles, reference: str) -> None:
        difference = largest_difference(result, expected)
        if difference > self.tolerance:
            raise TensorRollError(
                f"{self.device} differs from {reference} by {difference:.2g}, more than {self.tolerance:g}; "
                "reinstall it, or use --backend cpu"
            )
