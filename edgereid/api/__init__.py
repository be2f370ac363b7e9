"""The public functions behind the CLI commands. Each imports its heavy dependencies only when called."""

from edgereid.api.adaptation import adapt
from edgereid.api.deployment import benchmark, build, export
from edgereid.api.evaluation import evaluate, verify
from edgereid.api.recognition import recognize
from edgereid.api.training import train

__all__ = ["adapt", "benchmark", "build", "evaluate", "export", "recognize", "train", "verify"]
