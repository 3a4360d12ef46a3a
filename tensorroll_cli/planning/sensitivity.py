"""How much a tensor's relative error is taken to matter when no statistics say.

They are round numbers, read off the statistics of distilgpt2 and SmolLM2-360M. The benchmarks use other models.
A role that is not listed counts 1.
"""

from ..models.parameters import (
    ATTENTION_OUT,
    DOWN,
    EMBEDDING,
    GATE,
    HEAD,
    KEY,
    LAYER_EMBEDDING,
    QKV,
    QUERY,
    UP,
    VALUE,
    Parameter,
)

_BY_ROLE = {
    QUERY: 0.6,
    KEY: 0.8,
    VALUE: 1.5,
    QKV: 1.5,
    ATTENTION_OUT: 0.5,
    GATE: 1.0,
    UP: 1.5,
    DOWN: 1.5,
    EMBEDDING: 4.0,
    LAYER_EMBEDDING: 4.0,
}


def sensitivity(parameter: Parameter, layers: int, tied: bool) -> float:
    # The head's error reaches the logits undiluted, while each layer adds only its share of the hidden state.
    if parameter.role == HEAD or (parameter.role == EMBEDDING and tied):
        return 4.0 * layers
    # A layer's experts together do what one matrix does in a dense model.
    weight = _BY_ROLE.get(parameter.role, 1.0) / (parameter.expert.of if parameter.expert else 1)
    # Early feed-forward outputs set up the few very large activations, and the last ones take them down again.
    if parameter.role == DOWN and parameter.layer is not None and parameter.layer <= layers // 8:
        return 3 * weight
    if parameter.role in (GATE, UP, DOWN) and parameter.layer == layers - 1:
        return 4 * weight
    return weight
