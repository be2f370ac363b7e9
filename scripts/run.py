"""Sets up .venv in the checkout, then runs the demo or the tests in it. Needs only Python.

Usage: python3 scripts/run.py demo|test [ARGUMENTS]
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV_DIRECTORY = ROOT / ".venv"
PYTHON = VENV_DIRECTORY / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# The extras that each task needs, and the module that it runs.
TASKS = {
    "demo": ("cpu,train", ["edgereid", "demo"]),
    "test": ("cpu,train,test", ["pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"]),
}


def find_supported_python() -> str:
    """Returns this interpreter, or that of .python-version if this one is newer. Exits if that is not installed."""
    max_version = (ROOT / ".python-version").read_text().strip()
    if sys.version_info[:2] <= tuple(map(int, max_version.split("."))):
        return sys.executable
    return shutil.which(f"python{max_version}") or sys.exit(
        f"ONNX Runtime has no build for a Python after {max_version}. Install Python {max_version} and run this again."
    )


def install_and_run_task(arguments: list[str]) -> int:
    if not arguments or arguments[0] not in TASKS:
        print(__doc__, file=sys.stderr)
        return 2
    extras, command = TASKS[arguments[0]]
    if not PYTHON.exists():
        subprocess.run([find_supported_python(), "-m", "venv", VENV_DIRECTORY], check=True)
        print(f"Installing into {VENV_DIRECTORY}. With PyTorch, that is several GB.", file=sys.stderr)
    install = [str(PYTHON), "-m", "pip", "install", "--quiet", "--editable", f".[{extras}]"]
    return subprocess.call(install, cwd=ROOT) or subprocess.call([str(PYTHON), "-m", *command, *arguments[1:]])


if __name__ == "__main__":
    sys.exit(install_and_run_task(sys.argv[1:]))
