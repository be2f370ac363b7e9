"""Defines the public exceptions. Each message names the cause and, where there is one, the remedy."""

from pathlib import Path


class EdgeReidError(Exception):
    """Reports invalid input or configuration, such as a damaged file, a missing package or an unusable GPU.

    The message names the cause and, where there is one, the remedy. The command line prints it and exits with status 2.
    `CheckError` is a subclass, so catching this error catches both.
    """


class CheckError(EdgeReidError):
    """Reports that a model produced incorrect output, such as a NaN, a failed self-test or a failed parity check.

    It is a subclass of `EdgeReidError`. The command line prints its message and exits with status 1.
    """


class ModelNotFoundError(EdgeReidError):
    """Reports that there is no model file at `path`."""

    def __init__(self, message: str, path: Path | None = None) -> None:  # unpickling passes only `message`
        super().__init__(message)
        self.path = path


def summarize_error(error: BaseException) -> str:
    """Returns the first line of an exception's message, or its type name if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
