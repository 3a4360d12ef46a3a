"""Scan, measure, solve: from any checkpoint and budgets to a plan of trees for each."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from ...formats import FORMATS, format_named
from ...formats.codebook import LARGEST
from ...formats.protocol import Kernels
from ...runtime.errors import InputError, some
from ...runtime.jobs import Jobs, Resources
from ...runtime.needs import Needs
from ...runtime.observer import warn
from ...runtime.parallel import largest
from ...sources.scan import CHUNK_WEIGHTS, Scan, scan
from ...sources.tensor import Tensor
from ...sources.windows import bands, shape_of
from ...statistics import Statistics
from ...statistics.references import GainRef, StatisticsRef
from ...targets.target import TreeTarget
from ..budget import Budget
from ..document import Plan
from ..footprints import bookkeeping_bytes
from ..offer import is_copy_of_twin
from ..protocol import Planner, measuring_section
from ..request import TreeOptions
from .bands import Band, Measurer, Packed, band_footprint
from .deciding import Decider
from .search import Search, settings_for
from .survey import BAND_WEIGHTS, identity, why_exact

_CALIBRATED = "quantized with statistics or an importance matrix"
_OPS_A_BAND, _PACKED_BYTES = 12, 48_000
_MANY_BANDS = 16
"""With more, a few convex candidates for each fill any budget closely."""
_LEAST_MERGED_BYTES = 1024


class RollPlanner(Planner):
    def __init__(
        self,
        target: TreeTarget,
        asked: TreeOptions,
        kernels: Callable[[], Kernels],
        without: frozenset[str] = frozenset(),
    ) -> None:
        """`without` switches decisions off, to measure what each is worth."""
        target.model.checkpoint.refuse_quantized()
        self._target, self._kernels, self._merges = target, kernels, "MERGED" not in without
        self._search, self._tensors = Search.of(asked, without), list(target.model.tensors.values())
        if not any(tensor.numeric for tensor in self._tensors):
            raise InputError(f"{target.model.source.model}: it has no F32, F16 or BF16 values to quantize")
        most_axes = max(len(tensor.shape) for tensor in self._tensors)
        if asked.axis is not None and not -most_axes <= asked.axis < most_axes:
            raise InputError(
                f"--axis {asked.axis}: no tensor has that axis; they are numbered from 0, or from -1 backwards"
            )
        self._settings = settings_for(asked, self._tensors)

    @property
    def least_weights(self) -> int:
        """Any tensor may prove to be a copy of another of its shape, but as a rule only the largest does."""
        shapes = sorted((tensor.shape for tensor in self._tensors if tensor.numeric), key=math.prod)
        return sum(map(math.prod, shapes[:-1] if shapes[-1] in shapes[:-1] else shapes))

    def needs(self, statistics: Statistics, hessians: bool) -> Needs:
        input_axes = {}
        if hessians or statistics.files.paths:
            parameters = self._target.model.description(_CALIBRATED).parameters
            input_axes = {matrix.source: 0 if matrix.transposed else 1 for matrix in parameters if matrix.role.matrix}
        steps = []
        for tensor in (tensor for tensor in self._tensors if tensor.numeric):
            input_axis = input_axes.get(tensor)
            first_band = shape_of(bands(tensor.shape, _most_weights(tensor, input_axis))[0], tensor.shape)
            steps.append(band_footprint(tensor, math.prod(first_band), input_axis, self._search.shots))
        count = sum(len(bands(tensor.shape, BAND_WEIGHTS)) if tensor.numeric else 1 for tensor in self._tensors)
        chunks = sum(tensor.bytes // CHUNK_WEIGHTS // 2 + 1 for tensor in self._tensors)
        bookkeeping = bookkeeping_bytes(_OPS_A_BAND * count, chunks) + _PACKED_BYTES * count
        return Needs(shared_steps=(largest(steps),), bookkeeping=bookkeeping)

    def check(self, budgets: Sequence[Budget], resources: Resources) -> None:
        """Its smallest size is known only once it has been measured."""
        plan_for = self.measure(budgets, Statistics(self._target.model), resources)
        for budget in budgets:
            plan_for(budget)

    def measure(
        self, budgets: Sequence[Budget], statistics: Statistics, resources: Resources
    ) -> Callable[[Budget], Plan]:
        scans = scan(self._tensors, resources)
        references = self._references(statistics, scans, resources) if statistics.files.paths else {}
        copies = self._copies(scans, references)

        def bands_under(type_name: str | None) -> list[Band]:
            return [
                band
                for tensor, others in copies.items()
                for band in self._bands([tensor, *others], type_name, scans[tensor.name], references.get(tensor.name))
            ]

        # Only --type changes what is measured.
        by_type = {type_name: bands_under(type_name) for type_name in dict.fromkeys(budget.type for budget in budgets)}
        many_bands = min(sum(bool(band.search) for band in listed) for listed in by_type.values()) > _MANY_BANDS
        measuring = Jobs[Band](
            "Measuring",
            Measurer(self._target, copies, references, statistics, self._kernels, many_bands),
            key=lambda band: band.key,
            size=lambda band: band.tensor.bytes * band.weights // max(math.prod(band.tensor.shape), 1),
            footprint=lambda band: band_footprint(
                band.tensor, band.weights * band.read, _input_axis(references.get(band.tensor.name)), self._search.shots
            ),
            result_bytes=_PACKED_BYTES // 2,
        )
        jobs = list(dict.fromkeys(band for listed in by_type.values() for band in listed))
        results = measuring.run(jobs, measuring_section(statistics, resources), resources)
        measured = {band: Packed(*result) for band, result in zip(jobs, results, strict=True)}
        _warn_of_thin_statistics(measured, references)
        decider = Decider(self._target, statistics, scans, references, copies)
        return lambda budget: decider.plan(budget, {band: measured[band] for band in by_type[budget.type]})

    def _references(
        self, statistics: Statistics, scans: dict[str, Scan], resources: Resources
    ) -> dict[str, StatisticsRef]:
        """By tensor. Statistics speak of a language model's matrices."""
        parameters = self._target.model.description(_CALIBRATED).parameters
        scans = scans | scan([parameter.source for parameter in parameters if parameter.within], resources)
        if stacks := dict.fromkeys(expert.within.whole for expert in parameters if expert.within and expert.expert):
            warn(f"{some(stacks)}: the container keeps stacked experts whole, and encodes them without calibration")
        matrices = [matrix for matrix in parameters if matrix.role.matrix and not is_copy_of_twin(matrix, scans)]
        statistics.match(scans, matrices, resources)
        references: dict[str, StatisticsRef] = {}
        for matrix in matrices:
            reference = statistics.reference_for(matrix)
            if reference and not (isinstance(reference, GainRef) or matrix.within):
                as_saved = {"transposed": matrix.transposed or None, "column_order": None}
                references[matrix.source.name] = reference.model_copy(update=as_saved)
        if not references:
            path = statistics.files.paths[0]
            raise InputError(f"{path}: it has none of this model's tensors; is it another model's?")
        return references

    def _copies(self, scans: Mapping[str, Scan], references: Mapping[str, StatisticsRef]) -> dict[Tensor, list[Tensor]]:
        """The tensors that are stored, each with those that are identical to it. One with statistics is preferred."""
        alike = defaultdict(list)
        for tensor in sorted(self._tensors, key=lambda tensor: tensor.name not in references):
            may_merge = self._merges and tensor.bytes >= _LEAST_MERGED_BYTES
            alike[identity(tensor, scans[tensor.name]) if may_merge else tensor.name].append(tensor)
        return {first: others for first, *others in alike.values()}

    def _bands(
        self, identical: Sequence[Tensor], type_name: str | None, scanned: Scan, reference: StatisticsRef | None
    ) -> list[Band]:
        """Of the first of these tensors, which stands for all."""
        tensor, search, names = identical[0], self._search, [tensor.name for tensor in identical]
        setting = next((setting for setting in self._settings if not setting.tensors.isdisjoint(names)), None)
        if setting:
            search = search.only(setting.format, f"--set '{setting.pattern}' asks for it")
        elif why_exact(tensor, scanned):
            return [Band(tensor, None, None)]
        elif type_name:
            search = search.only(format_named(type_name), "--type asks for it")
        if search.formats == (FORMATS[tensor.dtype],):
            return [Band(tensor, None, None)]
        if scanned.non_finite or scanned.largest > LARGEST:
            count = scanned.non_finite
            fault = f"{count:,} of its values are NaN or infinite" if count else "its values are too large"
            setting_for_it = shlex.quote(f"^{re.escape(tensor.name)}$={tensor.dtype}")
            raise InputError(f"{tensor.name}: {fault}; repair it, or keep it as it is with --set {setting_for_it}")
        most = _most_weights(tensor, _input_axis(reference))
        search = search.within_reach(tensor.name, scanned.largest)
        return [Band(tensor, slices, search) for slices in bands(tensor.shape, most)]


def _input_axis(reference: StatisticsRef | None) -> int | None:
    """The axis of a matrix that its Hessian is about."""
    if reference is None:
        return None
    return 0 if reference.transposed else 1


def _most_weights(tensor: Tensor, input_axis: int | None) -> int:
    """Of a band. Each has its own Cholesky factor, which should not outweigh the band."""
    if input_axis is None:
        return BAND_WEIGHTS
    return math.prod(tensor.shape) if input_axis == 0 else max(BAND_WEIGHTS, 2 * tensor.shape[1] ** 2)


def _warn_of_thin_statistics(measured: Mapping[Band, Packed], references: Mapping[str, StatisticsRef]) -> None:
    unweighted = dict.fromkeys(
        band.tensor.name for band, packed in measured.items() if packed.energy and not packed.calibrated
    )
    if thin := [name for name in unweighted if name in references]:
        warn(f"{some(thin)}: the calibration is too thin there, so they are encoded without it")
