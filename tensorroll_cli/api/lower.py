"""From ops to a program."""

from pathlib import Path

from ..backends import backend_spec, settled
from ..backends.protocol import Settings
from ..ir.lowering import lower_ir, target_of_ir
from ..ir.ops import Ir
from ..ir.program import Program
from ..ir.qir import with_qir
from .inputs import AnyModel, open_model


def lower(ir: Ir | str | Path, backend: str = "auto", model: AnyModel | None = None) -> Program:
    """Places ops on a back end and fixes every offset in the artifact."""
    backend_spec(backend := settled(backend, Settings()))
    ir = ir if isinstance(ir, Ir) else Ir.read(ir)
    return with_qir(lower_ir(ir, target_of_ir(ir, open_model(model, ir.source)), backend))
