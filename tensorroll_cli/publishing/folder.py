"""A release's folder: the sizes, the ledger that lists them, and the files that describe them."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from ..execution.record import Record, record_path
from ..planning.budget import Budget
from ..runtime.claims import MARKUP_SEAL, Claim
from ..runtime.documents import is_present, read_bytes
from ..runtime.errors import InputError, OccupiedError, some
from ..runtime.files import remove, remove_abandoned_scratch, sha256_of, write_whole
from ..runtime.observer import warn
from ..sources.side_files import is_loaded_with_weights, names_in
from ..targets import open_artifact, target_named
from . import card, ledger, plot
from .ledger import File, Release, Row
from .naming import check_same, full_name
from .recipe import Recipe
from .work import WorkFolder

CHECKSUMS = "SHA256SUMS"


class ReleaseFolder(ExitStack):
    """Holds the folder against other runs while it is entered. Nothing in it changes before `begin`."""

    def __init__(self, path: Path, force: bool) -> None:
        super().__init__()
        self.path, self._force = path, force
        self._claim = Claim(self._is_as_written, force)
        self._superseded: list[Row] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._work = stack.enter_context(WorkFolder(self.path))
            self._earlier = self._read_ledger()
            described = [self.path / CHECKSUMS, self.path / plot.NAME]
            self._claim.check([*described, *self._files_of(self._earlier_rows)])
            self.push(stack.pop_all())
        return self

    def _read_ledger(self) -> Release | None:
        path = self.path / ledger.NAME
        try:
            return Release.read(path) if is_present(path) and path.stat().st_size else None
        except InputError as error:
            if self._force:
                return None
            raise OccupiedError(f"{error}. It is not a release's; move it away, or give --force") from error

    @property
    def _earlier_rows(self) -> list[Row]:
        return self._earlier.own_rows if self._earlier else []

    def _files_of(self, rows: Iterable[Row]) -> list[Path]:
        return [self.path / file.path for row in rows for file in row.files]

    def _is_as_written(self, path: Path) -> bool:
        if self._earlier is None:
            return False
        if path == self.path / CHECKSUMS:
            return set(read_bytes(path).splitlines()) <= set(self._earlier.checksums().splitlines())
        if path == self.path / plot.NAME:
            return MARKUP_SEAL.is_intact(path) or read_bytes(path) == plot.plot(self._earlier.rows)
        digests = {self.path / file.path: file.sha256 for row in self._earlier.own_rows for file in row.files}
        return path in digests and sha256_of(path) == digests[path]

    @property
    def finished(self) -> bool:
        return bool(self._earlier_rows) and not self._work.has_staged_sizes

    @property
    def has_statistics(self) -> bool:
        return self._earlier is not None and self._work.statistics(self._earlier.recipe).exists()

    @property
    def unfinished_work(self) -> list[Path]:
        """The files of earlier runs, which this run will either use or remove."""
        return self._work.contents(with_statistics=not self.has_statistics)

    def absent(self, ladder: Mapping[str, Budget]) -> dict[str, Budget]:
        """The sizes that are plainly not there."""
        present = [row for row in self._earlier_rows if all(map(is_present, self._files_of([row])))]
        return _lacking(ladder, present)

    def begin(self, fresh: Release, ladder: Collection[str], licences: Mapping[str, bytes]) -> None:
        """Carries on the release that is here, or starts `fresh`. Takes in sizes that an earlier run finished."""
        self.release = self._earlier or fresh
        self._suffix = target_named(fresh.target).suffix
        before, now = self.release.recipe, fresh.recipe
        if changed := [key for key in before | now if before.get(key) != now.get(key)]:
            if not self._force:
                raise OccupiedError(
                    f"{self.path} holds a release for which {some(changed)} differed, and its files would not be "
                    "comparable; give what its card's command gives, another -o, or --force to replace it"
                )
            self.release, self._superseded = fresh, self.release.own_rows
        # Those of a replaced release may be another model's.
        self._licences = {name: text for name, text in licences.items() if changed or not is_present(self.path / name)}
        self.work = self._work.for_recipe(self.release.recipe)
        self.statistics = self._work.statistics(self.release.recipe)
        remove_abandoned_scratch(self.path)
        for ending in ladder:
            self.take_in(ending)
        self._drop_incomplete()
        for ending in set(ladder) - {row.ending for row in self.release.own_rows}:
            self._claim.check(self._occupants(full_name(self.release.stem, ending, None) + self._suffix))

    def _occupants(self, name: str) -> list[Path]:
        """What lies at a size's name. In a folder, that is whatever a runtime would load with the new files."""
        place = self.path / name
        if not place.is_dir():
            return [place]
        return [place / inner for inner in names_in(place) if is_loaded_with_weights(inner)]

    def staged(self, ending: str) -> Path:
        """Where a size is made."""
        return self.work / "staged" / f"{ending}{self._suffix}"

    def save(self, release: Release) -> None:
        """The checksums never name a file that the ledger lacks, so that an edit of them always shows."""
        self._claim.check([self.path / CHECKSUMS])
        for row in self._superseded:
            self._remove(row)
        self._superseded = []
        for name, text in self._licences.items():
            write_whole(self.path / name, text)
        self._licences = {}
        (self.path / CHECKSUMS).unlink(missing_ok=True)
        release.write(self.path / ledger.NAME)
        write_whole(self.path / CHECKSUMS, release.checksums())
        self.release = self._earlier = release

    def _remove(self, row: Row) -> None:
        for path in self._files_of([row]):
            path.unlink(missing_ok=True)
            with suppress(OSError):  # A size's own folder goes with its last file.
                if path.parent != self.path:
                    path.parent.rmdir()

    def take_in(self, ending: str) -> None:
        """Moves a size in, if it is finished. The ledger is written first, so that this can be cut short anywhere."""
        staged = self.staged(ending)
        recorded = record_path(staged)
        if not recorded.exists():
            return
        record = Record.read(recorded)
        budget = record.planned and record.planned.budget
        made = [staged.parent / file.path for file in record.artifacts]
        known = next((row for row in self.release.own_rows if row.budget == budget), None)
        if all(path.exists() for path in made):
            row = self._row(record, ending, made[0] if self._suffix else staged)
            replaced = [*self._files_of([row]), *self._occupants(row.name)]
            self._claim.check(dict.fromkeys(replaced))
            for path in replaced:
                path.unlink(missing_ok=True)
            self.save(self.release.with_rows(row))
            known = row
        for path, file in zip(made, known.files if known else (), strict=False):
            if path.exists():
                (self.path / file.path).parent.mkdir(parents=True, exist_ok=True)
                path.replace(self.path / file.path)
        recorded.replace(self.work / recorded.name)

    def _row(self, record: Record, ending: str, first: Path) -> Row:
        artifact = open_artifact(first)
        name = full_name(self.release.stem, ending, artifact.label)
        return Row(
            name=name + first.name.removeprefix(ending),
            label=artifact.label,
            budget=record.planned and record.planned.budget,
            ending=ending,
            padded=bool(record.planned and record.planned.padding) or None,
            bytes=record.weight_bytes,
            files=tuple(
                File(path=name + file.path.removeprefix(ending), bytes=file.bytes, sha256=file.sha256)
                for file in record.artifacts
            ),
            overhead=(record.planned and record.planned.overhead) or artifact.overhead(None),
        )

    def _drop_incomplete(self) -> None:
        """A size leaves the release once its files have been deleted. Under --force, so does one that has changed."""
        kept = [row for row in self.release.rows if not row.budget]
        for row in self.release.own_rows:
            files = self._files_of([row])
            present = list(filter(is_present, files))
            sizes = [path.stat().st_size for path in present]
            whole = sizes == [file.bytes for file in row.files]
            if whole and (not self._force or all(map(self._is_as_written, files))):
                kept.append(row)
                continue
            if present and present != files and not self._force:
                raise InputError(
                    f"{self.path / row.name} lacks some of its files; delete the rest or give --force, and it is made "
                    "again"
                )
            self._superseded.append(row)
        self.release = self.release.model_copy(update={"rows": tuple(row for row in self.release.rows if row in kept)})

    def lacking(self, ladder: Mapping[str, Budget]) -> dict[str, Budget]:
        return _lacking(ladder, self.release.own_rows)

    def clear_staged(self) -> None:
        remove(self.work / "staged")

    def describe(self, recipe: Recipe) -> None:
        """Writes the checksums, the plot and the card."""
        release = self.release
        kind = target_named(self.release.target)
        self.save(release)
        if image := plot.plot(release.rows):
            self._claim.check([self.path / plot.NAME])
            write_whole(self.path / plot.NAME, MARKUP_SEAL.closed(image))
        path = self.path / card.NAME
        try:
            Claim(card.SEAL.is_intact, force=False).check([path])
        except OccupiedError:
            warn(f"{path} has been edited, and stays as it is; the new card is {self._work.lasting / card.NAME}")
            path = self._work.path / card.NAME
        publishing = kind.publishing_of(open_artifact(self.path / release.own_rows[0].name))
        write_whole(path, card.card(release, recipe.source, publishing, recipe.commands(release)))
        self._work.finish()


def _lacking(ladder: Mapping[str, Budget], rows: Iterable[Row]) -> dict[str, Budget]:
    """Names are compared as a file system that ignores case would."""
    made = {str(row.ending).lower(): str(row.budget) for row in rows}
    for ending, budget in ladder.items():
        check_same(made.get(ending.lower(), budget), budget)
    return {ending: budget for ending, budget in ladder.items() if ending.lower() not in made}
