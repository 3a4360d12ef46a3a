"""All that a report says, whatever kind of thing it came from."""

import math
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ...execution.record import Planned, Record
from ...ir.program import ProgramManifest
from ..trees import Node

_NUMBER = re.compile(r"(?:^|\.)(\d{1,6})(?:\.|$)", re.ASCII)


class Place(NamedTuple):
    """`model.layers.3.mlp.experts.7.up.weight` is in the stack `model.layers`, of the kind `mlp.experts.*.up`."""

    stack: str
    layer: int | None
    kind: str


@dataclass(frozen=True)
class TensorFacts:
    node: Node
    format: str
    nominal_bits: float | None = None
    """Of its format, for when its size is not known."""

    @property
    def weights(self) -> int:
        return 0 if self.node.shape is None or self.node.decision == "MERGED" else math.prod(self.node.shape)

    @property
    def bits(self) -> float | None:
        return 8 * self.node.bytes / self.weights if self.weights and self.node.bytes is not None else self.nominal_bits

    @cached_property
    def place(self) -> Place:
        name = self.node.label.removesuffix(".weight")
        number = _NUMBER.search(name)
        if not number:
            return Place("", None, name)
        kind = _NUMBER.sub(".*.", name[number.end() :]).strip(".")
        return Place(name[: number.start()], int(number[1]), kind)


@dataclass(frozen=True)
class Facts:
    title: str
    kind: str
    source: str | None = None
    bytes: int | None = None
    tensors: Sequence[TensorFacts] = ()
    trees: bool = False
    """Whether it is, or is for, a roll container."""
    planned: Planned | None = None
    record: Record | None = None
    program: ProgramManifest | None = None
    notes: Sequence[str] = ()
    no_tensors: str = "It holds no tensors."
    no_losses: str = "Losses are measured by `plan`, and kept in the plan and in the record of a run that began there."
    no_run: str = "Nothing has run: only an artifact with its record, or a record, can tell."
    """These three say why that part of the report is missing, if it is."""

    @cached_property
    def weights(self) -> int:
        return sum(item.weights for item in self.tensors)

    @cached_property
    def loss(self) -> float:
        return min(sum(self.planned.losses.values()), sys.float_info.max) if self.planned else 0

    def loss_of(self, items: Iterable[TensorFacts]) -> float:
        return sum(self.planned.losses.get(item.node.label, 0) for item in items) if self.planned else 0

    @property
    def loss_name(self) -> str:
        return "estimated KL divergence" if self.planned and self.planned.estimates_kl else "weighted relative error"


def bytes_of(items: Iterable[TensorFacts]) -> int:
    return sum(item.node.bytes or 0 for item in items)


def mean_bits(items: Sequence[TensorFacts]) -> float | None:
    known = [(item.bits, item.weights or 1) for item in items if item.bits is not None]
    return sum(bits * weights for bits, weights in known) / sum(weights for _, weights in known) if known else None
