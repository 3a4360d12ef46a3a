"""Where a program's files are made, and how they take their places once all are whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..ir.program import ProgramManifest
from ..runtime.errors import InputError
from ..runtime.files import is_fixed_folder, partial_of, remove, scratch_of, sync
from ..sources.gguf.parts import part_path
from .output import Output
from .record import record_path


class Destination:
    """The files of an artifact that has several are made in the folder OUT.partial."""

    def __init__(self, manifest: ProgramManifest, output: Output) -> None:
        self._output, self._path, self.files = output, output.path, manifest.files
        self.root = partial_of(output.path).absolute()
        names = [file.name for file in self.files or ()]
        self.unfinished = [self.root / name for name in names] or [self.root]
        if output.is_folder:
            self.finished = [output.path / name for name in names]
            self._parts = []
            return
        if nested := [name for name in names if "/" in name]:
            raise InputError(f"the program puts {nested[0]} in a folder, but its output is none; run `lower` again")
        self._parts = [part_path(output.path, name) for name in names]
        self.finished = self._parts or [output.path]
        output.check(self._parts)

    def label(self, index: int) -> str:
        """That file's path as the record gives it: relative to the record's folder."""
        return self.finished[index].relative_to(self._path.parent).as_posix()

    @contextmanager
    def filling(self, afresh: bool) -> Iterator[None]:
        """Once the block has finished, the files take their places. After a failure they stay, for the next run."""
        if afresh:  # New files, which no worker of an earlier run can still have open.
            remove(self.root)
        if self.files:
            self.root.mkdir(exist_ok=True)
            for path in self.unfinished:
                path.parent.mkdir(exist_ok=True)
        yield
        sync(self.root)
        self._output.check(self._parts)
        earlier = self._output.earlier_files()
        if self._output.is_folder and not is_fixed_folder(self._path) and earlier == self._output.folder_contents():
            self._swap_folder()
        else:
            self._replace_files(earlier)

    def _swap_folder(self) -> None:
        set_aside = scratch_of(self._path) / "earlier"
        remove(set_aside)
        set_aside.parent.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            self._path.rename(set_aside)
        record_path(self._path).unlink(missing_ok=True)
        self.root.rename(self._path)
        remove(set_aside)

    def _replace_files(self, earlier: list[Path]) -> None:
        """Runtimes open the first of several files, so that one is removed first and put in place last."""
        for path in (*self.finished[:1], *earlier):
            if self.files or path != self._path:
                path.unlink(missing_ok=True)
        record_path(self._path).unlink(missing_ok=True)
        for unfinished, finished in reversed(list(zip(self.unfinished, self.finished, strict=True))):
            finished.parent.mkdir(exist_ok=True)
            unfinished.replace(finished)
        remove(self.root)

    @contextmanager
    def opened(self, index: int) -> Iterator[int]:
        descriptor = os.open(self.unfinished[index], os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
