"""Where a program's files are made, and how they take their places once all are whole."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..ir.program import Manifest
from ..runtime.errors import InputError, some
from ..runtime.files import check_output, check_place, partial_of, remove, scratch_of, sync
from ..sources.gguf.parts import part_path, whole_path
from ..targets import find_artifact, target_named
from .record import Record, record_path


def check_folder(output: Path, inputs: Iterable[Path]) -> None:
    """It will be replaced whole, so it may hold nothing but an earlier output."""
    if output.name in ("", ".."):
        raise InputError(f"{output}: the output folder is replaced whole; give it a name of its own")
    if output.is_symlink() or (output.exists() and not output.is_dir()):
        raise InputError(f"{output}: the output is a folder, and this is a file or a link; give another -o")
    if output.is_mount():
        raise InputError(f"{output}: a mount point cannot be replaced; give a folder in it, such as {output / 'model'}")
    check_place(output, inputs)
    ours = {path.relative_to(output).as_posix() for path in _recorded(output) if output in path.parents}
    if earlier := find_artifact(output):
        ours |= {path.name for path in earlier.ours}
        with suppress(InputError):
            ours |= earlier.companions().keys()
    ours |= {name.partition("/")[0] for name in ours}
    held = [*output.glob("*"), *(one for path in output.glob("*") if path.name in ours for one in path.glob("*"))]
    if others := sorted({path.relative_to(output).as_posix() for path in held} - ours):
        raise InputError(
            f"{output}: it is replaced whole, and holds {some(others)}, which tensorroll did not write; "
            "move that away, or give another -o"
        )


def _recorded(output: Path) -> list[Path]:
    """The files of an earlier output; a record can name no others."""
    with suppress(InputError):
        paths = [output.parent / one.path for one in Record.read(record_path(output)).artifacts]
        return [
            path
            for path in paths
            if (output in path.parents[:2] and ".." not in path.parts[-2:]) or whole_path(path) == whole_path(output)
        ]
    return []


class Destination:
    """The files of an artifact that has several are made in the folder OUT.partial."""

    def __init__(self, manifest: Manifest, output: Path) -> None:
        self._output, self._is_folder, self.files = output, not target_named(manifest.target).suffix, manifest.files
        self.root = partial_of(output).absolute()
        names = [file.name for file in self.files or ()]
        if not self._is_folder and (nested := [name for name in names if "/" in name]):
            raise InputError(f"the program puts {nested[0]} in a folder, but its output is none; run `lower` again")
        self.unfinished = [self.root / name for name in names] or [self.root]
        self.finished = [output / name if self._is_folder else part_path(output, name) for name in names] or [output]
        for path in () if self._is_folder else self.finished:
            # The statistics of `quantize --calibrate` lie in the scratch folder by design.
            check_output(
                path, [one for one in manifest.ir.guide_files.paths if one.parent != scratch_of(output).absolute()]
            )

    def label(self, index: int) -> str:
        """Relative to the record's folder."""
        return self.finished[index].relative_to(self._output.parent).as_posix()

    @contextmanager
    def filling(self, afresh: bool) -> Iterator[None]:
        """The unfinished files stay after a failure, for the next run."""
        if afresh:  # New files, which no worker of an earlier run can still have open.
            remove(self.root)
        if self.files:
            self.root.mkdir(exist_ok=True)
            for path in self.unfinished:
                path.parent.mkdir(exist_ok=True)
        yield
        sync(self.root)
        if self._is_folder:
            check_folder(self._output, ())
        stale = [path for path in _recorded(self._output) if path not in self.finished or self.files]
        stale += [self._output] * bool(self.files)  # It would hide the parts that stand for it.
        record_path(self._output).unlink(missing_ok=True)
        if self._is_folder:
            self._swap_folder()
            return
        # The first part is the one that is loaded: it is the first to go and the last to come.
        for path in [*self.finished[: len(self.files or ()) and 1], *stale]:
            path.unlink(missing_ok=True)
        for unfinished, finished in reversed(list(zip(self.unfinished, self.finished, strict=True))):
            unfinished.replace(finished)
        remove(self.root)

    def _swap_folder(self) -> None:
        remove(earlier := scratch_of(self._output) / "earlier")
        earlier.parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            self._output.rename(earlier)
        self.root.rename(self._output)
        remove(earlier)

    @contextmanager
    def opened(self, index: int) -> Iterator[int]:
        descriptor = os.open(self.unfinished[index], os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
