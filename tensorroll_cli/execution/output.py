"""An artifact's place: what lies there now, and whether a run may replace it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..runtime.claims import Claim, check_file_output, check_place
from ..runtime.errors import InputError
from ..runtime.files import HIDDEN, file_named, partial_of, sha256_of
from ..runtime.jobs import Resources
from ..sources.gguf.parts import named_parts, whole_path
from ..sources.side_files import is_loaded_with_weights
from ..targets import find_artifact
from ..targets.target import Target
from .record import Record, RecordedFile, failure_path, is_record, record_path
from .verification import is_intact

_OF_THE_SYSTEM = ("lost+found", ".DS_Store")


class Output:
    """The path that the user gave for an artifact, with what an earlier run has left there."""

    def __init__(self, path: str | Path, target: type[Target] | None, inputs: Sequence[Path], force: bool) -> None:
        """Refuses a place that cannot be written without loss. Without a `target`, it is one file."""
        self.is_folder = bool(target and not target.suffix)
        self.path = Path(path) if self.is_folder else file_named(path)
        self._inputs = inputs
        self._claim = Claim(self._is_as_written, force)
        self._read_records()
        if self.is_folder:
            self._check_folder()
        self.check()

    def _check_folder(self) -> None:
        if self.path.name in ("", ".."):
            raise InputError(f"{self.path}: the output folder is replaced whole; give it a name of its own")
        if self.path.is_symlink() or (self.path.exists() and not self.path.is_dir()):
            raise InputError(f"{self.path}: the output is a folder, and this is a file or a link; give another -o")
        check_place(self.path, self._inputs)

    def _read_records(self) -> None:
        """A run that was killed as its files took their places has left their record unfinished."""
        self._recorded: list[RecordedFile] = []
        if self.path.name not in ("", ".."):
            for record in (record_path(self.path), partial_of(record_path(self.path))):
                with suppress(InputError):
                    self._recorded += Record.read(record).artifacts

    def check(self, parts: Sequence[Path] = ()) -> None:
        """Fails unless what is there may still be replaced. `parts` are a split file's paths, once they are known."""
        files = [record_path(self.path), failure_path(self.path)]
        if not self.is_folder:
            files = [*self.earlier_files(), *parts, *files]
        for file in files:
            check_file_output(file, self._inputs)
        self._claim.check(dict.fromkeys([*self.folder_contents(), *files]))

    def check_split(self) -> None:
        """Checks the parts that an earlier split file has left, before the number of new parts is known."""
        self.check(named_parts(self.path))

    def folder_contents(self) -> list[Path]:
        """The files in the output folder, but for our unfinished work and what the system keeps there."""
        if not self.is_folder:
            return []
        entries = [path for path in self.path.glob("*") if not path.name.startswith((HIDDEN, *_OF_THE_SYSTEM))]
        inner = [path for entry in entries if not entry.is_symlink() for path in entry.rglob("*")]
        return sorted(path for path in (*entries, *inner) if path.is_symlink() or not path.is_dir())

    def earlier_files(self) -> list[Path]:
        """The files that go when the output is replaced. Under --force, a folder keeps what no runtime would load."""
        recorded = [self.path.parent / file.path for file in self._recorded]
        if not self.is_folder:
            parts = [path for path in recorded if whole_path(path) == whole_path(self.path)]
            return list(dict.fromkeys([self.path, *parts]))
        return [
            path
            for path in self.folder_contents()
            if path in recorded
            or is_loaded_with_weights(path.relative_to(self.path).as_posix())
            or self._is_unchanged_companion(path)
        ]

    def _is_as_written(self, file: Path) -> bool:
        if file in (record_path(self.path), failure_path(self.path)):
            return is_record(file)
        size = file.stat().st_size
        digests = {recorded.sha256 for recorded in self._recorded if recorded.bytes == size}
        if digests and sha256_of(file) in digests:
            return True
        return self._is_unchanged_companion(file) or self._has_intact_checksums(file)

    def _is_unchanged_companion(self, file: Path) -> bool:
        with suppress(InputError):
            earlier = find_artifact(self.path) if self.is_folder else None
            digest = earlier.companions().get(file.relative_to(self.path).as_posix()) if earlier else None
            return bool(digest) and sha256_of(file) == digest
        return False

    def _has_intact_checksums(self, file: Path) -> bool:
        with suppress(InputError):
            earlier = find_artifact(file)
            return earlier is not None and file in earlier.ours and is_intact(earlier, file, Resources())
        return False
