"""Runs the CLI, then prints the total seconds of its training steps, from input tensors to updated weights."""

import sys
from typing import Any

from edgereid.cli import main
from edgereid.training.trainer import Trainer
from edgereid_runtime.system.timing import Stopwatch

original_train_step, stopwatch = Trainer.train_step, Stopwatch()


def run_timed_train_step(*arguments: Any) -> dict[str, float]:
    with stopwatch:
        return original_train_step(*arguments)


if __name__ == "__main__":
    Trainer.train_step = run_timed_train_step  # type: ignore[method-assign, assignment]
    exit_code = main(standalone_mode=False)
    print(stopwatch.seconds)
    sys.exit(exit_code)
