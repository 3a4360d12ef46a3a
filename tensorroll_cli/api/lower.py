"""From ops to a program."""

from pathlib import Path

from ..backends import backend_name
from ..backends.protocol import Settings
from ..ir.lowering import lower_ir, target_of_ir
from ..ir.ops import Ir
from ..ir.program import Program
from ..ir.qir import with_qir
from ..ir.work import backend_for
from .inputs import AnyModel, open_model


def lower(ir: Ir | str | Path, backend: str = "auto", model: AnyModel | None = None) -> Program:
    """Places ops on a back end and fixes every offset in the artifact."""
    backend, ir = backend_name(backend), ir if isinstance(ir, Ir) else Ir.read(ir)
    target = target_of_ir(ir, open_model(model, ir.source))
    return with_qir(lower_ir(ir, target, backend_for(ir, target.model, backend, Settings())))
