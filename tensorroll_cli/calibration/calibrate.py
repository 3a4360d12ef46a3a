"""From a checkpoint to its statistics file."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from ..models import Model
from ..planning.fingerprints import fingerprints
from ..planning.statistics import Manifest, MatrixEntry, Statistics, weights_digest, writing
from ..runtime.errors import InputError, some
from ..runtime.files import check_space, partial_of
from ..runtime.jobs import Resources
from ..runtime.journal import stamp
from ..runtime.memory import Footprint, resident
from ..runtime.observer import warn
from ..sources.scan import digest, refuse_non_finite, scan, window_rows
from .corpus import MOST_CHARACTERS_A_TOKEN, reading_footprint
from .devices import torch_session
from .network import Network
from .products import Stack
from .progress import Progress
from .sampling import opened_with, write_text
from .sizes import Sizes, claim
from .sweep import Sweep
from .text import FEWEST_TOKENS, Text
from .text_files import unpacked_size

SEQUENCES, LENGTH = 64, 224
_LITTLE = 100 << 20
"""A smaller need is left to the later check, which names a cap that is enough for everything."""


def checked_digests(network: Network, resources: Resources) -> dict[str, str]:
    """Of the checkpoint's tensors that it uses, which must be finite."""
    scans = scan(
        list({one.name: one for name in network.shapes for one in network.weights.sources(name)}.values()), resources
    )
    for name, found in scans.items():
        refuse_non_finite(name, found.non_finite)
    return {name: weights_digest(found.chunks) for name, found in scans.items()}


class Calibration:
    def __init__(
        self, model: Model, texts: Sequence[Path], tokens: int | None, device: str, resources: Resources
    ) -> None:
        """Reads the texts, and none of the weights."""
        self._model, self._texts, self._resources = model, texts, resources
        if tokens is not None and tokens < FEWEST_TOKENS:
            raise InputError(f"--tokens {tokens}: give {FEWEST_TOKENS} or more; the default is {SEQUENCES * LENGTH}")
        with torch_session(resources.threads):
            self._network = network = Network(model, "calibrated", device)
        words = Text(model, network.shapes[network.embedding][0], resources.memory)
        length = min(LENGTH, network.context)
        if tokens:  # As long as they can be, for a total that is near.
            length = tokens // (sequences := -(-tokens // length))
        else:
            sequences = SEQUENCES
        # Before any of them is made. A text may have fewer than were asked for.
        most = unpacked_size(texts, sequences * length * MOST_CHARACTERS_A_TOKEN) // MOST_CHARACTERS_A_TOKEN
        sizes = Sizes(network, most if texts else sequences * length)
        early = max([Footprint(0), *map(reading_footprint, texts), *[sizes.sweeping()] * bool(tokens)])
        if early.bytes > max(resources.memory.cap - resident(), _LITTLE):
            claim(resources.memory, early)
        found = (
            words.shared_windows(texts, length, sequences) if texts else opened_with(words.openings(sequences), length)
        )
        self._tokens = found.to(device)
        if (count := found.numel()) < (wanted := sequences * length):
            warn(f"{some(map(str, texts))}: they give {count:,} tokens of the {wanted:,} wanted, so damping rises")

    @property
    def _sizes(self) -> Sizes:
        return Sizes(self._network, self._tokens.numel())

    @property
    def footprint(self) -> Footprint:
        sizes = self._sizes
        return max([sizes.tracing(), sizes.sweeping(), *([] if self._texts else [sizes.writing(len(self._tokens))])])

    def write(self, output: Path) -> Manifest:
        journal, network, memory = self._resources.journal, self._network, self._resources.memory
        assert journal, "its place in the work is kept there"
        room, digests = claim(memory, self.footprint), checked_digests(network, self._resources)
        facts = {"the text": digest(self._tokens.cpu().numpy()), "the precision": str(network.dtype)}
        kept = journal.section("Calibrating", facts, as_asked=False)
        if kept.done.get("finished") == stamp(output):
            return Statistics(output).manifest
        with torch_session(self._resources.threads):
            foreseen = self.footprint
            network.trace()
            network.narrow()
        room = claim(memory, self.footprint) if self.footprint > foreseen else room
        ends = (network.weights.sources(name) for name in (network.embedding, network.head))
        manifest = self._manifest(digests, tied := len({digests[one.name] for own in ends for one in own}) == 1)
        idle = list[str]()
        folder, kept.data = journal.folder / "activations", partial_of(output)
        with torch_session(self._resources.threads), writing(output, manifest, resumable=True) as writer:
            progress = Progress(folder, kept, journal.commit)
            check_space(output, writer.bytes + self._sizes.on_disk(not self._texts), folder.iterdir())
            earlier = [name for name in manifest.matrices if name in kept.done]
            if not (all(writer.keep(name, MatrixEntry(**kept.done[name])) for name in earlier) and progress.resume()):
                warn(f"what an earlier run left of {output} is damaged, so calibration starts afresh")
            for found in self._sweep(progress, room).statistics(tied):
                name, each = self._name(found.name, found.number), window_rows(found.values.shape)
                prints = fingerprints(band.float().cpu().numpy() for band in torch.split(found.values, each))
                kept.add(name, writer.add(name, found.statistics, prints).as_json())
                idle += [name] * (not found.reached and "expert" in name)
                del found
        kept.add("finished", stamp(output))
        journal.commit()
        shutil.rmtree(folder)
        if idle:
            warn(f"no token chose {some(idle)}; a more varied --text, or more --tokens, may reach them")
        return writer.manifest

    def _name(self, parameter: str, number: int) -> str:
        """A matrix that is simply a tensor of the checkpoint has that tensor's name."""
        stack, source = self._network.stacks.get(parameter), self._network.weights.sole_source(parameter)
        return source.name if source and not (stack and stack.length > 1) else f"{parameter}#{number}"

    def _manifest(self, digests: dict[str, str], tied: bool) -> Manifest:
        network, source = self._network, self._model.source
        rows, width = network.shapes[network.embedding]
        stacks = (
            dict.fromkeys([network.embedding, *[network.head] * (not tied)], Stack(1, (rows, width))) | network.stacks
        )
        each = {self._name(name, at): one for name, one in stacks.items() for at in range(one.length)}
        return Manifest(
            model=source.name,
            revision=source.revision,
            text=", ".join(path.absolute().name for path in self._texts) or "written by the model",
            tokens=self._tokens.numel(),
            matrices={
                name: MatrixEntry(weights=digests.get(name, ""), shape=one.shape, rank=one.rank)
                for name, one in each.items()
            },
            others={name: digest for name, digest in digests.items() if name not in each},
            settings=self._model.settings,
        )

    def _sweep(self, progress: Progress, room: int) -> Sweep:
        """All chance is drawn at the start, so that a resumed run meets the same."""
        network, tokens, generator = self._network, self._tokens, torch.Generator().manual_seed(0)
        recorded = False
        if not self._texts:
            points = torch.rand(tokens.shape[1] - 1, len(tokens), generator=generator)
            recorded = write_text(network, tokens, points, progress, room)
        return Sweep(network, tokens, torch.rand(tokens.shape, generator=generator), progress, recorded)
