"""A release's folder, and the one beside it for what must not be uploaded: statistics, records and unfinished work."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from ..execution.record import Record, record_path
from ..planning.budget import Budget
from ..runtime.documents import is_present, read_bytes
from ..runtime.errors import InputError, some
from ..runtime.files import beside, remove, write_whole
from ..runtime.observer import warn
from ..sources.side_files import LEGAL
from ..targets import open_artifact, target_named
from . import card, ledger, plot
from .ledger import File, Release, Row
from .naming import check_same, full_name
from .recipe import Recipe, sha256_of

CHECKSUMS = "SHA256SUMS"


def work_folder(path: Path) -> Path:
    return beside(path.resolve(), ".work")


class ReleaseFolder:
    def __init__(self, path: Path, fresh: Release) -> None:
        """`fresh` is the release that would begin here."""
        self.path, self._suffix = path, target_named(fresh.target).suffix
        self.work = work_folder(path) / hashlib.sha256(ascii(fresh.recipe).encode()).hexdigest()[:12]
        self.release = Release.read(path / ledger.NAME) if is_present(path / ledger.NAME) else fresh
        before, now = self.release.recipe, fresh.recipe
        if changed := [key for key in before | now if before.get(key) != now.get(key)]:
            raise InputError(
                f"{path} holds a release for which {some(changed)} differed, and its files would not be comparable; "
                "give what its card's command gives, or another -o"
            )
        if self.release is fresh and (taken := [name for name in (CHECKSUMS, plot.NAME) if is_present(path / name)]):
            raise InputError(f"{path / taken[0]}: a release would replace it; move it, or give another -o")
        self.work.mkdir(parents=True, exist_ok=True)

    def staged(self, ending: str) -> Path:
        """Where a size is made."""
        return self.work / "staged" / f"{ending}{self._suffix}"

    def save(self, release: Release) -> None:
        self.release = release
        release.write(self.path / ledger.NAME)

    def take_in(self, ending: str) -> None:
        """Moves a size in, if it is finished. The ledger is written first, so that this can be cut short anywhere."""
        if not (recorded := record_path(staged := self.staged(ending))).exists():
            return
        record = Record.read(recorded)
        budget, made = record.planned and record.planned.budget, [staged.parent / one.path for one in record.artifacts]
        known = next((row for row in self.release.own if row.budget == budget), None)
        if all(path.exists() for path in made):
            row = self._row(record, ending, made[0] if self._suffix else staged)
            ours = {one.path for one in known.files} if known else set()
            if taken := [one.path for one in row.files if one.path not in ours and is_present(self.path / one.path)]:
                raise InputError(f"{self.path / taken[0]}: the release needs this name; move the file, and run again")
            self.save(self.release.with_rows(known := row))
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
                File(path=name + one.path.removeprefix(ending), bytes=one.bytes, sha256=one.sha256)
                for one in record.artifacts
            ),
            overhead=(record.planned and record.planned.overhead) or artifact.overhead(None),
        )

    def drop_deleted(self) -> None:
        """A size whose files have all been deleted leaves the release. One that has been changed is refused."""
        kept = []
        for row in self.release.rows:
            there = [one for one in row.files if is_present(self.path / one.path)] if row.budget else []
            if wrong := [one for one in there if sha256_of(self.path / one.path) != one.sha256]:
                raise InputError(f"{self.path / wrong[0].path} has changed; move it away, and it is made again")
            if there and len(there) < len(row.files):
                raise InputError(
                    f"{self.path / row.name} lacks some of its files; delete the rest, and it is made again"
                )
            kept += [row] * bool(there or not row.budget)
        self.release = self.release.model_copy(update={"rows": tuple(kept)})

    @property
    def finished(self) -> bool:
        return bool(self.release.own) and not (self.work / "staged").exists()

    def lacking(self, ladder: Mapping[str, Budget]) -> dict[str, Budget]:
        """Names are compared as a file system that ignores case would."""
        made = {str(row.ending).lower(): str(row.budget) for row in self.release.own}
        for ending, budget in ladder.items():
            check_same(made.get(ending.lower(), budget), budget)
        return {ending: budget for ending, budget in ladder.items() if ending.lower() not in made}

    def clear_staged(self) -> None:
        remove(self.work / "staged")

    def describe(self, recipe: Recipe) -> None:
        """Writes the checksums, the plot, the licence and the card."""
        release, kind, checkpoint = self.release, target_named(self.release.target), recipe.model.checkpoint
        self.save(release)
        write_whole(self.path / CHECKSUMS, release.checksums())
        if image := plot.plot(release.rows):
            write_whole(self.path / plot.NAME, image)
        for name, path in checkpoint.side_paths().items():
            if LEGAL.fullmatch(name) and not is_present(self.path / name):
                write_whole(self.path / name, read_bytes(path))
        path = self.path / card.NAME
        if is_present(path) and not card.is_unedited(read_bytes(path)):
            warn(f"{path} has been edited, and stays as it is; the new card is {work_folder(self.path) / card.NAME}")
            path = work_folder(self.path) / card.NAME
        write_whole(path, card.card(release, recipe.source, kind.customs, recipe.commands(release)))
