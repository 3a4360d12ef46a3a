"""Runs the Q# project in this folder on the QDK's simulator: `python main.py`. It needs only qdk."""

import os
from pathlib import Path

os.environ["QDK_PYTHON_TELEMETRY"] = "none"

from qdk import qsharp

qsharp.init(project_root=str(Path(__file__).resolve().parent))
qsharp.eval("Main.Main()")
