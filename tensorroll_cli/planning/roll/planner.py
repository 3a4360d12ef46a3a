"""Scan, measure, solve: from any checkpoint and budgets to a plan of trees for each."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence

from ...formats import FORMATS, format_named
from ...formats.codebook import LARGEST
from ...formats.kernels import Kernels
from ...runtime.errors import InputError, some
from ...runtime.jobs import Jobs, Resources
from ...runtime.memory import Footprint
from ...runtime.needs import Needs
from ...runtime.observer import note, warn
from ...runtime.parallel import largest
from ...runtime.sizes import show_size
from ...sources.scan import CHUNK_WEIGHTS, scan
from ...sources.tensor import Tensor
from ...sources.windows import Slices, bands, shape_of
from ...targets.target import TreeTarget
from ..budget import Budget
from ..document import Plan, TensorPlan
from ..footprints import bookkeeping_bytes
from ..importance import GuideFiles, GuideRef, Importances
from ..menu import is_copy_of_twin
from ..protocol import Planner
from ..request import PlanOptions
from ..solver import Cost, curve_of, solve
from .bands import Band, Measurer, Packed, band_footprint
from .search import Search, settings_for
from .survey import BAND_WEIGHTS, identity, why_exact
from .tree import of_bands

_EVEN_SHARE = 0.25
"""Of the loss without statistics, this much counts each tensor alike: a small one can matter as much as a large one."""
_ASKED, _CALIBRATED = "it was asked for", "quantized with statistics or an importance matrix"
_OPS_A_BAND, _PACKED_BYTES = 12, 48_000
_MANY_BANDS = 16
"""With more, a few convex candidates for each fill any budget closely."""


class RollPlanner(Planner):
    def __init__(
        self,
        target: TreeTarget,
        asked: PlanOptions,
        kernels: Callable[[], Kernels],
        without: frozenset[str] = frozenset(),
    ) -> None:
        """`without` switches decisions off, to measure what each is worth."""
        (checkpoint := target.model.checkpoint).refuse_quantized()
        self._target, self._checkpoint, self._kernels, self._without = target, checkpoint, kernels, without
        self._search, tensors = Search.of(asked, without), list(checkpoint.tensors.values())
        if not any(tensor.numeric for tensor in tensors):
            raise InputError(f"{checkpoint.source.model}: it has no F32, F16 or BF16 values to quantize")
        if (axis := asked.axis) is not None and not any(-len(one.shape) <= axis < len(one.shape) for one in tensors):
            raise InputError(f"--axis {axis}: no tensor has that axis; they are numbered from 0, or from -1 backwards")
        self._settings = settings_for(asked, tensors)

    @property
    def least_weights(self) -> int:
        """Any tensor may prove to be a copy of another of its shape, but as a rule only the largest does."""
        shapes = sorted((tensor.shape for tensor in self._checkpoint.tensors.values() if tensor.numeric), key=math.prod)
        return sum(map(math.prod, shapes[:-1] if shapes[-1] in shapes[:-1] else shapes))

    def needs(self, importances: Importances, hessians: bool) -> Needs:
        tensors = self._checkpoint.tensors.values()
        count = sum(len(bands(tensor.shape, BAND_WEIGHTS)) if tensor.numeric else 1 for tensor in tensors)
        chunks = sum(tensor.bytes // CHUNK_WEIGHTS // 2 + 1 for tensor in tensors)
        return Needs(
            shared_steps=(self._largest_footprint(guided=hessians or bool(importances.imatrix)),),
            bookkeeping=bookkeeping_bytes(_OPS_A_BAND * count, chunks) + _PACKED_BYTES * count,
        )

    def _survey(self, importances: Importances, resources: Resources) -> None:
        self._importances, self._resources = importances, resources
        tensors, without = list(self._checkpoint.tensors.values()), self._without
        self._scans = scan(tensors, resources)
        self._refs = self._importance_refs() if importances.files.paths else {}

        alike = defaultdict(list)
        for tensor in sorted(tensors, key=lambda tensor: tensor.name not in self._refs):
            unique = "MERGED" in without or tensor.bytes < 1024
            alike[tensor.name if unique else identity(tensor, self._scans[tensor.name])].append(tensor)
        self._copies = {first: others for first, *others in alike.values()}
        self._weights = sum(math.prod(tensor.shape) for tensor in self._copies)

    def _largest_footprint(self, guided: bool) -> Footprint:
        refs = {}
        if guided:
            matrices = [one for one in self._target.model.parameters(_CALIBRATED) if one.role.matrix]
            refs = {one.source: GuideRef(gain="", transposed=one.transposed or None) for one in matrices}
        tensors = [(one, refs.get(one)) for one in self._checkpoint.tensors.values() if one.numeric]
        shapes = [(one, ref, shape_of(bands(one.shape, _most_weights(one, ref))[0], one.shape)) for one, ref in tensors]
        return largest([band_footprint(one, math.prod(shape), ref, self._search.shots) for one, ref, shape in shapes])

    def _importance_refs(self) -> dict[str, GuideRef]:
        """Statistics and importance matrices speak of a language model's matrices."""
        importances, refs, parameters = self._importances, {}, self._target.model.parameters(_CALIBRATED)
        scans = self._scans | scan([one.source for one in parameters if one.within], self._resources)
        if stacks := dict.fromkeys(one.within.whole for one in parameters if one.within and one.expert):
            warn(f"{some(stacks)}: the container keeps stacked experts whole, and encodes them without calibration")
        matrices = [one for one in parameters if one.role.matrix and not is_copy_of_twin(one, scans)]
        importances.match(scans, parameters, matrices, self._resources)
        for one in matrices:
            if (ref := importances.best_for(one)) and not (ref.gain or one.within):
                refs[one.source.name] = ref.model_copy(
                    update={"transposed": one.transposed or None, "column_order": None}
                )
        if not refs:
            raise InputError(
                f"{importances.files.paths[0]}: it has none of this model's tensors; is it another model's?"
            )
        return refs

    def check(self, budgets: Sequence[Budget], resources: Resources) -> None:
        """Its smallest size is known only once it has been measured."""
        planned = self.measured(budgets, Importances(self._target.model, GuideFiles()), resources)
        for budget in budgets:
            planned(budget)

    def measured(
        self, budgets: Sequence[Budget], importances: Importances, resources: Resources
    ) -> Callable[[Budget], Plan]:
        self._survey(importances, resources)
        rungs = {one.type: one for one in budgets}
        ladder = {
            kind: [band for tensor in self._copies for band in self._bands(tensor, one)] for kind, one in rungs.items()
        }
        jobs = list(dict.fromkeys(band for items in ladder.values() for band in items))
        many = min(sum(bool(band.search) for band in items) for items in ladder.values()) > _MANY_BANDS
        measuring = Jobs[Band](
            "Measuring",
            Measurer(self._target, self._copies, self._refs, self._importances, self._kernels, many),
            key=lambda band: band.key,
            size=lambda band: band.tensor.bytes * band.weights // max(math.prod(band.tensor.shape), 1),
            footprint=lambda band: band_footprint(
                band.tensor, band.weights * band.read, self._refs.get(band.tensor.name), self._search.shots
            ),
            result_bytes=_PACKED_BYTES // 2,
        )
        found = measuring.run(jobs, self._importances.measuring_section(self._resources), self._resources)
        measured = {band: Packed(*one) for band, one in zip(jobs, found, strict=True)}
        if thin := [
            band.tensor.name
            for band, one in measured.items()
            if one.energy and band.tensor.name in self._refs and not one.calibrated
        ]:
            warn(f"{some(dict.fromkeys(thin))}: the calibration is too thin there, so they are encoded without it")
        return lambda budget: self._decide(budget, {band: measured[band] for band in ladder[budget.type]})

    def _bands(self, tensor: Tensor, budget: Budget) -> list[Band]:
        found, search = self._scans[tensor.name], self._search
        names = [one.name for one in (tensor, *self._copies[tensor])]
        setting = next((one for one in self._settings if not one.tensors.isdisjoint(names)), None)
        if setting:
            search = search.only(setting.format, f"--set '{setting.pattern}' asks for it")
        elif why_exact(tensor, found):
            return [Band(tensor, None, None)]
        elif budget.type:
            search = search.only(format_named(budget.type), "--type asks for it")
        if search.formats == (FORMATS[tensor.dtype],):
            return [Band(tensor, None, None)]
        if found.non_finite or found.largest > LARGEST:
            count = found.non_finite
            fault = f"{count:,} of its values are NaN or infinite" if count else "its values are too large"
            setting_for_it = shlex.quote(f"^{re.escape(tensor.name)}$={tensor.dtype}")
            raise InputError(f"{tensor.name}: {fault}; repair it, or keep it as it is with --set {setting_for_it}")
        most = _most_weights(tensor, self._refs.get(tensor.name))
        search = search.within_reach(tensor.name, found.largest)
        return [Band(tensor, slices, search) for slices in bands(tensor.shape, most)]

    def _scales(self, measured: dict[Band, Packed]) -> dict[Tensor, float]:
        """From a tensor's own losses to the plan's: estimates of KL divergence, or a mean of relative errors."""
        energies, calibrated = defaultdict[Tensor, float](float), set()
        for band, one in measured.items():
            energies[band.tensor] += one.energy
            calibrated |= {band.tensor} if one.calibrated else set()
        if not (self._importances.statistics and calibrated):
            even = _EVEN_SHARE / max(sum(map(bool, energies.values())), 1)
            shares = {one: even + (1 - _EVEN_SHARE) * math.prod(one.shape) / self._weights for one in energies}
            return {one: shares[one] / (energy or 1) for one, energy in energies.items()}
        # What the statistics say nothing of is taken to matter as much as anything that they do.
        most = max(energies[tensor] for tensor in calibrated)
        return {tensor: 1 if tensor in calibrated else most / (energy or 1) for tensor, energy in energies.items()}

    def _decide(self, budget: Budget, measured: dict[Band, Packed]) -> Plan:
        scales = self._scales(measured)
        items = [one.options(scales[band.tensor]) for band, one in measured.items()]
        fixed, limit = self._target.fixed_bytes, budget.limit(self._weights)
        if limit is not None and (carried := self._target.carried_bytes) > limit // 100:
            note(f"the config and the tokenizer take {show_size(carried)}; --carry off spends that on the weights")
        budget.check_room(fixed + sum(costs[0].bytes for costs in items), self._weights)
        room = sum(costs[-1].bytes for costs in items) if limit is None else limit - fixed
        chosen = solve(items, room, slack=limit and limit // 100)

        parts, calibrated = defaultdict[Tensor, dict[Slices | None, TensorPlan]](dict), set()
        for (band, one), costs, index in zip(measured.items(), items, chosen, strict=True):
            rule = band.search.why if band.search else why_exact(band.tensor, self._scans[band.tensor.name]) or _ASKED
            entry = _scaled(one.entry(index), scales[band.tensor])
            parts[band.tensor][band.slices] = entry.model_copy(update={"why": rule or _next_best(one, costs, index)})
            calibrated |= {band.tensor} if one.calibrated else set()
        entries = {}
        for tensor, copies in self._copies.items():
            facts = {"shape": tensor.shape, "dtype": tensor.dtype, "scan": self._scans[tensor.name]}
            guide = {"guide": self._refs[tensor.name] if tensor in calibrated else None}
            entries[tensor.name] = of_bands(tensor.shape, parts[tensor]).model_copy(update=facts | guide).signed()
            entries |= {copy.name: TensorPlan.merged_into(tensor.name, **facts).signed() for copy in copies}

        total = fixed + sum(costs[index].bytes for costs, index in zip(items, chosen, strict=True))
        loss = float(f"{sum(costs[index].loss for costs, index in zip(items, chosen, strict=True)):.3g}")
        if limit is not None and total < 0.99 * limit and not budget.kl:
            warn(f"{budget} allows {show_size(limit)}, but the file takes only {show_size(total)}: nothing better fits")
        return Plan(
            target=self._target.name,
            source=self._checkpoint.source,
            target_options=self._target.options,
            guide_files=self._importances.files,
            budget=str(budget),
            budget_bytes=limit,
            bytes=total,
            weights=self._weights,
            dropped=self._checkpoint.dropped,
            estimated_kl=loss if self._importances.statistics else None,
            curve=curve_of(items, fixed),
            tensors={name: entries[name] for name in self._checkpoint.tensors},
        ).signed()


def _most_weights(tensor: Tensor, ref: GuideRef | None) -> int:
    """Of a band. Each has its own Cholesky factor, which should not outweigh the band."""
    if ref is None:
        return BAND_WEIGHTS
    return math.prod(tensor.shape) if ref.transposed else max(BAND_WEIGHTS, 2 * tensor.shape[1] ** 2)


def _scaled(entry: TensorPlan, scale: float) -> TensorPlan:
    parts = entry.halves and tuple(_scaled(half, scale) for half in entry.halves)
    return entry.model_copy(update={"loss": float(f"{(entry.loss or 0) * scale:.5g}"), "halves": parts})


def _next_best(packed: Packed, costs: list[Cost], index: int) -> str:
    if not (best := costs[index]).loss:
        return "the smallest that loses nothing"
    if index + 1 == len(costs):
        return "the least loss on offer"
    other = costs[index + 1]
    more = show_size(other.bytes - best.bytes)
    decision = packed.entry(index + 1).decision
    return f"the next larger, {decision}, has {other.loss / best.loss:.3g}x the loss for {more} more"
