"""Runs pytest on another build of the native module: `sanitized.py ITS_FOLDER [pytest's arguments]`."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

import tensorroll_cli

if __name__ == "__main__":
    (library,) = Path(sys.argv[1]).glob("_native*.so")
    spec = spec_from_file_location("tensorroll_cli._native", library)
    assert spec and spec.loader
    sys.modules[spec.name] = tensorroll_cli._native = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    # A sanitizer reports on descriptor 2 and ends the process, so pytest must leave that descriptor alone.
    sys.exit(pytest.main(["--capture=sys", *sys.argv[2:]]))
