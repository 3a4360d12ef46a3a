"""Scan, measure, solve: from any checkpoint and budgets to a plan of trees for each."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.config import full_config, refuse_quantized
from ...checkpoint.safetensors_file import widened
from ...checkpoint.scan import scan
from ...checkpoint.windows import Slices, read_window, shape_of
from ...errors import InputError, some
from ...formats import FORMATS, any_format
from ...formats.codec import UNWEIGHED, Codec
from ...formats.codes import LARGEST, matrix_of
from ...formats.forms import Form, Leaf, Raw
from ...formats.kernels import Kernels
from ...observer import warn
from ...parallel import run_jobs
from ...sizes import show_size
from ...targets import open_model
from ...targets.model import Role, TargetOptions
from ...targets.roll import RollModel
from ..document import Plan, TensorPlan
from ..guides import GuideRef, Guides
from ..request import Budget, PlanOptions
from ..solver import solve
from .offers import Offer, convex, given
from .search import Search, settings_for
from .survey import exact_form, identity, why_exact
from .tree import Tree, bands, leaf_offer, of_bands

_BAND_WEIGHTS = 1 << 22
_EVEN_SHARE = 0.25
"""Of the loss without statistics, this much counts each tensor alike: a small one can matter as much as a large one."""
_MANY_BANDS = 16
"""With more, the convex offers alone fill any budget closely."""


@dataclass(frozen=True)
class _Band:
    """An item for the solver."""

    tensor: Tensor
    slices: Slices | None
    search: Search | None
    """None for a tensor that is kept exactly."""


@dataclass(frozen=True)
class _Measured:
    offers: list[Offer[TensorPlan]]
    energy: float = 0
    """The loss of leaving it out."""
    guided: bool = False


class RollPlanner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        asked: PlanOptions,
        kernels: Kernels,
        threads: int | None,
        without: frozenset[str] = frozenset(),
    ) -> None:
        """`without` switches decisions off, to measure what each is worth."""
        full_config(checkpoint)
        refuse_quantized(checkpoint)
        self._checkpoint, self._codec, self._threads = checkpoint, Codec(kernels), threads
        self._search, tensors = Search.of(asked, without), list(checkpoint.tensors.values())
        if not any(tensor.numeric for tensor in tensors):
            raise InputError(f"{checkpoint.source.model}: it has no F32, F16 or BF16 values to quantize")
        if (axis := asked.axis) is not None and not any(-len(one.shape) <= axis < len(one.shape) for one in tensors):
            raise InputError(f"--axis {axis}: no tensor has that axis; they are numbered from 0, or from -1 backwards")
        self._settings, self._guides = settings_for(asked, tensors), Guides(checkpoint, asked.guide_files)
        self._model = RollModel(checkpoint, checkpoint.source, TargetOptions())
        self._scans = scan(tensors, threads)
        self._refs = self._guide_refs() if asked.guide_files.paths else {}

        alike = defaultdict(list)
        for tensor in sorted(tensors, key=lambda tensor: tensor.name not in self._refs):
            unique = "MERGED" in without or tensor.bytes < 1024
            alike[tensor.name if unique else identity(tensor, self._scans[tensor.name])].append(tensor)
        self._copies = {first: others for first, *others in alike.values()}
        self._weights = sum(math.prod(tensor.shape) for tensor in self._copies)

    def _guide_refs(self) -> dict[str, GuideRef]:
        """Statistics and importance matrices speak of a language model's matrices."""
        guides, refs, matrices = self._guides, {}, []
        for slot in (model := open_model("gguf", self._checkpoint, self._checkpoint.source, TargetOptions())).slots:
            name, found = slot.source.name, self._scans[slot.source.name]
            if slot.role == Role.EXACT or (slot.twin and self._scans[slot.twin].chunks == found.chunks):
                continue
            matrices.append(slot)
            if (ref := guides.best_for(slot)) and not ref.gain:
                refs[name] = ref.model_copy(update={"transposed": slot.transposed or None})
        if guides.statistics:
            guides.statistics.check(model, self._scans, matrices)
        if not refs:
            raise InputError(f"{guides.files.paths[0]}: it has none of this model's tensors; is it another model's?")
        return refs

    def plans(self, budgets: Sequence[Budget]) -> list[Plan]:
        """All budgets share one measurement."""
        ladder = [[band for tensor in self._copies for band in self._bands(tensor, budget)] for budget in budgets]
        jobs = list(dict.fromkeys(band for items in ladder for band in items))
        sizes = {band: math.prod(shape_of(band.slices, band.tensor.shape)) for band in jobs}
        found = run_jobs(
            "Measuring",
            self._measure,
            jobs,
            lambda band: band.tensor.bytes * sizes[band] // max(math.prod(band.tensor.shape), 1),
            self._threads,
        )
        measured = dict(zip(jobs, found, strict=True))
        if thin := [
            band.tensor.name
            for band, one in measured.items()
            if one.energy and band.tensor.name in self._refs and not one.guided
        ]:
            warn(f"{some(dict.fromkeys(thin))}: the calibration is too thin there, so they are encoded without it")
        return [
            self._decide(budget, {band: measured[band] for band in items})
            for budget, items in zip(budgets, ladder, strict=True)
        ]

    def _bands(self, tensor: Tensor, budget: Budget) -> list[_Band]:
        found, search = self._scans[tensor.name], self._search
        names = [one.name for one in (tensor, *self._copies[tensor])]
        setting = next((one for one in self._settings if tensor.numeric and any(map(one[0].search, names))), None)
        if setting:
            search = search.only(setting[1], f"--set '{setting[0].pattern}' asks for it")
        elif why_exact(tensor, found):
            return [_Band(tensor, None, None)]
        elif budget.type:
            search = search.only(any_format(budget.type), "--type asks for it")
        if search.formats == (FORMATS[tensor.dtype],):
            return [_Band(tensor, None, None)]
        if found.non_finite or found.largest > LARGEST:
            fault = (
                f"{found.non_finite:,} of its values are NaN or infinite"
                if found.non_finite
                else "its values are too large"
            )
            setting_for_it = shlex.quote(f"^{re.escape(tensor.name)}$={tensor.dtype}")
            raise InputError(f"{tensor.name}: {fault}; repair it, or keep it as it is with --set {setting_for_it}")
        # Each band has its own Cholesky factor, which should not outweigh the band.
        ref, most = self._refs.get(tensor.name), _BAND_WEIGHTS
        if ref:
            most = math.prod(tensor.shape) if ref.transposed else max(most, 2 * tensor.shape[1] ** 2)
        search = search.within_reach(tensor.name, found.largest)
        return [_Band(tensor, slices, search) for slices in bands(tensor.shape, most)]

    def _index_bytes(self, tensor: Tensor, slices: Slices | None, form: Form, shared: bool) -> int:
        model = self._model
        native = not slices and (isinstance(form, Raw) or form == Leaf.model_construct(format=tensor.dtype))
        own = model.index_bytes(tensor, slices, None if native else form, tensor if shared else None)
        return own + sum(model.index_bytes(copy, slices, form, tensor) for copy in self._copies[tensor])

    def _measure(self, band: _Band) -> _Measured:
        tensor, search = band.tensor, band.search
        index_bytes = partial(self._index_bytes, tensor)

        def exactly(*forms: Form) -> _Measured:
            shape = shape_of(band.slices, tensor.shape)
            offers = [Offer(one.bytes_of(shape) + index_bytes(band.slices, one, False), 0, given(one)) for one in forms]
            return _Measured([leaf_offer(min(offers, key=lambda offer: offer.bytes), tensor.dtype)])

        if not tensor.numeric:
            return exactly(Raw(dtype=tensor.dtype))
        if search is None and tensor.bytes <= 1 << 18:
            return exactly(Leaf(format=tensor.dtype))
        values = read_window(tensor, band.slices)
        open_to_it = search is None or (search.free and search.quantum_policy != "force" and values.any())
        if open_to_it and (form := exact_form(values, tensor.dtype, self._codec)):
            return exactly(Leaf(format=tensor.dtype), form)
        if search is None:
            return exactly(Leaf(format=tensor.dtype))
        ref, values = self._refs.get(tensor.name), widened(values)
        ref = ref and ref.model_copy(update={"tensor": tensor.name, "slices": band.slices})
        weighing = self._guides.weighing(ref, values.shape)
        offers = Tree(tensor, search, self._codec, index_bytes).offers(
            values, weighing or UNWEIGHED, band.slices, search.depth
        )
        matrix = values.reshape(matrix_of(values.shape))
        rows = (weighing or UNWEIGHED).row_weights(matrix.T if weighing and weighing.transposed else matrix)
        # A few huge values must not make the errors of all the other rows look small.
        energy = min(rows.sum(), 4 * len(rows) * np.quantile(rows, 0.9) or math.inf)
        return _Measured(offers, float(energy), weighing is not None)

    def _scales(self, measured: dict[_Band, _Measured]) -> dict[Tensor, float]:
        """From a tensor's own losses to the plan's: estimates of KL divergence, or a mean of relative errors."""
        energies, guided = defaultdict[Tensor, float](float), set()
        for band, one in measured.items():
            energies[band.tensor] += one.energy
            guided |= {band.tensor} if one.guided else set()
        if not (self._guides.statistics and guided):
            even = _EVEN_SHARE / max(sum(map(bool, energies.values())), 1)
            shares = {one: even + (1 - _EVEN_SHARE) * math.prod(one.shape) / self._weights for one in energies}
            return {one: shares[one] / (energy or 1) for one, energy in energies.items()}
        # What the statistics say nothing of is taken to matter as much as anything that they do.
        most = max(energies[tensor] for tensor in guided)
        return {tensor: 1 if tensor in guided else most / (energy or 1) for tensor, energy in energies.items()}

    def _decide(self, budget: Budget, measured: dict[_Band, _Measured]) -> Plan:
        scales, many = self._scales(measured), sum(len(one.offers) > 1 for one in measured.values()) > _MANY_BANDS
        menus = [
            [
                offer._replace(loss=offer.loss * scales[band.tensor])
                for offer in (convex(one.offers) if many else one.offers)
            ]
            for band, one in measured.items()
        ]
        fixed, limit = self._model.fixed_bytes, budget.limit(self._weights)
        budget.check_room(fixed + sum(menu[0].bytes for menu in menus), self._weights)
        room = sum(menu[-1].bytes for menu in menus) if limit is None else limit - fixed
        chosen = solve(menus, room, slack=limit and limit // 100)

        parts, guided = defaultdict[Tensor, dict[Slices | None, TensorPlan]](dict), set()
        for (band, one), menu, index in zip(measured.items(), menus, chosen, strict=True):
            found = self._scans[band.tensor.name]
            why = (
                band.search.why if band.search else why_exact(band.tensor, found) or "it was asked for"
            ) or _next_best(menu, index)
            parts[band.tensor][band.slices] = _scaled(menu[index].make(), scales[band.tensor]).model_copy(
                update={"why": why}
            )
            guided |= {band.tensor} if one.guided else set()
        entries = {}
        for tensor, copies in self._copies.items():
            facts = {"shape": tensor.shape, "dtype": tensor.dtype, "scan": self._scans[tensor.name]}
            guide = self._refs[tensor.name] if tensor in guided else None
            entries[tensor.name] = (
                of_bands(tensor.shape, parts[tensor]).model_copy(update=facts | {"guide": guide}).signed()
            )
            merged = TensorPlan(
                decision="MERGED", twin=tensor.name, bytes=0, why=f"identical to {tensor.name}, and stored once"
            )
            entries |= {copy.name: merged.model_copy(update=facts).signed() for copy in copies}

        total = fixed + sum(menu[index].bytes for menu, index in zip(menus, chosen, strict=True))
        loss = float(f"{sum(menu[index].loss for menu, index in zip(menus, chosen, strict=True)):.3g}")
        if limit is not None and total < 0.99 * limit:
            warn(f"{budget} allows {show_size(limit)}, but the file takes only {show_size(total)}: nothing better fits")
        return Plan(
            target="roll",
            source=self._checkpoint.source,
            guide_files=self._guides.files,
            budget=str(budget),
            budget_bytes=limit,
            bytes=total,
            weights=self._weights,
            estimated_kl=loss if self._guides.statistics else None,
            tensors={name: entries[name] for name in self._checkpoint.tensors},
        )


def _scaled(entry: TensorPlan, scale: float) -> TensorPlan:
    parts = entry.halves and tuple(_scaled(half, scale) for half in entry.halves)
    return entry.model_copy(update={"loss": float(f"{(entry.loss or 0) * scale:.5g}"), "halves": parts})


def _next_best(menu: list[Offer[TensorPlan]], index: int) -> str:
    if not (best := menu[index]).loss:
        return "the smallest that loses nothing"
    if index + 1 == len(menu):
        return "the least loss on offer"
    other = menu[index + 1]
    more = show_size(other.bytes - best.bytes)
    return f"the next larger, {other.make().decision}, has {other.loss / best.loss:.3g}x the loss for {more} more"
