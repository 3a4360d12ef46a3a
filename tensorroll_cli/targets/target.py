"""What every target does: it says what it can hold of a model, and lays that out in files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

from pydantic import PositiveInt

from ..formats import FORMATS
from ..formats.forms import StorageForm
from ..formats.protocol import RowFormat
from ..models import Model
from ..models.parameters import Parameter, Widths
from ..runtime.documents import Document
from ..runtime.errors import InputError
from ..sources.location import Source
from ..sources.tensor import Tensor
from ..sources.windows import Slices
from .artifact import Artifact, ArtifactKind, Overhead
from .layout import Layout, Place, Stored
from .substitutes import no_narrower


class TargetOptions(Document):
    pre_tokenizer: str | None = None
    metadata: tuple[tuple[str, str], ...] | None = None
    """Keys and values, as --metadata takes them."""
    split_bytes: PositiveInt | None = None
    padded: Widths | None = None
    carried: tuple[str, ...] | None = None
    """The files beside the weights that a container takes along."""


class Publishing(NamedTuple):
    """How such artifacts are published."""

    ladder: tuple[tuple[str, str], ...]
    """The kinds and values of the budgets that people download."""
    ending: str
    """Of a repository's name."""
    tags: tuple[str, ...]
    commands: tuple[str, ...]
    """To use one. `{path}` is its first file or its folder, and `{context}` a number of tokens."""
    splits: bool = True
    usual: str | None = None
    """The label that runtimes fetch when they are given none."""
    python: tuple[str, ...] = ()
    """Lines that use one from a program, with the same `{path}`."""


class Target(ArtifactKind, ABC):
    """The class is a kind of artifact, and an instance is one model on its way into one."""

    reader: ClassVar[type[Artifact]]
    standard_spelling: ClassVar[bool] = False
    """Whether rows are reordered and norms raised as their parts say. Matrices are [outputs, inputs] either way."""
    alignment: ClassVar[int] = 1
    joins_parts: ClassVar[bool] = False
    """Whether EMITs of one name are one tensor, with one checksum."""
    checksummed: ClassVar[bool] = True
    pads: ClassVar[bool] = False
    activity: ClassVar[str] = "Encoding"
    publishing: ClassVar[Publishing] = Publishing(
        tuple(("bits", bits) for bits in "34568"),
        "tensorroll",
        ("tensorroll",),
        ("tensorroll restore {path} -o model/",),
        splits=False,
    )

    @classmethod
    def publishing_of(cls, artifact: Artifact) -> Publishing:
        """The commands that suit an artifact may depend on what it holds."""
        return cls.publishing

    def __init__(self, model: Model, source: Source | None = None, options: TargetOptions | None = None) -> None:
        """`source` is the identity that a document gives the model."""
        self.model = model
        self.source = source or model.source
        self.options = options or TargetOptions()
        self.dropped = dict(model.checkpoint.dropped) if model.source.model else {}
        """Source tensor to reason."""
        if self.options.padded and not self.pads:
            raise InputError(f"a {self.noun} cannot be padded; remove `padded` from `target_options`")
        if self.options.carried and not self.holds_trees:
            raise InputError(
                f"only a roll container takes `carried`; for a {self.noun}, remove it from `target_options`"
            )

    def carrying(self) -> Self:
        """With the checkpoint's small files inside the artifact, if that is where it keeps them."""
        return self

    def with_options(self, options: TargetOptions) -> Self:
        """The same target with other options, such as the padding and the label that the planner chose."""
        return self if options == self.options else type(self)(self.model, self.source, options)

    def labelled(self, name: str | None, data_bytes: int) -> TargetOptions:
        """Its options, with the label of a file of that preset or format or, failing that, of that size."""
        return self.options

    @property
    def padding_note(self) -> str | None:
        return None

    def overhead(self, context: int | None) -> Overhead | None:
        """None where its runtime's is not known."""
        return None

    @classmethod
    def check_container_flags(cls, flags: Sequence[str]) -> None:
        """Refuses the given flags, which only a roll container can obey, for any other target."""
        if flags and not cls.holds_trees:
            raise InputError(
                f"a {cls.noun} is no roll container, so it has no use for {', '.join(flags)}; give --target roll"
            )

    @classmethod
    def accepted(cls, options: TargetOptions) -> TargetOptions:
        """Refuses the options that it cannot obey."""
        if options.split_bytes:
            raise InputError(f"--split-size: a {cls.noun} is one file; leave it out")
        return options.model_copy(update={"pre_tokenizer": None})

    @classmethod
    def can_hold(cls, model: Model, source: Source | None, tensors: Sequence[Stored]) -> bool:
        """Whether an IR that names no target, and stores these, may be taken to mean this one."""
        return cls.holds_trees

    @classmethod
    def plain_format(cls, bits: int, columns: int) -> RowFormat | None:
        """What a QUANTIZE op means by `bits` here, if not what it means elsewhere."""
        return None

    @classmethod
    @abstractmethod
    def seal(cls, header: bytes, digests: Sequence[bytes]) -> bytes:
        """The header, with the SHA-256 of each tensor and its padding in its slots."""

    @abstractmethod
    def layout(self, tensors: Sequence[Stored]) -> Layout: ...

    def faults(self, tensors: Sequence[Stored], merged: Sequence[str]) -> list[str]:
        """Why a runtime could not run a file of these tensors."""
        return []


