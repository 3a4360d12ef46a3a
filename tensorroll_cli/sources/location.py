"""From a MODEL argument to a folder on this host, and the identity that artifacts carry."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..runtime.documents import Document
from ..runtime.errors import InputError
from . import hub
from .card import HUB_ID, Card, is_commit, read_card
from .safetensors.shards import INDEX


class Source(Document):
    model: str
    """An absolute path or a Hub id. It never goes into an artifact."""
    name: str
    revision: str | None = None
    license: str | None = None
    card: Card | None = None
    adapter: "Source | None" = None
    """The one that is merged into it."""

    @property
    def hub_revision(self) -> str | None:
        return None if Path(self.model).is_absolute() else self.revision

    @property
    def hub_id(self) -> str | None:
        """Where it comes from the Hub, or from the Hub's cache."""
        return self.name if self.revision else None

    @property
    def title(self) -> str:
        """Its name, or that of what an adapter makes of it."""
        if not self.adapter:
            return self.name
        base, adapter = (source.name.rpartition("/")[2] for source in (self, self.adapter))
        return self.adapter.name if base.lower() in adapter.lower() else f"{base}-{adapter}"

    @property
    def licenses(self) -> list[str]:
        """Its own and its adapter's, which both hold."""
        return list(dict.fromkeys(filter(None, (self.license, self.adapter.license if self.adapter else None))))

    @property
    def languages(self) -> list[str]:
        cards = (source.card for source in (self.adapter, self) if source and source.card)
        return list(dict.fromkeys(language for card in cards for language in card.languages or ()))

    @property
    def facts(self) -> dict[str, str]:
        """What an artifact says of it."""
        facts = {"name": self.title, "revision": self.revision, "license": " AND ".join(self.licenses)}
        return {key: value for key, value in facts.items() if value}


@dataclass(frozen=True)
class Location:
    source: Source
    folder: Path
    file: Path | None = None
    """The one that was named, if one was."""


def locate(model: str, revision: str | None) -> Location:
    path = Path(os.path.abspath(os.path.expanduser(model)))  # noqa: PTH100, PTH111 (links must stay unresolved)
    if not model or not path.exists():
        if not re.fullmatch(HUB_ID, model) or path.suffix in (".safetensors", ".json", ".gguf"):
            raise InputError(f"{model}: no such file or folder; give a checkpoint's folder or file, or a Hub id")
        folder = hub.fetch_side_files(model, revision)
        return Location(_source(model, model, folder.name, folder), folder)
    if revision:
        raise InputError(f"--revision picks a Hub revision, but {model} is a local path; leave it out")

    if path.is_dir():
        folder, file = path, None
    else:
        folder, file = path.parent, None if path.name == INDEX else path
    name = (
        file.stem
        if file and not re.fullmatch(r"model(-\d+-of-\d+)?|adapter_(model|config)", file.stem)
        else folder.name
    )
    if cached := re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$", folder.as_posix()):
        name = cached[1].replace("--", "/")
        revision = cached[2]
    elif repository := (hub.cached_repository(name) if is_commit(name) else None):  # A copy of such a folder.
        name, revision = repository, name
    return Location(_source(str(path), name, revision, folder), folder, file)


def _source(model: str, name: str, revision: str | None, folder: Path) -> Source:
    license, card = read_card(folder)
    return Source(model=model, name=name, revision=revision, license=license, card=card)
