"""From the formats that the solver picked to a plan that says why, and to the warnings about them."""

from collections import Counter
from collections.abc import Mapping

from ..models.parameters import Parameter
from ..runtime.observer import warn
from ..runtime.sizes import show_size
from ..sources.scan import Scan
from ..statistics import Statistics
from .document import Candidate, Plan, TensorPlan
from .losses import Losses
from .offer import Offer
from .policy import FEW_BITS, is_very_narrow
from .protocol import Solution
from .solver import marginal_value


def explained_plan(
    offer: Offer, solution: Solution, losses: Mapping[str, Losses], scans: Mapping[str, Scan], statistics: Statistics
) -> Plan:
    price = marginal_value(solution.items, solution.picks)
    picked_groups = zip(offer.groups, solution.picks, strict=True)
    picks = {parameter.source.name: pick for group, pick in picked_groups for parameter in group}
    tensors = {}
    for parameter in offer.kept:
        name = parameter.source.name
        tensors[name] = _entry(offer, parameter, losses[name], picks[name], price, scans[name])
    for copy in offer.merged:
        name = copy.source.name
        tensors[name] = TensorPlan.merged_into(copy.twin, shape=copy.source.shape, scan=scans[name])
    _warn_of_choices(offer, picks, bool(statistics.files.paths))
    cause = "no larger format fits in the rest" if price else "no format on offer would lose less"
    solution.warn_if_short(offer.budget, cause)
    return solution.plan(offer.budget, offer.target, statistics, tensors, offer.weights)


def _entry(offer: Offer, parameter: Parameter, losses: Losses, pick: int, price: float, scanned: Scan) -> TensorPlan:
    """`price` is the loss that a byte is worth, which ranks the runners-up."""
    source = parameter.source
    candidates = [
        Candidate(format=format.name, bytes=offer.bytes_of(parameter, format), loss=losses.by_format[format])
        for format in offer.formats(parameter)
    ]
    best, others = candidates[pick], candidates[:pick] + candidates[pick + 1 :]
    runner_up = min(others, key=lambda candidate: candidate.loss + price * candidate.bytes, default=None)
    why = offer.allowed[source.name].why
    why = why or (_comparison(best, runner_up) if runner_up else "the only format that its rows and values allow")
    if runner_up and offer.target.together(parameter):
        why = f"chosen with the tensors that it is stored or run with; alone, {why}"
    is_copied = best.format == source.dtype or not source.numeric
    return TensorPlan(
        decision="PRESERVE" if is_copied else "QUANTIZE",
        format=None if is_copied else best.format,
        guide=losses.reference,
        note=losses.note,
        why=why,
        runner_up=runner_up.format if runner_up else None,
        shape=source.shape,
        dtype=source.dtype,
        bytes=best.bytes,
        loss=best.loss,
        candidates=tuple(candidates) if source.numeric else (),
        scan=scanned,
    )


def _comparison(best: Candidate, second: Candidate) -> str:
    loss = f"{second.loss / best.loss:.3g}x the loss" if best.loss else "some loss" if second.loss else "no loss either"
    if second.bytes > best.bytes:
        return f"{second.format} has {loss} for {show_size(second.bytes - best.bytes)} more, better spent elsewhere"
    if second.bytes < best.bytes:
        return f"{second.format} has {loss} and saves only {show_size(best.bytes - second.bytes)}"
    return f"{second.format} has {loss} at the same size"


def _warn_of_choices(offer: Offer, picks: Mapping[str, int], has_statistics: bool) -> None:
    substitutions = Counter(
        (allowed.formats[picks[name]], allowed.instead_of, allowed.why)
        for name, allowed in offer.allowed.items()
        if allowed.instead_of
    )
    for (format, wanted, refusal), count in substitutions.items():
        warn(f"{format} instead of {wanted} in {count} of the tensors: {refusal}")
    formats = [offer.formats(parameter)[picks[parameter.source.name]] for parameter in offer.kept]
    caveats = [*map(offer.target.caveat, offer.kept, formats), offer.target.padding_note]
    for caveat in filter(None, dict.fromkeys(caveats)):
        warn(caveat)
    very_narrow = sum(map(is_very_narrow, formats))
    if very_narrow and not has_statistics:
        warn(
            f"{offer.budget} leaves {very_narrow} of the tensors under {FEW_BITS} bits a weight, where a model is "
            "seldom usable without statistics; add --calibrate or --stats"
        )
