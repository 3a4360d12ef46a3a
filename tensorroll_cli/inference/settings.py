"""What transformers makes of the small files that a container carries. Code that they name never runs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from ..runtime.errors import InputError, TensorRollError

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_PROCESSORS = {"preprocessor_config.json", "processor_config.json"}
_VOCABULARIES = ("tokenizer", "vocab", "spiece", "sentencepiece", "tekken")
_LOCAL = {"trust_remote_code": False, "local_files_only": True}


@contextmanager
def refusing(subject: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (TensorRollError, MemoryError):
        raise
    except Exception as error:  # Its loaders raise many kinds.
        if "trust_remote_code" in str(error):
            raise InputError(f"{subject} needs its own code, which is never run; {remedy}") from error
        raise InputError(f"{subject} is refused by transformers: {error}; {remedy}") from error


@contextmanager
def _folder_of(files: Mapping[str, bytes]) -> Iterator[Path]:
    with TemporaryDirectory(prefix="tensorroll-") as name:
        for file, data in files.items():
            path = Path(name, file)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        yield Path(name)


def configs_of(container: Path, carried: Mapping[str, bytes], given: Any) -> tuple[Any, Any]:
    """The model's config; and its generation config, or None where the model's own will do."""
    files = {name: carried[name] for name in (CONFIG, GENERATION_CONFIG) if name in carried}
    ready = isinstance(given, transformers.PreTrainedConfig)
    if ready:
        files.pop(CONFIG, None)
    elif given is not None:
        files |= _files_at(given)
    elif CONFIG not in files:
        raise InputError(f"{container}: it carries no {CONFIG}; give its source's with config=")
    remedy = "upgrade transformers, or give another with config="
    with refusing(f"{container}: the config", remedy), _folder_of(files) as folder:
        config = deepcopy(given) if ready else _config_in(folder)
        generation = _generation_config_in(folder)
    for level in (config, config.get_text_config()):
        vars(level).pop("quantization_config", None)  # That was the source's.
    return config, generation


def _files_at(given: Any) -> dict[str, bytes]:
    if isinstance(given, str | Path):
        path = Path(given)
        if path.is_file():
            return {CONFIG: path.read_bytes()}
        if (path / CONFIG).is_file():
            return {name: (path / name).read_bytes() for name in (CONFIG, GENERATION_CONFIG) if (path / name).is_file()}
    raise InputError(f"{given}: this is no config; give a {CONFIG}, its folder, or a config of transformers")


def _config_in(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, **_LOCAL)
    config._attn_implementation = None  # It may name a kernel on the Hub, which is code.
    return config


def _generation_config_in(folder: Path) -> Any:
    if (folder / GENERATION_CONFIG).exists():
        return transformers.GenerationConfig.from_pretrained(folder, local_files_only=True)
    if (folder / CONFIG).exists():  # Older checkpoints keep these settings there.
        return transformers.GenerationConfig.from_pretrained(
            folder, CONFIG, local_files_only=True, _from_model_config=True
        )
    return None


def tokenizer_of(container: Path, files: Mapping[str, bytes], text_only: bool) -> Any:
    has_processor = not (text_only or _PROCESSORS.isdisjoint(files))
    remedy = "load its source's with transformers"
    if not has_processor and not any(name.startswith(_VOCABULARIES) for name in files):
        raise InputError(
            f"{container}: it carries no tokenizer; quantize a folder that has one, without --carry off, or {remedy}"
        )
    loader = transformers.AutoProcessor if has_processor else transformers.AutoTokenizer
    with refusing(f"{container}: its tokenizer", remedy), _folder_of(files) as folder:
        loaded = loader.from_pretrained(folder, **_LOCAL)
    tokenizer = getattr(loaded, "tokenizer", loaded)
    if isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        tokenizer.name_or_path = str(container)  # The folder is gone.
    return loaded
