"""QIR for a program's circuits, where the toolchain is there to write it."""

import json

from ..backends import backend_spec, open_backend
from ..backends.circuits.backend import SimulatorBackend
from ..backends.circuits.trace import TRACE, GateTrace
from ..backends.protocol import Settings
from ..runtime.errors import TensorRollError
from ..runtime.observer import note
from .program import Program


def with_qir(program: Program) -> Program:
    manifest = program.manifest
    if not backend_spec(manifest.backend).simulators or manifest.backend not in manifest.placement:
        return program
    circuits = GateTrace.model_validate(json.loads(program.sources[TRACE])).circuits
    try:
        backend = open_backend(manifest.backend, Settings(threads=1))
        assert isinstance(backend, SimulatorBackend)
        texts = {f"circuit-{index}.ll": text for index, text in enumerate(backend.qir(circuits))}
    except TensorRollError as error:
        note(f"no QIR is written, as {str(error).partition('; ')[0]}")
        return program
    # No op runs them.
    listed = manifest.model_copy(update={"sources": manifest.sources | dict.fromkeys(texts, ())})
    return Program(listed, program.header, program.sources | texts)
