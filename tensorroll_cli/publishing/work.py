"""What a release must not upload: its statistics, its records and its unfinished sizes."""

import hashlib
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from ..runtime.files import beside, bytes_taken, locked, remove, work_place
from ..runtime.observer import note
from ..runtime.sizes import show_size

_STATISTICS, _DIGITS = "model.stats", 12


class WorkFolder(ExitStack):
    """DIR.work, with a folder in it for the recipe. Where DIR is a mount point, it lies within until the end."""

    def __init__(self, release: Path) -> None:
        super().__init__()
        self._release = release
        self.path = work_place(release.resolve(), ".work")
        self.lasting = beside(release.resolve(), ".work")

    def __enter__(self) -> Self:
        self.enter_context(locked(self.path / "lock", self._release))
        self.callback(self._remove_if_unused)
        return self

    def _remove_if_unused(self) -> None:
        with suppress(OSError):
            (self.path / "lock").unlink()
            self.path.rmdir()

    def _recipes(self) -> list[Path]:
        return list(self.path.glob("[0-9a-f]" * _DIGITS))

    @property
    def has_staged_sizes(self) -> bool:
        return any((folder / "staged").exists() for folder in self._recipes())

    def contents(self, with_statistics: bool) -> list[Path]:
        paths = [path for folder in self._recipes() for path in folder.iterdir()]
        return [path for path in paths if with_statistics or path.name != _STATISTICS]

    def statistics(self, recipe: Mapping[str, str]) -> Path:
        """Where they are, or are to be written."""
        kept = self.lasting / _name_of(recipe) / _STATISTICS
        return kept if kept.exists() else self.path / _name_of(recipe) / _STATISTICS

    def for_recipe(self, recipe: Mapping[str, str]) -> Path:
        """Removes the work for any other, which no run could use while this release is in the folder."""
        folder = self.path / _name_of(recipe)
        for other in self._recipes():
            if other != folder:
                if taken := bytes_taken([other]):
                    note(f"the model, the text or an option has changed, so {show_size(taken)} in {other} is removed")
                remove(other)
        folder.mkdir(exist_ok=True)
        return folder

    def finish(self) -> None:
        """Leaves nothing in the folder that is uploaded. What finds no room beside that is given up."""
        if self.path == self.lasting:
            return
        try:
            shutil.copytree(self.path, self.lasting, dirs_exist_ok=True, ignore=shutil.ignore_patterns("lock"))
        except OSError:
            for folder in self._recipes():
                with suppress(OSError):
                    remove(self.lasting / folder.name)
            note(f"{self.lasting} cannot be written, so the statistics are not kept; adding a size calibrates again")
        remove(self.path)


def _name_of(recipe: Mapping[str, str]) -> str:
    return hashlib.sha256(ascii(recipe).encode()).hexdigest()[:_DIGITS]
