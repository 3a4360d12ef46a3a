"""Changes to JSON that leave it JSON. Changing bytes alone rarely gets past the syntax."""

import copy
import json
import random
from collections.abc import Iterator
from typing import Any

ODD_VALUES: list[Any] = [
    *(None, True, False, [], {}, [[]], [0], [0, 0], [1] * 65, [1 << 20] * 2, [[0, 1]], [None]),
    *(-1, 0, 1, 2, 3, 12, 32, 255, 256, 1 << 31, 1 << 39, 1 << 63, 10**400, -(10**400), 10**4000),
    *(0.5, 1.0, 1e-320, 1e308, float("inf"), float("nan")),
    *("", " ", "\0", "\ud800", "../x", "x" * 300, "F32", "U8", "F4", "Q4_K", "TCQ8", "INT2:1x1x1", "FP8:999999999"),
]


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Of a long run, such as a vocabulary, only the first few."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys if len(keys) < 100 else keys[:4]:
        yield value, key
        yield from _places(value[key])


def mutated(data: bytes, donor: bytes, chance: random.Random) -> bytes:
    """Raises ValueError unless both are JSON with something in it."""
    document = json.loads(data)
    places, given = list(_places(document)), list(_places(json.loads(donor)))
    if not places or not given:
        raise ValueError("nothing to change")
    for _ in range(chance.choice((1, 1, 2, 3))):
        (parent, key), (other, other_key) = chance.choice(places), chance.choice(given)
        if key not in (parent if isinstance(parent, dict) else range(len(parent))):
            continue
        alike = [one[name] for one, name in given if name == key]
        match chance.randrange(7):
            case 0:
                del parent[key]
            case 1 if isinstance(parent, list):
                parent.insert(key, copy.deepcopy(parent[key]))
            case 1:
                parent[chance.choice([str(other_key), "\ud800", ""])] = copy.deepcopy(other[other_key])
            case 2 | 3 if alike:
                parent[key] = copy.deepcopy(chance.choice(alike))
            case _:
                fitting = [odd for odd in ODD_VALUES if type(odd) is type(parent[key])]
                parent[key] = copy.deepcopy(chance.choice(chance.choice([fitting or ODD_VALUES, ODD_VALUES])))
    return json.dumps(document).encode()
