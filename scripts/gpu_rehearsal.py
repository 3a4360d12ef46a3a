"""Runs `make gpu-check` as an offline host would: from a copy, in a bare interpreter, with no network and no GPU."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_kit import KIT, ON_THE_HOST, ROOT, gather, luggage

sys.path.insert(0, str(ROOT / "tests/support"))
import stand_in

with TemporaryDirectory() as name:
    clone, host, driver = (Path(name, part) for part in ("clone", "host", "driver"))
    for path in luggage():
        (copy := clone / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    gather(sysconfig.get_python_version(), clone / KIT.relative_to(ROOT))
    venv.create(host, with_pip=True)
    subprocess.run([host / "bin/pip", "install", "-q", *ON_THE_HOST], check=True)
    driver.mkdir()
    settings = stand_in.environment(driver) | {"PYTHONPATH": str(driver / "site")}
    prefix = shlex.join(["env", *(f"{key}={one}" for key, one in settings.items() if os.environ.get(key) != one)])
    flags = shlex.join(["--seconds", "1800", "--rehearse", prefix])
    command = ["make", "gpu-check", f"PYTHON={host}/bin/python", f"GPU_FLAGS={flags}"]
    bare = {"PATH": os.pathsep.join(part for part in os.get_exec_path() if str(ROOT) not in part), "HOME": name}
    sys.exit(subprocess.run(["unshare", "--map-root-user", "--net", *command], cwd=clone, env=bare).returncode)
