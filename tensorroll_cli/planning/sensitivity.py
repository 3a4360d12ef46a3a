"""How much a tensor's relative error is taken to matter when no statistics say.

These are round numbers for what the statistics of small transformers have in common, fitted to none of them.
"""

from ..targets.model import Parameter, Role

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


def sensitivity(parameter: Parameter, layers: int, tied: bool) -> float:
    # The head's error reaches the logits undiluted, while each layer adds only its share of the hidden state.
    if parameter.role == Role.HEAD or (parameter.role == Role.EMBEDDING and tied):
        return 4.0 * layers
    # A layer's experts together do what one matrix does in a dense model.
    weight = _BY_ROLE.get(parameter.role, 1.0) / (parameter.expert.of if parameter.expert else 1)
    # Early feed-forward outputs set up the few very large activations, and the last ones take them down again.
    if parameter.role == Role.DOWN and parameter.layer is not None and parameter.layer <= layers // 8:
        return 3 * weight
    if parameter.role in (Role.GATE, Role.UP, Role.DOWN) and parameter.layer == layers - 1:
        return 4 * weight
    return weight
