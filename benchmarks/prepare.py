"""Creates the benchmark's models and inputs in the working directory. Existing files are reused."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from edgereid import Embedder, Gallery
from edgereid.data.dataset import Dataset
from edgereid.data.sampling import sample_stratified_clips
from edgereid.data.synthetic_frames import paste_crops
from edgereid.models.backbone import Backbone
from edgereid.models.download import resolve_or_download_model_path
from edgereid.models.torch_file import read_torch_file
from edgereid_runtime.arrays import l2_normalize
from edgereid_runtime.images.preprocessing import preprocess_crop

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
_COMMANDS: dict[str, list[object]] = {}  # the CLI arguments that create each model


def run_cli(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "edgereid", *map(str, arguments)], check=True, stdout=sys.stderr)


def prepare_inputs_and_model_commands(dataset: Dataset, peer_python: Path) -> None:
    """Writes the inputs, and registers the command with which `ensure_model` creates each model."""
    if not Path("crops").exists():
        _write_frames_clips_and_crops(dataset)
    for file_count in (100, 1000, 10_000):
        if not Path(str(file_count)).exists():
            _write_test_set(dataset, file_count)
    if not Path("resnet50.onnx").exists():
        _export_resnet50_onnx()
    if not Path("osnet_x0_25.onnx").exists():
        if (published := Path("osnet_x0_25.pth")).exists():  # in a legacy format that torch.load cannot open safely
            torch.save(read_torch_file(published), "osnet_x0_25.pt")
        subprocess.run([peer_python, BENCHMARKS_DIRECTORY / "export_osnet.py"], check=True)
    for name in ("intel-0277", "intel-0287"):
        if not Path(f"{name}.onnx").exists():
            shutil.copyfile(resolve_or_download_model_path(Path(name)), f"{name}.onnx")

    cpu, int8, imagenet = ["--target", "cpu"], ["--int8", "--data", "crops"], ["--normalize", "imagenet"]
    untrained = ["train", str(dataset.root), "--max-steps=0", "--recipe"]
    _COMMANDS.update(
        {
            "hcstnet.pt": [*untrained, "hcstnet"],
            "hcstnet-fp32.onnx": ["export", "hcstnet.pt", *cpu],
            "hcstnet-int8.onnx": ["export", "hcstnet.pt", *cpu, *int8],
            "resnet50-int8.onnx": ["export", "resnet50.onnx", *cpu, *imagenet, *int8],
            "osnet-fp32.onnx": ["export", "osnet_x0_25.onnx", *cpu, *imagenet],
            "0277-fp32.onnx": ["export", "intel-0277.onnx", *cpu, "--normalize", "none"],
            "0287-fp32.onnx": ["export", "intel-0287.onnx", *cpu],
            "cet.pt": [*untrained, "cet"],
            "cet-fp32.onnx": ["export", "cet.pt", *cpu],
            "cet-int8.onnx": ["export", "cet.pt", *cpu, *int8],
            "small.pt": ["train", dataset.root, "--recipe", "hcstnet-small"],
            "small-int8.onnx": ["export", "small.pt", *cpu, "--int8", "--data", dataset.root],
            "narrow.pt": [*untrained, "cet-small", "--set=model.encoder_width=128"],
            "narrow.onnx": ["export", "narrow.pt", *cpu],
            "gpu-fp16.onnx": ["export", "hcstnet.pt", "--fp16"],
            "gpu-int8.onnx": ["export", "hcstnet.pt", *int8],
        }
    )
    if not Path("people.db").exists():
        vectors = l2_normalize(np.random.default_rng(0).standard_normal((100_000, 256), np.float32))
        np.save("vectors.npy", vectors)
        with Gallery("people.db", Embedder(ensure_model("narrow.onnx"))) as gallery:
            for index, rows in enumerate(np.split(vectors, 1000)):
                gallery.add(f"person {index}", rows)


def ensure_model(name: str) -> str:
    """Creates the model `name` and its source model if they are missing, and returns `name`. Ignores other strings."""
    output = name.replace(".plan", ".onnx")  # the export also builds the engine
    if output in _COMMANDS and not Path(name).exists():
        ensure_model(str(_COMMANDS[output][1]))
        run_cli(*_COMMANDS[output], "-o", output)
    return name


def _write_frames_clips_and_crops(dataset: Dataset) -> None:
    """Saves 1080p frames of eight test identities, their clips at HCSTNET's input size, and calibration crops."""
    clips = sample_stratified_clips(
        [tracklet for tracklet in dataset.test if len(tracklet) >= 8], 8, clip_length=8, seed=0
    )
    crops = np.array([[preprocess_crop(crop, 240, 100, "rgb") for crop in clip] for clip in clips])
    frames = np.zeros((8, 1080, 1920, 3), np.uint8)
    for index, frame in enumerate(frames):
        _, boxes, _ = paste_crops(
            frame, [(slot, crops[slot, index, ..., ::-1], 200 * slot + 50, 400) for slot in range(8)]
        )
    np.save("frames.npy", frames)
    np.save("boxes.npy", boxes)
    np.save("clips.npy", [[preprocess_crop(crop, 288, 144, "rgb") for crop in clip] for clip in crops])
    Path("crops").mkdir()
    for index, still in enumerate(sample_stratified_clips(dataset.train, 200, clip_length=1, seed=0)):
        shutil.copyfile(still.frames[0], f"crops/crop{index}{still.frames[0].suffix}")


def _write_test_set(dataset: Dataset, file_count: int) -> None:
    """Writes a data set of `file_count` files into a directory of that name, by repeating the test sequences."""
    frames = (
        (f"{tracklet.person}-{copy}/{tracklet.camera}", frame)
        for copy in itertools.count()
        for tracklet in dataset.test
        for frame in tracklet.frames
    )
    for sequence, frame in itertools.islice(frames, file_count):
        (directory := Path(str(file_count), "test", sequence)).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(frame, directory / frame.name)


def _export_resnet50_onnx() -> None:
    """Exports ResNet-50 as other toolkits do: ImageNet weights, 256 x 128, last stride 1, average pooling."""
    backbone = Backbone("resnet50.tv_in1k")
    backbone.load_imagenet_weights(None)
    network = torch.nn.Sequential(backbone, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()).eval()
    example, axes = (torch.zeros(2, 3, 256, 128),), {"images": {0: "batch"}}
    torch.onnx.export(network, example, "resnet50.onnx", input_names=["images"], dynamic_axes=axes, dynamo=False)
