"""Compares HCSTNET's temporal block with mean pooling, on WILDTRACK's real tracks with their occlusions.

Usage: python benchmarks/temporal_block.py DATA DIRECTORY WILDTRACK_CROPS

DIRECTORY is that of adaptation.py. For each of its WILDTRACK models, a block is trained on the frozen frame tokens of
the same unlabeled tracks, with adaptation's pseudo-labels and loss, and scored on the people who came later.
"""

import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from adaptation import MIN_TRACK_BOX_COUNT, compute_track_map, filter_later_wildtrack_people
from evaluation_sets import SOURCES, DataPaths
from torch import Tensor
from torch.nn import functional

from edgereid import Embedder
from edgereid.adaptation.config import AdaptationConfig
from edgereid.adaptation.footage import read_saved_tracks, sample_evenly
from edgereid.adaptation.proxy_objective import compute_proxy_loss
from edgereid.adaptation.pseudo_labels import Tracklet, cluster_tracklets
from edgereid.models.temporal import ChannelShuffleGroupedLinear, GatedResidual, TransformerBlock
from edgereid_runtime.arrays import Array, Pixels
from edgereid_runtime.embedding.batching import embed_next_frame_per_history
from edgereid_runtime.images.preprocessing import preprocess_crop
from edgereid_runtime.matching.score_normalization import DomainKey

WINDOW, HEAD_COUNT = 8, 16
STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 500, 32, 3e-3


def encode_tokens(embedder: Embedder, crops: list[Pixels]) -> Tensor:
    manifest = embedder.manifest
    frames = np.array([preprocess_crop(crop, manifest.height, manifest.width, "rgb") for crop in crops])
    windows = embed_next_frame_per_history(embedder.run_graph, manifest, [[] for _ in crops], frames)
    return torch.tensor(np.array([tokens[-1] for tokens, _ in windows]))


def fuse_tracks(block: GatedResidual, tracks: list[Tensor]) -> Tensor:
    tokens = torch.nn.utils.rnn.pad_sequence(tracks, batch_first=True)
    present = torch.arange(tokens.shape[1]) < torch.tensor([len(track) for track in tracks])[:, None]
    return functional.normalize((block(tokens, present) * present[..., None]).sum(1))


def train_block(
    block: GatedResidual, tracks: list[Tensor], labels: Array, cameras: list[str], rng: np.random.Generator
) -> None:
    """Trains on random windows of the clusters with several tracks, against the fixed means of the other tracks."""
    (rows,) = np.nonzero(np.bincount(labels)[labels] > 1)
    proxies = functional.normalize(torch.stack([tracks[row].mean(0) for row in rows]))
    domain_indices = torch.tensor(np.unique(np.array(cameras)[rows], return_inverse=True)[1])
    is_positive = torch.tensor((labels[rows, None] == labels[rows]) & (rows[:, None] != rows))
    optimizer = torch.optim.AdamW(block.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEP_COUNT)
    for _ in range(STEP_COUNT):
        batch = torch.tensor(rng.choice(len(rows), BATCH_SIZE))
        windows = [tracks[row][rng.permutation(len(tracks[row]))[:WINDOW]] for row in rows[batch]]
        logits = fuse_tracks(block, windows) @ proxies.T / AdaptationConfig.temperature
        logits = logits.masked_fill(batch[:, None] == torch.arange(len(rows)), -1e4)  # a window's own track
        optimizer.zero_grad()
        compute_proxy_loss(logits, is_positive[batch], domain_indices).backward()
        optimizer.step()
        schedule.step()


def run_temporal_block_study(data: Path, directory: Path, crops_directory: Path) -> None:
    paths, crops_by_track = DataPaths(data, Path(), Path(), crops_directory, Path()), defaultdict(list)
    for box, crop in SOURCES["wildtrack-later"](paths):
        crops_by_track[box.camera, box.track_id, box.label].append(crop)
    keys = [key for key, crops in crops_by_track.items() if len(crops) >= MIN_TRACK_BOX_COUNT]
    columns = zip(("camera", "track_id", "label"), map(np.array, zip(*keys, strict=True)), strict=True)
    test = filter_later_wildtrack_people(dict(columns) | {"index": np.arange(len(keys))}, paths)
    tracks = read_saved_tracks(directory / "wildtrack")
    for seed, model in enumerate(sorted(directory.glob("wildtrack-*.onnx"))):
        with Embedder(model) as embedder:
            tokens = [encode_tokens(embedder, sample_evenly(track.crops, 12)) for track in tracks]
            test_tokens = [
                encode_tokens(embedder, sample_evenly(crops_by_track[keys[index]], WINDOW)) for index in test["index"]
            ]
        tracklets = [
            Tracklet(track, DomainKey(track.camera, "day"), functional.normalize(rows).numpy())
            for track, rows in zip(tracks, tokens, strict=True)
        ]
        torch.manual_seed(seed)
        linear = partial(ChannelShuffleGroupedLinear, groups=HEAD_COUNT)
        block = GatedResidual(TransformerBlock(embedder.manifest.token_width, HEAD_COUNT, linear))
        # The gate starts at zero, where the block is mean pooling.
        pooling_map = compute_track_map(test | {"vector": fuse_tracks(block, test_tokens).detach().numpy()})
        labels, cameras = cluster_tracklets(tracklets, embedder.manifest), [track.camera for track in tracks]
        train_block(block, tokens, labels, cameras, np.random.default_rng(seed))
        block_map = compute_track_map(test | {"vector": fuse_tracks(block, test_tokens).detach().numpy()})
        print(
            f"{model.name}: pooling {pooling_map:.1f}, block {block_map:.1f}, gate {block.share.item():.2f}", flush=True
        )


if __name__ == "__main__":
    run_temporal_block_study(*map(Path, sys.argv[1:]))
