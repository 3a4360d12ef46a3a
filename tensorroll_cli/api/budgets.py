"""What a budget comes to for one model: some need its shapes to become a size."""

from ..calibration import require_extra
from ..planning.budget import Budget, SizedBudget
from ..runtime.errors import InputError
from ..runtime.observer import warn
from ..targets import preset_bytes
from ..targets.target import Target


def sized(budget: Budget, target: Target) -> Budget:
    """Also refuses one that cannot be worked out for this target, or on this host."""
    if budget.preset:
        return SizedBudget.of(budget, preset_bytes(target, budget.preset))
    if budget.memory is not None:
        beside = target.overhead(budget.context)
        if not beside:
            raise InputError(f"--fit counts llama.cpp's memory, which does not run a {target.noun}; give --size")
        if beside.trained and beside.context > beside.trained:
            warn(f"--context {beside.context} is more than the {beside.trained} tokens that the model was trained on")
        return SizedBudget.of(budget, budget.memory - beside.bytes, beside)
    if budget.kl:
        if not target.model.is_language_model:
            raise InputError(f"{budget}: only a causal language model has a KL divergence; give --size or --bits")
        if target.model.runs_in_transformers:
            require_extra()
    return budget
