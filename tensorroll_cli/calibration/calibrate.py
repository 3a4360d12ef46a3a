"""From a checkpoint to its statistics file."""

import shutil
from pathlib import Path

import torch

from ..models import Model
from ..planning.fingerprints import fingerprints
from ..planning.statistics import Manifest, MatrixEntry, Statistics, weights_digest, writing
from ..runtime.errors import some
from ..runtime.files import check_space, partial_of
from ..runtime.jobs import Resources
from ..runtime.journal import stamp
from ..runtime.memory import Footprint
from ..runtime.observer import warn
from ..sources.scan import digest, refuse_non_finite, scan
from .network import Network, torch_session
from .products import Stack
from .progress import Progress
from .sampling import opened_with, write_text
from .sizes import Sizes, claim
from .sweep import Sweep
from .text import Text

SEQUENCES, LENGTH = 64, 224


def checked_digests(network: Network, resources: Resources) -> dict[str, str]:
    """Of the checkpoint's tensors that it uses, which must be finite."""
    scans = scan(
        list({one.name: one for name in network.shapes for one in network.weights.sources(name)}.values()), resources
    )
    for name, found in scans.items():
        refuse_non_finite(name, found.non_finite)
    return {name: weights_digest(found.chunks) for name, found in scans.items()}


class Calibration:
    def __init__(self, model: Model, text: Path | None, resources: Resources) -> None:
        """Reads the text, and none of the weights."""
        self._model, self._text, self._resources = model, text, resources
        with torch_session(resources.threads) as device:
            self._network = network = Network(model, "calibrated", device)
        words, length = Text(model, network.shapes[network.embedding][0]), min(LENGTH, network.context)
        tokens = words.file_windows(text, length, SEQUENCES, spread=True) if text else None
        self._tokens = (opened_with(words.openings(SEQUENCES), length) if tokens is None else tokens).to(device)
        if (count := self._tokens.numel()) < SEQUENCES * length:
            warn(f"{text}: its sequences hold {count:,} tokens of the {SEQUENCES * length:,} wanted, so damping rises")

    @property
    def _sizes(self) -> Sizes:
        return Sizes(self._network, self._tokens.numel())

    @property
    def footprint(self) -> Footprint:
        return max([self._sizes.sweeping(), *([] if self._text else [self._sizes.writing(SEQUENCES)])])

    def write(self, output: Path) -> Manifest:
        journal, network, memory = self._resources.journal, self._network, self._resources.memory
        assert journal, "its place in the work is kept there"
        room, digests = claim(memory, self.footprint), checked_digests(network, self._resources)
        kept = journal.section("Calibrating", {"the text": digest(self._tokens.cpu().numpy())}, as_asked=False)
        if kept.done.get("finished") == stamp(output):
            return Statistics(output).manifest
        with torch_session(self._resources.threads):
            foreseen = self.footprint
            network.trace()
        room = claim(memory, self.footprint) if self.footprint > foreseen else room
        ends = (network.weights.sources(name) for name in (network.embedding, network.head))
        manifest = self._manifest(digests, tied := len({digests[one.name] for own in ends for one in own}) == 1)
        folder, kept.data = journal.folder / "activations", partial_of(output)
        with torch_session(self._resources.threads), writing(output, manifest, resumable=True) as writer:
            progress = Progress(folder, kept, journal.commit)
            check_space(output, writer.bytes + self._sizes.on_disk(not self._text), folder.iterdir())
            earlier = [name for name in manifest.matrices if name in kept.done]
            if not (all(writer.keep(name, MatrixEntry(**kept.done[name])) for name in earlier) and progress.resume()):
                warn(f"what an earlier run left of {output} is damaged, so calibration starts afresh")
            for found in self._sweep(progress, room).statistics(tied):
                name, prints = self._name(found.name, found.number), fingerprints(found.values.cpu().numpy())
                kept.add(name, writer.add(name, found.statistics, prints).as_json())
                del found
        kept.add("finished", stamp(output))
        journal.commit()
        shutil.rmtree(folder)
        if idle := [name for name, one in writer.manifest.matrices.items() if not one.samples and "expert" in name]:
            warn(f"no token reached {some(idle)}, so they have no statistics; a more varied --text may reach them")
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
        shapes = {self._name(name, at): one.shape for name, one in stacks.items() for at in range(one.length)}
        return Manifest(
            model=source.name,
            revision=source.revision,
            text=self._text.name if self._text else "written by the model",
            tokens=self._tokens.numel(),
            matrices={name: MatrixEntry(weights=digests.get(name, ""), shape=shape) for name, shape in shapes.items()},
            others={name: digest for name, digest in digests.items() if name not in shapes},
            settings=self._model.settings,
        )

    def _sweep(self, progress: Progress, room: int) -> Sweep:
        """All chance is drawn at the start, so that a resumed run meets the same."""
        network, tokens, generator = self._network, self._tokens, torch.Generator().manual_seed(0)
        if not self._text:
            room = torch.cuda.mem_get_info()[0] // 2 if network.device.type == "cuda" else room
            points = torch.rand(tokens.shape[1] - 1, len(tokens), generator=generator)
            write_text(network, tokens, points, progress, max(room - self._sizes.writing(len(tokens)).bytes, 0))
        return Sweep(network, tokens, torch.rand(tokens.shape, generator=generator), progress)
