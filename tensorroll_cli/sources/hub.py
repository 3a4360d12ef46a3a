"""Fetching from the Hugging Face Hub only the files that are read."""

from glob import escape
from pathlib import Path

from ..runtime.errors import InputError
from .safetensors.shards import INDEX, SINGLE, read_index

COMPANION_FILES = (
    "LICENSE",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
"""Those that a quantized folder takes along unchanged."""
SIDE_FILES = (INDEX, "README.md", "adapter_config.json", "config.json", *COMPANION_FILES)


def fetch_side_files(repo: str, revision: str | None) -> Path:
    """The cache's folder for this revision; its name is the commit."""
    return _fetch(repo, revision, list(SIDE_FILES))


def fetch_weights(repo: str, commit: str, folder: Path) -> None:
    wanted = sorted(set(read_index(folder / INDEX).values())) if (folder / INDEX).exists() else [SINGLE]
    for patterns in ([escape(name) for name in wanted], ["*.safetensors"]):
        if not all((folder / name).exists() for name in wanted):
            _fetch(repo, commit, patterns)


def _fetch(repo: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # The client lets its HTTP library's errors through, and has changed that library.
        cause = " ".join(str(error).split("\n\n")[0].split())[:200]
        raise InputError(
            f"{repo}: no such file or folder here, and the Hub did not supply it ({cause}); "
            "check the name, the revision and the network, and run `hf auth login` for a gated model"
        ) from error
