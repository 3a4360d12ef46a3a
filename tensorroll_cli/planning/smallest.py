"""The smallest file whose measured KL divergence is under a limit, from the planner's losses and a few measurements."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ..runtime.errors import TensorRollError
from ..runtime.sizes import show_size
from .budget import Budget, SizedBudget, TooSmallError
from .document import Plan

_TRIALS = 4
"""More are made only while none is under the limit."""
_AIM, _LAST_AIM = 0.95, 0.85
"""Of the limit. KL falls about 6% for each 1% of size, and a measurement lies a few percent off its prediction."""
_CLOSE, _RESOLUTION = 1.015, 1.002
"""Ratios of sizes."""
_FIRST_BITS = 5
"""Where to begin without statistics, as the losses then tell only how KL changes."""
_SLOPES = 0.5, 1.5
"""Of log KL against log loss. Two measurements that lie close together can suggest any."""


class _Trial(NamedTuple):
    plan: Plan
    kl: float


def _loss(plan: Plan) -> float:
    return math.fsum(entry.loss or 0 for entry in plan.tensors.values())


def _size(plan: Plan) -> int:
    return plan.bytes or 0


def smallest_plan(budget: Budget, planned: Callable[[Budget], Plan], measure: Callable[[Plan], float]) -> Plan:
    """`planned` solves from one measurement, and is quick. `measure` makes the file and scores it."""
    limit, largest, trials = budget.kl or 0, planned(budget), list[_Trial]()

    @cache
    def loss_at(size: int) -> float:
        try:
            return _loss(planned(SizedBudget.of(budget, size)))
        except TooSmallError:
            return math.inf

    def first_with(loss: float) -> Plan:
        low, high = _size(largest) // 64, 2 * _size(largest)
        while high > low * _RESOLUTION + 1:
            middle = round(math.sqrt(low * high + 1))
            low, high = (low, middle) if loss_at(middle) <= loss < math.inf else (middle, high)
        return planned(SizedBudget.of(budget, high))

    usual = loss_at((largest.weights or 0) * _FIRST_BITS // 8)
    plan = first_with(_AIM * limit if largest.estimated_kl is not None else min(usual, 1e30))
    while True:
        trials.append(_Trial(plan, measure(plan)))
        best = min((trial for trial in trials if trial.kl <= limit), key=lambda trial: _size(trial.plan), default=None)
        over = max((trial for trial in trials if trial.kl > limit), key=lambda trial: _size(trial.plan), default=None)
        if best:
            edge = max(_size(first_with(_loss_for(limit, trials))), _size(over.plan) if over else 0)
            plan = first_with(_loss_for(_AIM * limit, trials))
            between = _size(over.plan) < _size(plan) if over else True
            if len(trials) >= _TRIALS or _size(best.plan) <= _CLOSE * edge or not between:
                return _accepted(best)
            if _size(plan) >= _size(best.plan):
                return _accepted(best)
        elif over and _loss(over.plan) <= _loss(largest):
            raise TensorRollError(
                f"{budget}: even the best file on offer, of {show_size(_size(over.plan))}, has a KL of {over.kl:.3g}; "
                "give a higher limit, or allow wider formats"
            )
        elif over:
            aim = min(_AIM, _LAST_AIM ** (len(trials) + 2 - _TRIALS))
            plan = first_with(min(_loss_for(aim * limit, trials), aim * _loss(over.plan)))


def _loss_for(kl: float, trials: list[_Trial]) -> float:
    """Along the line, in logarithms, through the two measurements that are nearest to it."""
    points = [
        (math.log(trial.kl), math.log(loss))
        for trial in trials
        if 0 < trial.kl < math.inf and (loss := _loss(trial.plan))
    ]
    if not points:
        return _loss(trials[-1].plan) / 16
    (near_kl, near_loss), *others = sorted(points, key=lambda point: abs(point[0] - math.log(kl)))
    slope = (others[0][0] - near_kl) / (others[0][1] - near_loss) if others and others[0][1] != near_loss else 1
    return math.exp(near_loss + (math.log(kl) - near_kl) / min(max(slope, _SLOPES[0]), _SLOPES[1]))


def _accepted(trial: _Trial) -> Plan:
    return trial.plan.model_copy(update={"measured_kl": trial.kl})
