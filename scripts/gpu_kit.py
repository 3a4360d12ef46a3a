"""Gathers the packages that `make gpu-check` installs, for a host with no network."""

import argparse
import subprocess
import tomllib
from pathlib import Path

import build_pycuda

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--python", required=True, help="the GPU host's version, such as 3.12")
parser.add_argument("--also", nargs="*", default=[], help="packages beyond the project's own")
arguments = parser.parse_args()

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
wheels = ["download", "--only-binary", ":all:", "--python-version", arguments.python, "-d", arguments.folder]
subprocess.run([*build_pycuda.PIP, *wheels, *project["dependencies"], *build_pycuda.NEEDS, *arguments.also], check=True)
build_pycuda.download(arguments.folder)
