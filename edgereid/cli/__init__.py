"""Defines the CLI's command group, which imports commands lazily and maps their errors to exit codes."""

import importlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import click

from edgereid.cli.messages import redact_passwords, replace_arguments_with_flags
from edgereid.interrupts import exit_on_interrupt
from edgereid_runtime.errors import CheckError, EdgeReidError, ModelNotFoundError
from edgereid_runtime.system.extras import translate_import_errors

# The command NAME is the function `edgereid.cli.NAME.NAME`.
_COMMANDS = (
    *("demo", "models", "train", "adapt", "export", "build", "verify"),
    *("eval", "bench", "info", "embed", "recognize", "watch", "gallery", "doctor"),
)


class _LazyCommands(Mapping[str, click.Command]):
    """Imports a command on lookup, so that `doctor` runs where another command's dependencies are broken."""

    def __getitem__(self, name: str) -> click.Command:
        if name not in _COMMANDS:
            raise KeyError(name)
        with exit_on_interrupt():
            command: click.Command = getattr(importlib.import_module(f"edgereid.cli.{name}"), name)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


class _ErrorHandlingGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with translate_import_errors():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently, as `| head` expects
        except click.UsageError as error:
            if (redacted := redact_passwords(error.format_message())) != error.format_message():
                raise click.UsageError(redacted, error.ctx) from None
            raise
        except (EdgeReidError, OSError) as error:
            _print_to_stderr(f"Error: {_describe_error(error)}")
            ctx.exit(1 if isinstance(error, CheckError) else 2)
        except MemoryError:
            click.echo("Error: Out of memory.", err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


def _describe_error(error: Exception) -> str:
    """Returns the error's message, or the export command if a published model's name was passed as a file."""
    if isinstance(error, ModelNotFoundError):
        from edgereid.models.catalog import get_published_file

        if get_published_file(name := str(error.path)):
            return f"{name} is a published model, and not yet a file. Export it first: edgereid export {name}"
    return str(error)


def _print_to_stderr(message: str) -> None:
    click.echo(redact_passwords(replace_arguments_with_flags(message)), err=True)


class _StderrLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            _print_to_stderr(record.getMessage())
        except OSError:  # stderr on a full disk must not terminate the logging thread
            self.handleError(record)


@click.group(
    cls=_ErrorHandlingGroup,
    commands=_LazyCommands(),
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="edgereid")
def main() -> None:
    """Person re-identification for edge devices.

    Exit codes: 0 success, 1 a check failed, 2 invalid input or setup.

    Example: edgereid demo
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe's code page cannot encode every name
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", module="PIL")  # an unreadable image gets our own error message
    logger = logging.getLogger("edgereid")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [_StderrLogHandler()], False
