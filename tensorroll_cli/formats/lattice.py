"""An IQ format's codewords, from the `gguf` package, laid out as `Lattice` in kernels/lattice.h."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

_HALVES, _MOST_MERGES, _SLOT = 81, 96, 8
_LATTICE = np.dtype(
    [
        ("numbers", "<f4", _HALVES**2),
        ("codewords", "<u4", 2048),
        ("counts", "<u4", 2),
        ("merges", "<u2", (_MOST_MERGES, 4)),
        ("bundles", "<u2", (320, 4)),
    ]
)


def _merged(goes_with: NDArray[np.float32]) -> list[list[int]]:
    """Greedily replaces three first halves that go with the same second halves by one slot."""
    merges = []
    for slot in range(_HALVES, _HALVES + _MOST_MERGES):
        crowded = goes_with * (goes_with.sum(1, keepdims=True) > 3)
        shared = crowded.T @ crowded
        np.fill_diagonal(shared, 0)
        three = list(divmod(int(shared.argmax()), len(shared)))
        others = crowded[crowded[:, three].all(1)].sum(0)
        others[three] = 0
        if others.max() < 2:
            break
        three.append(int(others.argmax()))
        seconds = crowded[:, three].all(1)
        goes_with[np.ix_(seconds, three)], goes_with[seconds, slot] = 0, 1
        merges.append([slot, *three])
    return merges


@cache
def lattice_of(name: str) -> NDArray[np.uint32]:
    from gguf import quants  # It is slow to import.

    kind = getattr(quants, name)
    kind.init_grid()
    digits = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
    base = len(kind.grid_map)
    count, width = digits.shape
    places = digits @ base ** np.arange(width)
    goes_with = np.zeros((_HALVES, _HALVES + _MOST_MERGES), np.float32)
    goes_with[np.divmod(places, base ** (width // 2))] = 1
    merges = _merged(goes_with)
    bundles = list[list[int]]()
    for second, firsts in enumerate(map(np.flatnonzero, goes_with)):
        bundles += ([second, *three] for three in np.resize(firsts, (-(-len(firsts) // 3), 3)))

    lattice = np.zeros(1, _LATTICE)
    lattice["numbers"][0, places] = np.arange(count)
    lattice["codewords"][0, :count] = digits @ 16 ** np.arange(width)
    lattice["counts"] = len(merges), len(bundles)
    lattice["merges"][0, : len(merges)] = np.multiply(merges, _SLOT)
    lattice["bundles"][0, : len(bundles)] = np.multiply(bundles, _SLOT)
    return lattice.view(np.uint32)
