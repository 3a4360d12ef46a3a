"""From ops to a program."""

from pathlib import Path

from ..backends import backend_spec, settled
from ..backends.protocol import Settings
from ..ir.lowering import lower_ir
from ..ir.ops import Ir
from ..ir.program import Program
from ..ir.qir import with_qir
from .inputs import Model, open_checkpoint


def lower(ir: Ir | str | Path, backend: str = "auto", model: Model | None = None) -> Program:
    """Places ops on a back end and fixes every offset in the artifact."""
    backend_spec(backend := settled(backend, Settings()))
    ir = ir if isinstance(ir, Ir) else Ir.read(ir)
    return with_qir(lower_ir(ir, open_checkpoint(model, ir.source), backend))
