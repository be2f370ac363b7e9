"""Overrides PyTorch's process-wide `fp32_precision` settings for the duration of a call."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def override_fp32_precision(precision: str, *operators: Any) -> Iterator[None]:
    """Sets the precision of `operators`, such as `torch.backends.cudnn.conv`, and afterwards restores the app's."""
    with ExitStack() as stack:
        for operator in operators:
            if operator.fp32_precision != precision:
                stack.callback(_restore_precision, operator, operator.fp32_precision)
                operator.fp32_precision = precision
        yield


@contextmanager
def align_with_legacy_tf32_flag() -> Iterator[None]:
    """Makes cuDNN's settings agree with `cudnn.allow_tf32`, which torch.export reads and which otherwise raises."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        for precision in ("tf32", "ieee"):  # the flag's value cannot be read until they agree
            try:
                _ = cudnn.allow_tf32
                break
            except RuntimeError:
                stack.enter_context(override_fp32_precision(precision, cudnn.conv, cudnn.rnn))
        yield


def _restore_precision(operator: Any, precision: str) -> None:
    # The getter resolves inheritance. A value that was inherited must keep inheriting from its parent setting.
    operator.fp32_precision = "none"
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision
