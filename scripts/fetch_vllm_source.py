"""Puts vLLM's Python code into a folder, with the packages that it imports and the tests' environment lacks."""

import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from build_vllm import VLLM

IMPORTED = (
    "aiohappyeyeballs aiohttp aiosignal blake3 cachetools cbor2 charset-normalizer distro einops fastapi<0.137 "
    "frozenlist ijson jiter meteorjson mistral_common msgspec multidict openai oss-harmony partial-json-parser "
    "prometheus_client propcache py-cpuinfo pybase64 pycountry pydantic-extra-types pyzmq requests sniffio starlette "
    "tiktoken urllib3 uvloop yarl"
)


def pip(*words: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", *words, "-q", "--no-deps", "--only-binary", ":all:"], check=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    pip("install", "--no-compile", "--upgrade", "--target", folder, *IMPORTED.split())
    with TemporaryDirectory() as scratch:
        pip("download", "-d", scratch, f"vllm=={VLLM}")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith((".py", "METADATA"))])
