"""Runs a probe in a subprocess, since a broken driver or library can abort, hang or write to stdout."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from edgereid_runtime.errors import summarize_error

ProbeResult = dict[str, Any]


def run_in_subprocess(probe: Callable[..., ProbeResult], *arguments: object, timeout: float = 120) -> ProbeResult:
    """Returns `probe(*arguments)`, or `{"error": message}` if it raises, crashes or exceeds `timeout` seconds."""
    # Forking is fast, and inherits `sys.path` regardless of how this process was started.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    try:
        with tempfile.TemporaryDirectory() as directory:
            log_path = Path(directory) / "output"
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_run_probe_and_send_result, args=(sender, log_path, probe, arguments))
            process.start()
            sender.close()
            try:
                if not receiver.poll(timeout):
                    return {"error": f"timed out after {timeout:g} seconds"}
                result: ProbeResult = receiver.recv()
                return result
            except EOFError:
                process.join(timeout)
                return {"error": _describe_crash(process.exitcode, log_path)}
            finally:
                process.kill()
                process.join(1)  # a process that is blocked in a driver ignores SIGKILL
    except OSError as error:
        return {"error": f"could not start: {summarize_error(error)}"}


def _run_probe_and_send_result(
    sender: Connection, log_path: Path, probe: Callable[..., ProbeResult], arguments: tuple[object, ...]
) -> None:
    """Runs in the subprocess: redirects stdout and stderr to `log_path`, and sends the probe's result."""
    faulthandler.disable()
    with log_path.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
        sys.stdout = sys.stderr = file
        try:
            result = probe(*arguments)
        except BaseException as error:  # some libraries call sys.exit at import
            result = {"error": summarize_error(error)}
        sender.send(result)


def _describe_crash(status: int | None, log_path: Path) -> str:
    """Returns the signal or exit status, and the last line of the log."""
    cause = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
    last_lines = log_path.read_text(errors="replace").strip().splitlines()[-1:] if log_path.exists() else []
    return ": ".join([f"crashed ({cause})", *(line[:300] for line in last_lines)])
