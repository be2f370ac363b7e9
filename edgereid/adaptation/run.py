"""Alternates between clustering a site's tracks and training on the clusters, and then checks the result."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from edgereid.adaptation.config import AdaptationConfig
from edgereid.adaptation.footage import Track
from edgereid.adaptation.proxy_batches import ProxyBatches, create_proxies
from edgereid.adaptation.proxy_objective import ProxyObjective
from edgereid.adaptation.pseudo_labels import Tracklet, cluster_tracklets, embed_tracklets
from edgereid.adaptation.self_check import (
    MIN_QUERY_TRACKLET_COUNT,
    SelfCheck,
    compare_on_held_out_tracks,
    measure_impostor_distance,
)
from edgereid.models.base import ReidModel
from edgereid.models.checkpoint import Checkpoint
from edgereid.models.config import ModelConfig
from edgereid.models.hcstnet import Hcstnet, HcstnetConfig
from edgereid.models.registry import create_model
from edgereid.models.torch_backend import TorchBackend
from edgereid.progress import track_progress
from edgereid.training.hardware import Hardware, initialize_hardware
from edgereid.training.optimization import LearningRateSchedule, create_optimizer
from edgereid.training.pretrained_init import PretrainedInit
from edgereid.training.recipes.schema import OptimizerConfig, ScheduleConfig
from edgereid.training.trainer import Trainer
from edgereid_runtime.arrays import Array
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import CheckError, EdgeReidError
from edgereid_runtime.formats.manifest import Manifest

log = logging.getLogger(__name__)

MIN_IDENTITY_COUNT = 8  # of those who were seen more than once
_HELD_OUT_STRIDE = 5  # one cluster in this many is held out
_MIN_INFRARED_FRACTION = 0.05  # of the crops; a few people in gray pass for infrared
_WARMUP_STEPS = 10


class Adaptation(NamedTuple):
    """Holds an adapted model, the number of people who were seen more than once, and the self-check."""

    checkpoint: Checkpoint
    identity_count: int
    check: SelfCheck


def run_adaptation(tracks: Sequence[Track], pretrained: PretrainedInit, config: AdaptationConfig) -> Adaptation:
    """Fine-tunes `pretrained` as an HCSTNET on `tracks`.

    Raises:
        CheckError: Too few identities are seen twice, or the result is no better than `pretrained`.
    """
    _check_count(len(tracks), MIN_IDENTITY_COUNT, "tracks")
    if np.mean([lighting == "infrared" for track in tracks for lighting in track.lightings]) < _MIN_INFRARED_FRACTION:
        config = replace(config, triplet_count=0)  # ignoring color costs accuracy by day
        tracks = [replace(track, lightings=["day"] * len(track.crops)) for track in tracks]
    with initialize_hardware() as hardware:
        if hardware.world_size > 1:
            raise EdgeReidError(
                f"Adaptation runs in one process, not {hardware.world_size}. Start it without torchrun."
            )
        source_model = create_model(pretrained.config)
        source_model.load_state_dict(pretrained.weights)
        source, source_manifest = _embed_tracks(source_model, pretrained.config, tracks, hardware)
        labels = cluster_tracklets(source, source_manifest)
        is_repeated = np.bincount(labels) > 1
        identity_count = int(is_repeated.sum())
        _check_count(identity_count, MIN_IDENTITY_COUNT, "people who are seen more than once")
        is_held_out = _select_held_out_clusters(labels, config.seed)
        _check_count(
            int(is_repeated[labels[is_held_out]].sum()), MIN_QUERY_TRACKLET_COUNT, "held-out tracks with a match"
        )
        held_out = {tracklet.track for tracklet in compress(source, is_held_out)}
        log.info(
            f"Adapting {pretrained.name} on {hardware.device} to {len(tracks)} tracks, of which {len(held_out)} are "
            f"held out. About {identity_count} people are seen more than once."
        )
        model_config = select_hcstnet_config(pretrained.config)
        trainer = _create_trainer(pretrained, model_config, config, hardware)
        training_tracks = [track for track in tracks if track not in held_out]
        tracklets, labels = list(compress(source, ~is_held_out)), labels[~is_held_out]
        if not (pretrained.config == model_config or pretrained.config.uses_backbone_head):  # its head is new
            tracklets, _ = _embed_tracks(trainer.model, model_config, training_tracks, hardware)
        for round_number in range(1, config.round_count + 1):
            if round_number > 1:
                tracklets, manifest = _embed_tracks(trainer.model, model_config, training_tracks, hardware)
                labels = cluster_tracklets(tracklets, manifest)
            _train_on_clusters(trainer, tracklets, labels, config.step_count * round_number // config.round_count)
        adapted, _ = _embed_tracks(trainer.model, model_config, tracks, hardware)
    if not (check := compare_on_held_out_tracks(source, adapted, held_out, source_manifest)).is_improvement:
        raise CheckError(
            f"Adaptation brought no significant gain, so no model was written. On held-out tracks, {pretrained.name} "
            f"scores {check.source_map:.1f} mAP and the adapted model {check.adapted_map:.1f} (p = "
            f"{check.p_value:.2f}). Keep {pretrained.name}, or pass footage of more people on several cameras."
        )
    distance = measure_impostor_distance(adapted, held_out)
    checkpoint = Checkpoint(
        model=model_config, weights=trainer.model.state_dict(), recipe={}, stranger_distance=distance
    )
    return Adaptation(checkpoint, identity_count, check)


def select_hcstnet_config(source: ModelConfig) -> HcstnetConfig:
    """Returns an HCSTNET source's own config, or else one with mean pooling on the source's backbone."""
    if isinstance(source, HcstnetConfig):
        return source
    return HcstnetConfig(
        backbone=source.backbone,
        height=source.height,
        width=source.width,
        token="embedding" if source.uses_backbone_head else "parts",
        temporal="pooling",
    )


def _check_count(count: int, min_count: int, description: str) -> None:
    if count < min_count:
        raise CheckError(
            f"There is too little footage, so no model was written: it has {count} {description}, and adaptation "
            f"needs {min_count}. Pass longer recordings, or more cameras that see the same people."
        )


def _select_held_out_clusters(labels: Array, seed: int) -> Array:
    """Returns whether each tracklet is held out. The clusters are a systematic sample by size, so all sizes count."""
    rng, sizes = np.random.default_rng(seed), np.bincount(labels)
    by_size = sorted(rng.permutation(np.unique(labels)), key=sizes.__getitem__)
    return np.isin(labels, by_size[rng.integers(_HELD_OUT_STRIDE) :: _HELD_OUT_STRIDE])


def _embed_tracks(
    model: ReidModel, config: ModelConfig, tracks: Sequence[Track], hardware: Hardware
) -> tuple[list[Tracklet], Manifest]:
    embedder = Embedder(TorchBackend(model, config, hardware.device))
    return embed_tracklets(tracks, embedder), embedder.manifest


def _create_trainer(
    pretrained: PretrainedInit, model_config: HcstnetConfig, config: AdaptationConfig, hardware: Hardware
) -> Trainer[ProxyObjective, ProxyBatches]:
    torch.manual_seed(config.seed)
    model = Hcstnet(model_config)
    pretrained.load_weights_into(model, model_config)
    model.backbone.freeze_first_stage()
    model.blocks.requires_grad_(False)  # single frames would teach the temporal blocks nothing
    objective = ProxyObjective(model, config)
    objective.to(hardware.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = create_optimizer(objective, OptimizerConfig(weight_decay=0), config.relative_rate)
    schedule = LearningRateSchedule(ScheduleConfig(unit="steps", length=config.step_count, warmup=_WARMUP_STEPS), 1, 1)
    batches = ProxyBatches(model_config, config)
    return Trainer(model, objective, batches, optimizer, schedule, hardware, seed=config.seed, scale_loss=False)


def _train_on_clusters(
    trainer: Trainer[ProxyObjective, ProxyBatches], tracklets: Sequence[Tracklet], labels: Array, last_step: int
) -> None:
    if proxies := create_proxies(tracklets, labels):  # otherwise the earlier round's remain
        trainer.batches.proxies = proxies
        trainer.objective.set_proxies(proxies)
    for _ in track_progress(trainer.run_steps(last_step), "Training", last_step - trainer.step):
        pass
