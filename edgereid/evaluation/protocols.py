"""Builds the evaluation protocols for a data set."""

from dataclasses import replace

import numpy as np

from edgereid.data.dataset import Dataset, Tracklet
from edgereid.data.duplicates import assign_source_groups
from edgereid.evaluation.evaluation_set import EvaluationSet, ProtocolOptions, encode_labels_as_sorted_indices
from edgereid.evaluation.metrics import EvaluationProtocol, Trial, has_true_matches
from edgereid.evaluation.sysu_protocol import build_sysu_evaluation_set
from edgereid_runtime.arrays import Array
from edgereid_runtime.errors import EdgeReidError


class NothingToScoreError(EdgeReidError):
    """Reports that no query in the test set has a true match."""


def build_evaluation_set(dataset: Dataset, options: ProtocolOptions | None = None) -> EvaluationSet:
    """Returns a data set's test sequences, with the protocols for its layout, cameras and modalities.

    Raises:
        NothingToScoreError: There are fewer than two test identities, or no query has a true match.
        EdgeReidError: The options do not apply to this data set.
    """
    options = options or ProtocolOptions()
    if len({tracklet.person for tracklet in dataset.test}) < 2:
        raise NothingToScoreError(
            f"{dataset.root} has fewer than two test identities. Add identities, or a test directory."
        )
    if dataset.layout == "SYSU-MM01":
        return build_sysu_evaluation_set(dataset, options)
    if options != ProtocolOptions(frames=options.frames):
        raise EdgeReidError(
            f'`search="{options.search}"`, `shots={options.shots}` and `galleries="{options.galleries}"` apply only to '
            f"SYSU-MM01, but the layout of {dataset.root} is {dataset.layout}. Omit them."
        )

    items, trial = _list_items_and_trial(dataset)
    is_published = dataset.layout != "folders" and len({item.camera for item in items}) > 1
    # A published protocol must not change, so duplicate detection is skipped.
    items = _assign_distinct_source_groups(items) if is_published else assign_source_groups(items)
    source_groups = np.array([item.source_group for item in items])
    if options.frames:
        items = [item.get_clip(0, options.frames) for item in items]
    identity_ids = encode_labels_as_sorted_indices([item.person for item in items])
    cameras = encode_labels_as_sorted_indices([item.camera for item in items])

    name = f"{dataset.description}, single query" if dataset.queries else dataset.description
    if dataset.layout == "MARS":
        name += ", queries in the gallery"
    if options.frames:
        name += f", first {options.frames} of each sequence's frames"
    elif not dataset.queries:
        name += ", whole sequences"
    if any(item.simulated for item in items):
        name += ", simulated infrared"
    protocol = EvaluationProtocol(
        f"{name}, across cameras",
        identity_ids,
        cameras,
        [trial],
        source_groups=source_groups,
        has_trapezoidal_ap=dataset.layout == "MARS",
    )
    if not has_true_matches(protocol):
        # No identity appears in two cameras. With source groups as cameras, a query ignores only its own group.
        protocol = EvaluationProtocol(f"{name}, own sequence left out", identity_ids, source_groups, [trial])
    if not has_true_matches(protocol):
        if len(np.unique(source_groups)) < len(source_groups):
            raise NothingToScoreError(
                f"Each test identity's images in {dataset.root} are copies of each other or frames of one video, "
                "which any model can match. Scoring needs two sightings per identity, as <person>/<camera>/<frame>."
            )
        raise NothingToScoreError(
            f"No test identity in {dataset.root} has two sequences, so no query has a true match."
        )
    is_infrared = np.array([item.infrared for item in items])
    return EvaluationSet(items, {"all": protocol} | _build_modality_protocols(protocol, is_infrared))


def _list_items_and_trial(dataset: Dataset) -> tuple[list[Tracklet], Trial]:
    """Returns the sequences to embed and their split. A query that is also in the gallery is listed once."""
    gallery_frames = {tracklet.frames[0] for tracklet in dataset.test}
    items = [query for query in dataset.queries if query.frames[0] not in gallery_frames] + dataset.test
    index_by_frame = {item.frames[0]: index for index, item in enumerate(items)}
    gallery = np.arange(len(items) - len(dataset.test), len(items))
    queries = np.array([index_by_frame[query.frames[0]] for query in dataset.queries]) if dataset.queries else gallery
    return items, Trial(queries, gallery)


def _assign_distinct_source_groups(items: list[Tracklet]) -> list[Tracklet]:
    return [replace(item, source_group=index) for index, item in enumerate(items)]


def _build_modality_protocols(protocol: EvaluationProtocol, is_infrared: Array) -> dict[str, EvaluationProtocol]:
    """Returns those of the "day", "night" and "cross" protocols that have true matches, for mixed-modality data."""
    if is_infrared.all() or not is_infrared.any():
        return {}
    (trial,) = protocol.trials
    modality_masks = {
        "day": (~is_infrared, ~is_infrared),
        "night": (is_infrared, is_infrared),
        "cross": (is_infrared, ~is_infrared),  # as in SYSU-MM01: infrared queries, visible gallery
    }
    protocols = {}
    for name, (query_mask, gallery_mask) in modality_masks.items():
        queries = trial.queries[query_mask[trial.queries]]
        gallery = trial.gallery[gallery_mask[trial.gallery]]
        modality_protocol = replace(protocol, trials=[Trial(queries, gallery)])
        if has_true_matches(modality_protocol):
            protocols[name] = modality_protocol
    return protocols
