"""Times edgereid and its peers in interleaved rounds, with the same weights, inputs and threads."""

import os
import re
import shutil
import statistics
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np
import torch
from command_speed import report_command_time_by_input_size, report_embed_and_eval_overhead, report_training_overhead
from prepare import ensure_model, prepare_inputs_and_model_commands
from runner import BenchmarkProcess, report_workload_comparison
from workloads import THREAD_COUNT

from edgereid.data.layouts import read_dataset
from edgereid.deploy.benchmark import get_peak_memory_mb

# Our export, and OpenVINO's input: the publisher's original file, where there is one.
_SINGLE_IMAGE_MODELS = {
    "intel-0277": ("0277-fp32.onnx", "intel-0277.onnx"),
    "intel-0287": ("0287-fp32.onnx", "intel-0287.onnx"),
    "OSNet x0.25": ("osnet-fp32.onnx", "osnet_x0_25.onnx imagenet"),
    "CET in INT8": ("cet-int8.onnx", "cet-int8.onnx"),
}
# In each comparison, edgereid with default settings comes first, and the last workload's vectors are the reference.
COMPARISONS = {
    "8 tracks, HCSTNET": {
        "tracks.update, INT8": "update hcstnet-int8.onnx 8",
        "the backend alone, in that call": "backend_only hcstnet-int8.onnx 8",
        "tracks.update, then a search among 100": "update_and_search hcstnet-int8.onnx 8",
        "embed on each window, INT8": "embed hcstnet-int8.onnx 8",
        "OpenVINO INT8 on each window": "openvino hcstnet-int8.onnx 8",
        "OpenVINO bf16 on each window": "openvino hcstnet-fp32.onnx 8",
        "ONNX Runtime FP32 on each window": "onnx_runtime hcstnet-fp32.onnx 8",
        "PyTorch eager on each window": "pytorch cpu 8",
    },
    "1 track, HCSTNET": {
        "tracks.update, INT8": "update hcstnet-int8.onnx 1",
        "OpenVINO INT8 on the window": "openvino hcstnet-int8.onnx 1",
        "PyTorch eager on the window": "pytorch cpu 1",
    },
    "One 8-frame clip, HCSTNET in INT8": {
        "embed": "embed hcstnet-int8.onnx 1",
        "OpenVINO": "openvino hcstnet-int8.onnx 1",
        "embed, FP32 on ONNX Runtime": "embed hcstnet-fp32.onnx 1 onnxruntime",
    },
    "One 8-frame clip, HCSTNET in floating point": {
        "embed": "embed hcstnet-fp32.onnx 1",
        "OpenVINO": "openvino hcstnet-fp32.onnx 1",
    },
    **{
        f"{count} box{'es' * (count > 1)}, {name}": {
            "embed_boxes": f"embed_boxes {export} {count}",
            "OpenVINO": f"openvino_boxes {count} {original}",
            **({"embed_boxes on ONNX Runtime": f"embed_boxes {export} 8 onnxruntime"} if count == 8 else {}),
        }
        for name, (export, original) in _SINGLE_IMAGE_MODELS.items()
        for count in (1, 8, 32)
    },
    "8 boxes, CET in floating point": {
        "embed_boxes": "embed_boxes cet-fp32.onnx 8",
        "OpenVINO": "openvino_boxes 8 cet-fp32.onnx",
        "embed_boxes on ONNX Runtime": "embed_boxes cet-fp32.onnx 8 onnxruntime",
    },
    "8 boxes, ResNet-50": {
        "embed_boxes, INT8": "embed_boxes resnet50-int8.onnx 8",
        "the backend alone, in that call": "backend_only resnet50-int8.onnx 8",
        "BoxMOT, FP32": "boxmot resnet50.onnx 8",
    },
    "8 boxes, OSNet x0.25, against BoxMOT": {
        "embed_boxes": "embed_boxes osnet-fp32.onnx 8",
        "embed_boxes on ONNX Runtime": "embed_boxes osnet-fp32.onnx 8 onnxruntime",
        "BoxMOT, FP32": "boxmot osnet_x0_25.onnx 8",
    },
    "1 query, 100,000 x 256": {"Gallery.search": "gallery_search 1", "faiss IndexFlatIP": "faiss 1"},
    "32 queries, 100,000 x 256": {"Gallery.search": "gallery_search 32", "faiss IndexFlatIP": "faiss 32"},
}
GPU_COMPARISONS = {
    f"8 tracks on the GPU, {precision.upper()}": {
        "tracks.update": f"update gpu-{precision}.plan 8",
        "the engine alone, in that call": f"backend_only gpu-{precision}.plan 8",
        "PyTorch FP16 on each window": "pytorch cuda 8",
    }
    for precision in ("fp16", "int8")
}


