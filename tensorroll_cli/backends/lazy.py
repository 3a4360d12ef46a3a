"""A back end that can be sent to a cluster's worker, which opens its own."""

from threading import Lock

import numpy as np
from numpy.typing import NDArray

from ..formats.hessian import Importance
from ..formats.protocol import RowFormat
from ..sources.tensor import Values
from . import open_backend, settled
from .protocol import Backend, Settings

_opening = Lock()


class LazyBackend:
    def __init__(self, name: str, settings: Settings) -> None:
        self._name, self._settings = name, settings
        self.backend: Backend | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return LazyBackend, (self._name, self._settings)

    @property
    def opened(self) -> Backend:
        with _opening:
            self.backend = self.backend or open_backend(settled(self._name, self._settings), self._settings)
        return self.backend

    def __call__(self) -> Backend:
        return self.opened

    def losses(self, values: Values, format: RowFormat, importance: Importance = None) -> NDArray[np.float64]:
        return format.losses(self.opened, values, importance)
