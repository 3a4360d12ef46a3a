"""What the planners of all targets do. One is made without reading any weight."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ..runtime.jobs import Resources
from ..runtime.needs import Needs
from .budget import Budget
from .document import Plan
from .importance import Importances


class Planner(ABC):
    @property
    @abstractmethod
    def least_weights(self) -> int:
        """That the artifact will hold, if all that may be tied is."""

    @abstractmethod
    def needs(self, importances: Importances, hessians: bool) -> Needs:
        """To plan for one budget and to run that plan. The Hessians may be yet to come."""

    @abstractmethod
    def check(self, budgets: Sequence[Budget], resources: Resources) -> None:
        """Refuses what planning would, before a calibration is spent on it."""

    @abstractmethod
    def measured(
        self, budgets: Sequence[Budget], importances: Importances, resources: Resources
    ) -> Callable[[Budget], Plan]:
        """What plans each of these, from one measurement. One that has no size stands for every size."""
