"""The program: ops placed on back ends, and every byte's place in the artifact."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt

from ..documents import Document
from ..errors import InputError
from ..files import write_whole
from ..formats import FormatName
from .ops import Ir

MANIFEST, HEADER = "program.json", "header.bin"


class Output(Document):
    """Where one EMIT's bytes go. Each window of `piece_rows` rows is a piece, made on its own."""

    seq: NonNegativeInt
    tensor: str
    format: FormatName
    shape: tuple[int, ...]
    offset: NonNegativeInt
    bytes: NonNegativeInt
    piece_rows: PositiveInt


class Manifest(Document):
    program_version: Literal[1] = 1
    backend: str
    bytes: int
    header_sha256: str
    outputs: tuple[Output, ...]
    placement: tuple[str, ...]
    """The back end of each op."""
    ir: Ir


@dataclass(frozen=True)
class Program:
    manifest: Manifest
    header: bytes

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        manifest, path = Manifest.read(Path(folder, MANIFEST)), Path(folder, HEADER)
        header = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(header).hexdigest() != manifest.header_sha256:
            raise InputError(f"{path}: missing, or not the one that {MANIFEST} was written with; run `lower` again")
        return cls(manifest, header)

    def write(self, folder: str | Path) -> None:
        write_whole(Path(folder, HEADER), self.header)
        self.manifest.write(Path(folder, MANIFEST))
