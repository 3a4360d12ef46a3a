"""release.json: what a release's folder holds and how it was made. It is uploaded too, so it holds no path."""

from typing import Annotated, Literal, Self

from pydantic import Field

from ..calibration.scores import Score
from ..runtime.documents import Document, StatedSize
from ..targets import target_named
from ..targets.artifact import Overhead

NAME = "release.json"
InFolder = Annotated[str, Field(pattern=r"^[^./\\\x00-\x1f][^/\\\x00-\x1f]*(/[^./\\\x00-\x1f][^/\\\x00-\x1f]*)*$")]


class File(Document):
    path: InFolder
    bytes: StatedSize
    sha256: str


class Row(Document):
    name: str
    """Of its first file or its folder."""
    label: str | None = None
    budget: str | None = None
    """None for another's artifact, which is only compared."""
    ending: str | None = None
    """What the budget adds to its name."""
    padded: bool | None = None
    bytes: StatedSize
    files: tuple[File, ...] = ()
    overhead: Overhead | None = None
    score: Score | None = None


class Scoring(Document):
    text: str
    tokens: int
    tokens_sha256: str
    runtime: str | None = None


class Release(Document):
    release_version: Literal[1] = 1
    model: str
    stem: InFolder
    """How the names of its files begin."""
    target: str
    recipe: dict[str, str]
    """A digest of each thing that decides the bytes. Sizes are added only under the same ones."""
    scoring: Scoring | None = None
    rows: tuple[Row, ...] = ()
    """Smallest first."""

    @property
    def own_rows(self) -> list[Row]:
        """Without those that are only compared."""
        return [row for row in self.rows if row.budget]

    @property
    def repository(self) -> str:
        """The name that is suggested for it."""
        return f"{self.stem}-{target_named(self.target).publishing.ending}"

    def with_rows(self, *rows: Row) -> Self:
        """Each takes the place of one of its name and origin, and of one that has the same files."""
        kept = (earlier for earlier in self.rows if all(earlier.files != row.files for row in rows))
        by_name = {(row.name, bool(row.budget)): row for row in (*kept, *rows)}
        return self.model_copy(update={"rows": tuple(sorted(by_name.values(), key=lambda row: (row.bytes, row.name)))})

    def checksums(self) -> bytes:
        """As `sha256sum -c` reads them."""
        return "".join(f"{file.sha256}  {file.path}\n" for row in self.own_rows for file in row.files).encode()
