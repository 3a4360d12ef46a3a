"""How much a tensor's relative error is taken to matter when nothing is known of its inputs."""

from ..targets.model import Role, Slot


def sensitivity(slot: Slot, layers: int, tied: bool) -> float:
    """A matrix inside a layer counts 1. The head's error reaches the logits undiluted, so it grows with depth."""
    if slot.role == Role.HEAD or (slot.role == Role.EMBEDDING and tied):
        return 2.0 * layers
    return 1.0
