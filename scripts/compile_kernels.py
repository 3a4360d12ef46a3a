"""Fills the cache of kernels on every core, since a test suite would compile them one after another."""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor

from tensorroll_cli.backends.cuda import sources
from tensorroll_cli.backends.cuda.backend import CudaBackend
from tensorroll_cli.formats import FORMATS
from tensorroll_cli.formats.group import AFFINE_NAMES, NAMES, group_format

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--formats", nargs="+", choices=FORMATS, help="by default all, and the group formats")
groups = [group_format(name, 128, dtype) for name in (*NAMES, *AFFINE_NAMES) for dtype in ("F16", "BF16")]
formats = [FORMATS[name] for name in names] if (names := parser.parse_args().formats) else [*FORMATS.values(), *groups]
gpu, texts = CudaBackend().gpu, sources.every_kernel(formats)
with ThreadPoolExecutor(os.cpu_count()) as pool:
    print(f"{len(list(pool.map(gpu.compile, texts, texts.values())))} sources compile for {gpu.name}")
