"""How much a tensor's relative error is taken to matter when no statistics say.

These are round numbers for what the statistics of small transformers have in common, fitted to none of them.
"""

from ..targets.model import Role, Slot

_BY_ROLE = {
    Role.QUERY: 0.6,
    Role.KEY: 0.8,
    Role.VALUE: 1.5,
    Role.QKV: 1.5,
    Role.ATTENTION_OUT: 0.5,
    Role.GATE: 1.0,
    Role.UP: 1.5,
    Role.DOWN: 1.5,
    Role.EMBEDDING: 4.0,
}


def sensitivity(slot: Slot, layers: int, tied: bool) -> float:
    # The head's error reaches the logits undiluted, while each layer adds only its share of the hidden state.
    if slot.role == Role.HEAD or (slot.role == Role.EMBEDDING and tied):
        return 4.0 * layers
    # A layer's experts together do what one matrix does in a dense model.
    weight = _BY_ROLE.get(slot.role, 1.0) / (slot.expert.of if slot.expert else 1)
    # Early feed-forward outputs set up the few very large activations, and the last ones take them down again.
    if slot.role == Role.DOWN and slot.layer is not None and slot.layer <= layers // 8:
        return 3 * weight
    if slot.role in (Role.GATE, Role.UP, Role.DOWN) and slot.layer == layers - 1:
        return 4 * weight
    return weight