class TreeTarget(Target):
    """Holds any checkpoint, each tensor as a tree of storage forms."""

    holds_trees = True

    def carrying(self) -> Self:
        try:
            names = tuple(self.model.checkpoint.small_files())
        except InputError as error:
            raise InputError(f"{error}. For a container of the weights alone, give --carry off") from error
        return self.with_options(self.options.model_copy(update={"carried": names or None}))

    @property
    @abstractmethod
    def carried_bytes(self) -> int:
        """What the carried files take of `fixed_bytes`."""

    @property
    @abstractmethod
    def fixed_bytes(self) -> int:
        """With `index_bytes` for every part, no less than the header takes."""

    @abstractmethod
    def index_bytes(
        self, tensor: Tensor, slices: Slices | None, form: StorageForm | None, shares: Tensor | None = None
    ) -> int:
        """What a part adds to the header. `form` is None for a tensor kept whole; `shares` is a merged one's twin."""


class Candidates(NamedTuple):
    """The names of the formats that a tensor may take."""

    formats: Sequence[str]
    why: str | None = None
    """Set where a rule has decided, and not the solver."""
    instead_of: str | None = None
    """What was asked for, where the tensor cannot have it."""


class FlatTarget(Target):
    """Holds a language model for a runtime, with one format a tensor."""

    exact: RowFormat | None = None
    """For the parameters that are not matrices; by default, their source's."""
    why_exact = "it is no Linear module's matrix"
    narrower: ClassVar[str | None] = None
    """How to ask for the narrow formats that the planner leaves out by default."""

    def __init__(self, model: Model, source: Source | None = None, options: TargetOptions | None = None) -> None:
        super().__init__(model, source, options)
        self.parameters: Sequence[Parameter] = ()
        self.constants: dict[str, tuple[float, ...]] = {}
        """F32 tensors that come from the config."""

    @classmethod
    @abstractmethod
    def format_name(cls, text: str) -> str:
        """As `formats` spells it. Refuses one that no tensor here can have."""

    @abstractmethod
    def formats(self, parameter: Parameter) -> dict[str, RowFormat]:
        """Those that its runtime reads for it, narrowest first, whether its rows and values allow them or not."""

    @abstractmethod
    def for_bits(self, parameter: Parameter, bits: int, largest: float) -> str:
        """What a short plan means by `bits`."""

    @abstractmethod
    def fixed_bytes(self, parameters: Sequence[Parameter], limit: int | None) -> int:
        """No less than the headers and the constants take, in a file of at most `limit` bytes."""

    def place(self, parameter: Parameter) -> Place:
        return Place(tensor=parameter.source.name)

    def kept_as(self, parameter: Parameter) -> RowFormat | None:
        """What holds it when it is preserved, if not its source's own bytes."""
        return None if parameter.role.matrix or not parameter.source.numeric else self.exact

    def unquantizable(self, parameter: Parameter) -> str | None:
        """Why it must stay in floats, where that defeats quantizing the model."""
        return None

    def together(self, parameter: Parameter) -> str | None:
        """A key, or None. Parameters with the same key must have the same format."""
        return None

    def padded_variants(self) -> Sequence[Self]:
        """The ways to pad the model that would allow more formats, the least padded first."""
        return ()

    def objection(self, parameter: Parameter, format: RowFormat) -> str | None:
        """Why the planner must not give it one of its `formats` that could hold its rows."""
        return None

    def why_not(self, parameter: Parameter, format: str) -> str:
        """For a format that `formats` lacks."""
        return f"in a {self.noun} it can be {', '.join(self.formats(parameter))}, but not {format}"

    def caveat(self, parameter: Parameter, format: RowFormat) -> str | None:
        """What a user should know about this choice."""
        return None

    def candidates(
        self, parameter: Parameter, refusal: Callable[[str], str | None], wanted: str | None, among: Sequence[str]
    ) -> Candidates:
        """For a matrix, under --type `wanted` and --formats `among`. `refusal` says why it cannot have a format."""
        if wanted and not refusal(wanted):
            return Candidates([wanted], "--type asks for it")
        formats = self.formats(parameter)
        source = FORMATS[parameter.source.dtype]
        legal = [format for name, format in formats.items() if not refusal(name)]
        chosen = [format for format in legal if not among or format.name in among]
        if chosen and not wanted:
            if source in chosen:  # Nothing as wide as the source can beat the source itself.
                chosen = [format for format in chosen if format.bits < source.bits or format == source]
            return Candidates([format.name for format in chosen])
        refused = wanted or next(name for name in formats if name in among)
        substitutes = no_narrower(formats[refused], legal, among)
        return Candidates([format.name for format in substitutes], refusal(refused), refused)

    def faults(self, tensors: Sequence[Stored], merged: Sequence[str]) -> list[str]:
        by_place = {(tensor.name, tensor.slices): tensor for tensor in tensors}
        faults = [f"{name} is missing" for name in self.constants if not by_place.pop((name, None), None)]
        for parameter in self.parameters:
            place = self.place(parameter)
            name = place.tensor
            tensor = by_place.pop((name, place.slices), None)
            if tensor is None:
                expert = f"expert {parameter.expert.number} of " if parameter.expert else ""
                if parameter.source.name not in merged:
                    faults.append(f"{expert}{name} is missing")
            elif tensor.shape != parameter.stored_shape:
                faults.append(f"{name} must have the shape {list(parameter.stored_shape)}")
            elif self.exact and not parameter.role.matrix and tensor.format != self.exact:
                faults.append(f"{name} must be {self.exact.name}")
        return faults + [f"{name} has no place in it" for name, _ in by_place if self.parameters]
