"""HCSTNET's ablations on WARD with camera 3 as simulated infrared, and its attention to occluded frames.

Usage: python benchmarks/ward_study.py WARD_DIRECTORY RUN_DIRECTORY

Checkpoints that are already in RUN_DIRECTORY are not trained again.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import edgereid
from edgereid import Embedder
from edgereid.cli.train import parse_recipe_overrides
from edgereid.data.dataset import Dataset
from edgereid.data.layouts import read_dataset
from edgereid.models.checkpoint import load_model_from_checkpoint
from edgereid.training.augmentation import overwrite_whole_or_lower_frame
from edgereid_runtime.images.preprocessing import preprocess_crop

SEEDS = (0, 1, 2)
BASE_SETTINGS = ["run.evaluations=0", "data.lighting=0"]  # lighting augmentation would confound the infrared results
SHORT_RUN_SETTINGS = [*BASE_SETTINGS, "data.instances=1", "data.clip_frames=0", "schedule.warmup=10"]
INFRARED_SETTINGS = [*SHORT_RUN_SETTINGS, "data.simulate_infrared=[3]", "schedule.length=100"]
ABLATIONS = {
    "tri-directional, 8 frames, CSTB": [],
    "triplet, 8 frames, CSTB": ["loss.ranking=triplet"],
    "tri-directional, 1 frame, CSTB": ["model.frames=1"],
    "tri-directional, 8 frames, pooling": ["model.temporal=pooling"],
}
OCCLUSION_SETTINGS = [
    *BASE_SETTINGS,
    "data.clip_frames=4",
    "data.intruders=0.25",
    "schedule.length=300",
    "optimizer.learning_rate=1e-3",
]


def get_or_train_checkpoint(ward: Dataset, directory: Path, name: str, settings: list[str]) -> Path:
    path = directory / f"{name}.pt"
    if not path.exists():
        edgereid.train(ward.root, "hcstnet-small", path, settings=parse_recipe_overrides(settings), resume=True)
    return path


def evaluate_cross_modality_map(checkpoint: Path, ward: Dataset) -> list[float]:
    """Returns the mAP on one window of each sequence, and on whole sequences."""
    lengths = Embedder(checkpoint).manifest.window, None
    results = [edgereid.evaluate(checkpoint, ward.root, frames=frames, simulate_infrared=["3"]) for frames in lengths]
    return [result.modalities["cross"].map for result in results]


@torch.no_grad()
def measure_occlusion_attention(checkpoint: Path, ward: Dataset) -> str:
    """Returns table cells of the attention when another identity occludes two of each clip's eight frames."""
    model, config = load_model_from_checkpoint(checkpoint)
    attention_maps: list[torch.Tensor] = []
    model.get_submodule("blocks.0.softmax").register_forward_hook(lambda _, __, output: attention_maps.append(output))
    rng = np.random.default_rng(0)
    for tracklet in ward.test:
        clip = np.stack([preprocess_crop(path, config.height, config.width) for path in tracklet.frames[:8]])
        others = [other for other in ward.test if other.camera == tracklet.camera and other.person != tracklet.person]
        for frame in clip[:2]:
            other = others[rng.integers(len(others))]
            overwrite_whole_or_lower_frame(frame, preprocess_crop(other.frames[0], config.height, config.width), rng)
        model(torch.from_numpy(clip)[None])
    attention = torch.cat(attention_maps)  # [sequence, head, query frame, key frame]
    occluded, clean = attention[..., :2].mean(), attention[..., 2:].mean()
    return f"{occluded:.4f} | {clean:.4f} | {attention.std():.4f}"


def run_ablation_study(data: Path, directory: Path) -> None:
    ward = read_dataset(data)
    print("| Variant | one window | whole sequences |\n|---|---|---|")
    for index, (name, settings) in enumerate(ABLATIONS.items()):
        runs = [
            get_or_train_checkpoint(ward, directory, f"{index}-{seed}", [*INFRARED_SETTINGS, *settings, f"seed={seed}"])
            for seed in SEEDS
        ]
        scores = np.array([evaluate_cross_modality_map(run, ward) for run in runs]).T
        cells = [f"{row.mean():.1f} ({', '.join(f'{score:.1f}' for score in row)})" for row in scores]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    print("\n| Trained | attention to an occluded frame | to a clean one | standard deviation |\n|---|---|---|---|")
    print(f"| as in the first row above | {measure_occlusion_attention(directory / '0-0.pt', ward)} |")
    checkpoint = get_or_train_checkpoint(ward, directory, "intruders", OCCLUSION_SETTINGS)
    print(f"| with occluded frames | {measure_occlusion_attention(checkpoint, ward)} |")


if __name__ == "__main__":
    run_ablation_study(*map(Path, sys.argv[1:]))
