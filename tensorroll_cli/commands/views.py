"""How a target's plans and artifacts are shown: as a table with a format for each tensor, or as trees of decisions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from ..execution.record import FormatShare, format_shares
from ..formats.forms import family_names
from ..planning.document import Plan, TensorPlan
from ..runtime.sizes import show_size
from ..targets import holds_trees
from ..targets.artifact import Artifact, Restorable
from .terminal import table
from .trees import Node, container_nodes, plan_nodes, show_shape, total_lines, totals, tree_lines, whole_node


class Details(NamedTuple):
    """What `inspect` adds to the JSON document, and the lines that it prints below the summary."""

    document: dict[str, Any]
    lines: list[str]


class View(Protocol):
    has_trees: bool
    stored_unit: str
    """The word for what a record counts in each format."""

    def plan_shares(self, plan: Plan) -> dict[str, FormatShare]:
        """The plan's totals, for each format or each decision."""

    def plan_totals(self, plan: Plan) -> list[str]:
        """The same, as lines."""

    def plan_details(self, plan: Plan) -> Details: ...

    def artifact_details(self, artifact: Artifact, listing: Mapping[str, Any]) -> tuple[int, Details]:
        """Its number of weights, and its details. `listing` is what the artifact says of itself."""

    def artifact_tensors(self, artifact: Artifact) -> list[tuple[Node, str]]:
        """Each tensor, with the name of its format or formats."""


def view_of(target: str | None) -> View:
    return _TreeView() if holds_trees(target) else _FlatView()


def share_lines(shares: Mapping[str, FormatShare], unit: str = "tensor") -> list[str]:
    weights = sum(share.weights for share in shares.values()) or 1
    rows = [
        (
            f"  {name}",
            f"{share.tensors} {unit}{'s' if share.tensors != 1 else ' '}",
            show_size(share.bytes),
            f"{share.weights / weights:.1%} of weights",
        )
        for name, share in shares.items()
    ]
    return table(rows, "<>>>")


class _FlatView:
    has_trees = False
    stored_unit = "tensor"

    def plan_shares(self, plan: Plan) -> dict[str, FormatShare]:
        return format_shares(
            (entry.format or entry.dtype or entry.decision, math.prod(entry.shape or ()), entry.bytes)
            for entry in plan.tensors.values()
            if entry.bytes
        )

    def plan_totals(self, plan: Plan) -> list[str]:
        return share_lines(self.plan_shares(plan))

    def plan_details(self, plan: Plan) -> Details:
        titles = ("tensor", "shape", "decision", "format", "size", "loss", "runner-up", "why")
        planned = [_plan_row(name, entry) for name, entry in plan.tensors.items()]
        dropped = [(name, "", "dropped", "", "", "", "", why) for name, why in plan.dropped.items()]
        return Details({}, table([titles, *planned, *dropped], "<><<>><<"))

    def artifact_details(self, artifact: Artifact, listing: Mapping[str, Any]) -> tuple[int, Details]:
        tensors = artifact.stored_tensors()
        shares = format_shares((tensor.format, math.prod(tensor.shape), tensor.bytes) for tensor in tensors)
        lines = share_lines(shares)
        if metadata := listing.get("metadata"):
            lines += ["", *table([(key, _short(value)) for key, value in metadata.items()], "<<")]
        rows = [(tensor.name, tensor.format, show_shape(tensor.shape), show_size(tensor.bytes)) for tensor in tensors]
        lines += ["", *table([("tensor", "format", "shape", "size"), *rows], "<<>>")]
        return sum(share.weights for share in shares.values()), Details({}, lines)

    def artifact_tensors(self, artifact: Artifact) -> list[tuple[Node, str]]:
        return [
            (whole_node(tensor.name, tensor.format, tensor.shape, tensor.bytes), tensor.format)
            for tensor in artifact.stored_tensors()
        ]


def _short(value: object) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)[:72]


def _plan_row(name: str, entry: TensorPlan) -> tuple[str, ...]:
    format = entry.dtype
    if entry.decision == "QUANTIZE":
        bits = entry.cost_params.bits if entry.cost_params else None
        format = entry.format or (f"{bits} bits" if bits else None)
    choice = name, show_shape(entry.shape), entry.decision, format or ""
    if entry.edited:
        return *choice, "", "", "", "edited since it was planned"
    size = "" if entry.bytes is None else show_size(entry.bytes)
    loss = f"{entry.loss:.2e}" if entry.loss else ""
    return *choice, size, loss, entry.runner_up or "", "; ".join(filter(None, (entry.why, entry.note)))


class _TreeView:
    has_trees = True
    stored_unit = "part"

    def plan_shares(self, plan: Plan) -> dict[str, FormatShare]:
        return {
            decision: FormatShare(tensors=total["leaves"], weights=total["weights"], bytes=total["bytes"])
            for decision, total in totals(plan_nodes(plan)).items()
        }

    def plan_totals(self, plan: Plan) -> list[str]:
        return total_lines(plan_nodes(plan))

    def plan_details(self, plan: Plan) -> Details:
        nodes = plan_nodes(plan)
        return Details({"decisions": totals(nodes)}, tree_lines(nodes))

    def artifact_details(self, artifact: Artifact, listing: Mapping[str, Any]) -> tuple[int, Details]:
        nodes = container_nodes(artifact)
        decisions = totals(nodes)
        weights = sum(total["weights"] for decision, total in decisions.items() if decision != "MERGED")
        lines = total_lines(nodes)
        if carried := artifact.carried:
            size = show_size(sum(file.bytes for file in carried.values()))
            lines.append(f"  It carries {', '.join(carried)}, in {size}")
        return weights, Details({"decisions": decisions}, [*lines, "", *tree_lines(nodes)])

    def artifact_tensors(self, artifact: Artifact) -> list[tuple[Node, str]]:
        return [
            (node, "MERGED" if node.decision == "MERGED" else _format_families(tensor))
            for node, tensor in zip(container_nodes(artifact), artifact.restorables(), strict=True)
        ]


def _format_families(tensor: Restorable) -> str:
    names: set[str] = set()
    for part in tensor.parts:
        if part.form and part.form.form != "raw":
            names.update(family_names(part.form).split("+"))
        else:
            names.add(tensor.dtype)
    return "+".join(sorted(names))
