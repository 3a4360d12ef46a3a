"""The memory and the disk that a job takes, worked out and checked before any weight is read."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .files import check_space
from .jobs import Resources
from .memory import Footprint, Memory
from .parallel import largest

_LATER_STAGES_BYTES = 12 << 20
"""Their code and their documents' validators, which come as they are first used."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """In bytes."""

    local_steps: tuple[Footprint, ...] = ()
    shared_steps: tuple[Footprint, ...] = ()
    """Those that go to a cluster's workers, where there is a cluster."""
    bookkeeping: int = 0
    """Memory that is held from some point to the end."""
    libraries: int = 0
    """The same, for code that is paged in once, however many steps use it."""
    files: int = 0
    """What stays on the disk until the job ends, or for good."""
    scratch: int = 0
    """What is on the disk beside that for a while."""

    def then(self, later: "Needs") -> "Needs":
        most_on_disk = max(self.scratch, later.files + later.scratch)
        return Needs(
            local_steps=self.local_steps + later.local_steps,
            shared_steps=self.shared_steps + later.shared_steps,
            bookkeeping=self.bookkeeping + later.bookkeeping,
            libraries=max(self.libraries, later.libraries),
            files=self.files + later.files,
            scratch=most_on_disk - later.files,
        )

    def check(self, resources: Resources, begun: Iterable[Path] = ()) -> None:
        """Fails unless there is enough memory, here and on any workers, and enough disk beside the output."""
        if resources.cluster:
            step = largest(self.shared_steps)
            resources.cluster.require(Footprint(step.bytes + _LATER_STAGES_BYTES, step.what))
        self.check_memory(resources.memory, on_a_cluster=resources.cluster is not None)
        if resources.journal:
            self.check_disk(resources.journal.output, begun)

    def check_memory(self, memory: Memory, on_a_cluster: bool = False) -> None:
        """A refusal names a cap that is enough for every step."""
        steps = self.local_steps if on_a_cluster else self.local_steps + self.shared_steps
        memory.admit(largest(steps), self.bookkeeping + self.libraries + _LATER_STAGES_BYTES)

    def check_disk(self, output: Path, begun: Iterable[Path] = ()) -> None:
        """`begun` is what an earlier run has left of the job."""
        check_space(output, self.files + self.scratch, begun)