def compare_startup_times(peer_python: Path) -> None:
    """Measures the time from process start to the first eight vectors of ResNet-50."""
    workloads = {"INT8": "cold_embed_boxes resnet50-int8.onnx 8", "BoxMOT": "boxmot resnet50.onnx 8"}
    for name, workload in workloads.items():
        with ExitStack() as stack:
            processes = [BenchmarkProcess(workload, peer_python, stack) for _ in range(5)]
            seconds = statistics.median(process.startup_seconds for process in processes)
            memory_mb = get_peak_memory_mb(processes[0].pid) or np.nan
        print(f"Start to first embedding, {name}: {seconds:.2f} s, peak memory {memory_mb:.0f} MB")


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option(
    "--peers", "peer_python", type=Path, required=True, help="The Python of an environment with peers.txt installed."
)
@click.option(
    "--folder", "directory", type=Path, required=True, help="The directory that caches the models and inputs."
)
@click.option("--market", type=click.Path(exists=True, resolve_path=True), help="Also time cet-small on Market-1501.")
@click.option("--only", default="", help="A regex for titles, or starts, files, training or growth.")
def run_benchmark_suite(data: Path, peer_python: Path, directory: Path, market: str | None, only: str) -> None:
    peer_python, has_gpu = peer_python.absolute(), torch.cuda.is_available()
    directory.mkdir(parents=True, exist_ok=True)
    os.chdir(directory)
    os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")  # disables the peers' telemetry
    prepare_inputs_and_model_commands(read_dataset(data), peer_python)
    os.environ["OMP_NUM_THREADS"] = str(THREAD_COUNT)
    os.environ.pop("EDGEREID_BACKEND", None)
    shutil.rmtree("cache/edgereid/faster", ignore_errors=True)  # so that each run auto-tunes again
    os.environ["XDG_CACHE_HOME"] = str(Path("cache").absolute())

    print("| Task | Workload | Median (ms) | Time relative to ours | Cosine to the last | Idle CPU (ms) |")
    print("|---" * 6 + "|")
    for title, workloads in (COMPARISONS | (GPU_COMPARISONS if has_gpu else {})).items():
        if re.search(only, title):
            report_workload_comparison(title, workloads, peer_python)
    if re.search(only, "HCSTNET's file"):
        fp32, int8 = (
            Path(ensure_model(f"hcstnet-{precision}.onnx")).stat().st_size / 1e6 for precision in ("fp32", "int8")
        )
        print(f"\nHCSTNET's file: FP32 {fp32:.1f} MB, INT8 {int8:.1f} MB, {fp32 / int8:.2f} times smaller")
    if re.search(only, "starts"):
        compare_startup_times(peer_python)
    if re.search(only, "files"):
        report_embed_and_eval_overhead("hcstnet-int8.onnx", round_count=1)
        report_embed_and_eval_overhead("small-int8.onnx", round_count=3)
    if re.search(only, "growth"):
        report_command_time_by_input_size(data)
    if re.search(only, "training"):
        report_training_overhead(data, "hcstnet-small")
        if market:
            report_training_overhead(Path(market), "cet-small")


if __name__ == "__main__":
    run_benchmark_suite()
