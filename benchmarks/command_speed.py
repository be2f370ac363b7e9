"""Times CLI commands end to end: their overhead over the computation alone, and their scaling with input size."""

import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from prepare import BENCHMARKS_DIRECTORY, ensure_model, run_cli

from edgereid import Embedder
from edgereid.data.layouts import read_dataset
from edgereid_runtime.system.timing import Stopwatch, time_call, time_interleaved


def report_embed_and_eval_overhead(model: str, round_count: int) -> None:
    embedder = Embedder(ensure_model(model))
    sequences = [list(tracklet) for tracklet in read_dataset(Path("10000")).test]
    calls: list[Callable[[], object]] = [
        lambda: run_cli("embed", model, "10000", "-o", "vectors.npz"),
        lambda: embedder.embed(sequences, color="rgb"),
        lambda: run_cli("eval", model, "10000"),
    ]
    embed_seconds, compute_seconds, eval_seconds = map(statistics.median, time_interleaved(calls, round_count))
    _print_overhead(f"embed, {model}, 10,000 files", embed_seconds, compute_seconds)
    _print_overhead(f"eval, {model}, 10,000 files", eval_seconds, compute_seconds)


def report_training_overhead(data: Path, recipe: str) -> None:
    """Takes the total time and the step time from the same run, so that drift in machine speed cancels out."""
    arguments = ["train", str(data), "--recipe", recipe, "-o", f"timed-{recipe}.pt"]
    with Stopwatch() as total:
        output = subprocess.check_output(
            [sys.executable, BENCHMARKS_DIRECTORY / "timed_training.py", *arguments], text=True
        )
    *summary, step_seconds = output.splitlines()
    print(*summary, sep="\n", file=sys.stderr)
    _print_overhead(f"train, {recipe}", total.seconds, float(step_seconds))


def report_command_time_by_input_size(data: Path) -> None:
    for model in ("cet-int8.onnx", "small-int8.onnx"):
        ensure_model(model)
    # The small input size, and the arguments for size n. The directory named n has n files.
    commands: dict[str, tuple[int, Callable[[int], list[object]]]] = {
        "embed, full-size CET in INT8, files": (100, lambda n: ["embed", "cet-int8.onnx", n, "-o", "vectors.npz"]),
        "export, files": (1000, lambda n: ["export", "small.pt", "--target=cpu", "--data", n]),
        "export --int8, calibration crops": (
            240,
            lambda n: ["export", "small.pt", "--target=cpu", "--int8", "--data", data, "--calibration-crops", n],
        ),
        "verify, files": (1000, lambda n: ["verify", "small-int8.onnx", "--against=small.pt", "--data", n]),
        "gallery add, stills": (1000, lambda n: ["gallery", "add", "new.db", "small-int8.onnx", "a", n, "--stills"]),
    }
    print("\n| Command | Small input | Seconds | Ten times the input |\n|---|---|---|---|")
    for name, (size, build_arguments) in commands.items():
        small_seconds, large_seconds = (time_call(run_cli, *build_arguments(n)) for n in (size, 10 * size))
        print(f"| {name} | {size:,} | {small_seconds:.1f} | {large_seconds:.1f} |", flush=True)
    Path("new.db").unlink()
    print(f"| --help | | {statistics.median(time_call(run_cli, '--help') for _ in range(5)):.2f} | |")


def _print_overhead(name: str, total_seconds: float, compute_seconds: float) -> None:
    times = f"{total_seconds:.1f} s against {compute_seconds:.1f} s on decoded arrays"
    print(f"edgereid {name}: {times}, {total_seconds / compute_seconds - 1:+.0%}", flush=True)
