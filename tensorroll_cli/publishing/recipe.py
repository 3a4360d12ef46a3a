"""What decides a release's bytes: as digests, to tell whether a size may be added, and as a command for its card."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..calibration.text_files import text_files
from ..models import Model
from ..planning.request import PlanOptions
from ..runtime.documents import read_bytes
from ..runtime.files import sha256_of
from ..runtime.jobs import Resources
from ..sources.location import Source
from ..sources.scan import scan
from ..sources.side_files import LEGAL, is_side_file
from .ledger import Release
from .naming import as_argument

_FILES = ("--stats", "--imatrix", "--text")
_OF_THE_MODEL = ("--revision", "--lora", "--converter")


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:16]


def _public(source: Source) -> str:
    return source.hub_id or as_argument(Path(source.model).name)


@dataclass(frozen=True)
class Recipe:
    model: Model
    options: PlanOptions
    texts: Sequence[Path]
    tokens: int | None

    def _flags(self) -> Iterator[tuple[str, list[str]]]:
        for name, value in (vars(self.options) | {"text": self.texts, "tokens": self.tokens}).items():
            flag = f"--{name.replace('_', '-')}"
            if value is None or flag in _OF_THE_MODEL:
                continue
            if values := (value if isinstance(value, list | tuple) else [value]):
                yield flag, list(map(str, values))

    def digests(self, resources: Resources) -> dict[str, str]:
        """By content, so that a model or a text may be moved, or fetched again."""
        checkpoint = self.model.checkpoint
        scans = scan(list(self.model.tensors.values()), resources)
        beside = {name: path for name, path in checkpoint.side_paths().items() if name != "README.md"}
        files = [sha256_of(path) for name, path in sorted(beside.items()) if is_side_file(name)]
        digests = {"the model": _digest([*files, *sorted((name, scanned.chunks) for name, scanned in scans.items())])}
        for flag, values in self._flags():
            digests[flag] = _digest(map(sha256_of, text_files(map(Path, values))) if flag in _FILES else values)
        return digests

    def licences(self) -> dict[str, bytes]:
        """The source's LICENSE and the like, by name."""
        paths = self.model.checkpoint.side_paths()
        return {name: read_bytes(path) for name, path in paths.items() if LEGAL.fullmatch(name)}

    def _given(self, key: str) -> str | None:
        given = dict(self.options.target_options.metadata or ())
        return given[key].removeprefix("str:") if key in given else None

    @property
    def title(self) -> str:
        return self._given("general.name") or self.model.source.title

    @property
    def source(self) -> Source:
        """With the licence that --metadata gives the files, so that the card agrees with them."""
        source = self.model.source
        license = self._given("general.license")
        if not license:
            return source
        adapter = source.adapter and source.adapter.model_copy(update={"license": None})
        return source.model_copy(update={"license": license, "adapter": adapter})

    def commands(self, release: Release) -> list[list[str]]:
        """One for each --context. Files go by their names alone."""
        source = self.model.source
        asked: dict[str, list[str]] = defaultdict(list)
        # A GGUF file may know the Hub id of the checkpoint that it was converted from, but is not to be had there.
        from_hub = source.hub_revision or (source.hub_id and self.model.runs_in_transformers)
        model = _public(source) if from_hub else as_argument(Path(source.model).name)
        first = ["tensorroll", "release", model, "-o", f"{release.repository}/"]
        first += ["--revision", source.revision] if from_hub and source.revision else []
        first += ["--lora", _public(source.adapter)] if source.adapter else []
        for row in release.rows:
            words = row.budget.split() if row.budget else ["--compare", row.name]
            asked[" ".join(words[2:])] += words[:2]
        flags = [
            word
            for flag, values in self._flags()
            for value in values
            for word in (flag, Path(value).name if flag in _FILES else value)
        ]
        return [[*first, *asked[context], *context.split(), *flags] for context in sorted(asked, reverse=True)]
