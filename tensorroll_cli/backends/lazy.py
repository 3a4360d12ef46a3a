"""A back end that can be sent to a cluster's worker, which opens its own."""

from collections.abc import Sequence
from threading import Lock

import numpy as np
from numpy.typing import NDArray

from ..formats.hessian import Importance
from ..formats.protocol import RowFormat
from ..sources.tensor import Values
from . import open_backend, settled
from .protocol import Backend, Settings, Work

_opening = Lock()


class LazyBackend:
    def __init__(self, name: str, settings: Settings, work: Work | None = None) -> None:
        """For the name `auto`, the back end is chosen to suit `work`."""
        self._name, self._settings, self._work = name, settings, work
        self.backend: Backend | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return LazyBackend, (self._name, self._settings, self._work)

    @property
    def opened(self) -> Backend:
        with _opening:
            self.backend = self.backend or open_backend(settled(self._name, self._settings, self._work), self._settings)
        return self.backend

    def __call__(self) -> Backend:
        return self.opened

    def losses(
        self, values: Values, formats: Sequence[RowFormat], importance: Importance = None
    ) -> list[NDArray[np.float64]]:
        """Those that the kernels take as they are go together, so that a GPU is sent the values once."""
        direct = [format for format in formats if format.direct]
        by_format = dict(zip(direct, self.opened.losses(values, direct, importance), strict=True))
        return [
            by_format[format] if format.direct else format.encode(self.opened, values, format.usable(importance)).losses
            for format in formats
        ]
