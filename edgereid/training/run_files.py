"""Writes a training run's checkpoints and metrics, and backs up those of a previous run."""

from functools import partial
from pathlib import Path

import msgspec
from matplotlib.figure import Figure

from edgereid.backup import find_unused_backup_path, move_file_to_backup
from edgereid.models.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from edgereid.training.trainer import History
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.system.files import atomic_write

_LOG_SUFFIX, _PLOT_SUFFIX = ".metrics.jsonl", ".metrics.png"
_LOSS_NAMES = ("identity", "ranking", "inter_frame", "distillation")


class RunFiles:
    """Saves a run to a separate file until it ends, so that an existing model at `output` survives an interruption.

    That model is then renamed to a numbered backup, unless `overwrite` is set.

    Attributes:
        output: The path of the final checkpoint.
        last_checkpoint: The path of the intermediate .last.pt checkpoint.
        resume_from: The checkpoint to resume from, or None for a new run.
    """

    def __init__(self, output: Path, resume: bool = False, overwrite: bool = False) -> None:
        self.output, self.last_checkpoint = output, output.with_suffix(".last.pt")
        latest = next((path for path in (self.last_checkpoint, output) if path.exists()), None)
        if latest and not (resume or overwrite) and (latest == self.last_checkpoint or _has_training_state(latest)):
            raise EdgeReidError(
                f"{latest} contains an unfinished run. Pass `resume=True`, or `overwrite=True` to start again."
            )
        self.resume_from = latest if resume else None
        self._needs_model_backup = output.exists() and not overwrite and self.resume_from != output
        self._needs_metrics_backup = self._needs_model_backup and not self.resume_from

    def save_progress(self, checkpoint: Checkpoint, history: History) -> None:
        """Writes `checkpoint` to `last_checkpoint`, and the metrics next to `output`."""
        write_checkpoint(self.last_checkpoint, checkpoint)
        self._save_metrics(history, find_unused_backup_path(self.output))

    def save_result(self, checkpoint: Checkpoint, history: History) -> None:
        """Writes `checkpoint` to `output` with its metrics, and then deletes `last_checkpoint`."""
        backup_path = find_unused_backup_path(self.output)
        back_up_model = partial(move_file_to_backup, self.output) if self._needs_model_backup else lambda: None
        write_checkpoint(self.output, checkpoint, back_up_model)
        self._save_metrics(history, backup_path)
        self.last_checkpoint.unlink(missing_ok=True)

    def _save_metrics(self, history: History, backup_path: Path) -> None:
        if self._needs_metrics_backup:
            _move_metrics_files_to_backup(self.output, backup_path)
            self._needs_metrics_backup = False
        with atomic_write(self.output.with_suffix(_LOG_SUFFIX)) as temporary_path:
            temporary_path.write_bytes(msgspec.json.Encoder().encode_lines(history))
        with atomic_write(self.output.with_suffix(_PLOT_SUFFIX)) as temporary_path:
            _plot_history(history).savefig(temporary_path, dpi=110)


def _has_training_state(path: Path) -> bool:
    try:
        return read_checkpoint(path).training is not None
    except EdgeReidError:
        return False


def _move_metrics_files_to_backup(checkpoint_path: Path, backup_path: Path) -> None:
    """Renames a checkpoint's metrics files to match `backup_path`, unless an abandoned run already did so."""
    for suffix in (_LOG_SUFFIX, _PLOT_SUFFIX):
        source, target = checkpoint_path.with_suffix(suffix), backup_path.with_suffix(suffix)
        if source.exists() and not target.exists():
            source.rename(target)


def _plot_history(history: History) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    loss_axes, score_axes = figure.subplots(1, 2, sharex=True)
    loss_axes.set(xlabel="step", title="Training loss")
    score_axes.set(xlabel="step", title="Test scores in percent (not used to select weights)")
    for axes, names, marker in ((loss_axes, _LOSS_NAMES, ""), (score_axes, ("map", "rank1"), "o")):
        for name in names:
            if rows := [row for row in history if name in row]:
                axes.plot([row["step"] for row in rows], [row[name] for row in rows], marker=marker, label=name)
                axes.legend()
    return figure
