"""Runs a script that forks, in its own interpreter, so that the child can exit normally."""

import subprocess
import sys
from textwrap import dedent

_PRELUDE = """
import gc, os, signal, sys, threading
import numpy as np
from edgereid import EdgeReidError, Embedder, Gallery

def run_in_child(function):
    if not (process_id := os.fork()):
        signal.alarm(20)  # terminates a child that hangs
        function()
        sys.exit()
    exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    assert exit_code == 0, f"{function.__name__} exited with {exit_code}"
"""


def run_forking_script(script, *arguments):
    """The script may call `run_in_child(function)`, which asserts that the child exits with 0."""
    command = [sys.executable, "-c", _PRELUDE + dedent(script), *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    assert "Traceback" not in process.stderr
