"""Clusters tracklets together with the identities that they may belong to. It modifies nothing.

Each identity is represented by one anchor node, with the templates that cannot move. Its other tracklets are nodes of
their own. So one clustering yields matches, corrections, merges (two anchors in a cluster) and new identities (none).
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from edgereid_runtime.arrays import Array, Floats
from edgereid_runtime.matching.score_model import PairScorer, Template
from edgereid_runtime.matching.scoring import compute_log_prior_odds
from edgereid_runtime.recognition.clustering import cluster_by_average_linkage
from edgereid_runtime.recognition.identity_cache import Identity, IdentityCache
from edgereid_runtime.recognition.tracklet import Tracklet
from edgereid_runtime.recognition.tracklet_window import TrackletWindow

_SHORTLIST_TEMPLATES, _SHORTLIST_IDENTITIES = 48, 4
_MAX_SHORTLISTED_IDENTITIES = 1024  # in one clustering, which bounds its memory in a large gallery
_MAX_MOVABLE_TRACKLETS = 6  # of one identity, in a live update
_MAX_ANCHOR_SIZE = 32  # templates, and tracklets
_HYSTERESIS_LOG_ODDS = 1.0  # for tracklets of one identity, so that live ids do not oscillate
_TENTATIVE_LOG_ODDS = -1.0  # for an undecided tracklet that will get more crops
_CROSS_LIGHTING_WEIGHT = 0.05
_BLOCK_NODES = 128


class Cluster(NamedTuple):
    """Holds the identities and the movable tracklets of one person."""

    identities: list[Identity]
    tracklets: list[Tracklet]


class _Node(NamedTuple):
    identity: Identity | None  # the current one
    is_anchor: bool
    templates: list[Template]
    tracklets: list[Tracklet]
    cannot_link_ids: Collection[int] = ()


def cluster_tracklets(
    tracklets: Sequence[Tracklet], window: TrackletWindow, cache: IdentityCache, threshold: float, is_final: bool
) -> list[Cluster]:
    """Clusters `tracklets` with their shortlisted identities and those identities' latest tracklets.

    Args:
        tracklets: Tracklets of `window`, each with at least one crop.
        window: The current assignments.
        cache: The identities.
        threshold: The log odds above which two clusters merge.
        is_final: Whether to cluster without hysteresis.
    """
    if not (nodes := _build_nodes(tracklets, window, cache)):
        return []
    score_sums, weights = _compute_score_sums(nodes, cache, compute_log_prior_odds(len(cache)) - threshold, is_final)
    _apply_cannot_link_constraints(score_sums, nodes, cache)
    clusters: dict[int, Cluster] = defaultdict(lambda: Cluster([], []))
    for node, label in zip(nodes, cluster_by_average_linkage(score_sums, weights).tolist(), strict=True):
        if node.is_anchor and node.identity:
            clusters[label].identities.append(node.identity)
        else:
            clusters[label].tracklets.extend(node.tracklets)
    return sorted(clusters.values(), key=_get_oldest_key)


def _get_oldest_key(cluster: Cluster) -> int:
    """Returns the logical time of a cluster's first crop, so that new ids follow the order of appearance."""
    return min((template.key for tracklet in cluster.tracklets for template in tracklet.get_templates()), default=0)


def _build_nodes(tracklets: Sequence[Tracklet], window: TrackletWindow, cache: IdentityCache) -> list[_Node]:
    nodes, queries_by_identity = [], defaultdict(list)
    for tracklet in tracklets:
        if (identity_id := window.identity_ids[tracklet]) is None:
            nodes.append(_Node(None, False, tracklet.get_templates(), [tracklet]))
        else:
            queries_by_identity[identity_id].append(tracklet)
    nearest_templates: dict[int, list[Template]] = {identity_id: [] for identity_id in queries_by_identity}
    queries = [template for tracklet in tracklets for template in tracklet.get_templates()]
    max_identity_count = len(nearest_templates) + _MAX_SHORTLISTED_IDENTITIES
    for matches in cache.search_templates(queries, _SHORTLIST_TEMPLATES):
        shortlist = list(dict.fromkeys(identity_id for identity_id, _ in matches))[:_SHORTLIST_IDENTITIES]
        for identity_id, template in matches:
            is_admitted = identity_id in nearest_templates or len(nearest_templates) < max_identity_count
            if identity_id in shortlist and is_admitted:
                nearest_templates.setdefault(identity_id, []).append(template)
    for identity_id, nearest in nearest_templates.items():
        if identity := cache.get(identity_id):
            members = window.list_members(identity_id, _MAX_ANCHOR_SIZE)
            members.sort(key=lambda member: (member.is_ended, -member.end_time))
            latest = [*queries_by_identity[identity_id], *members[:_MAX_MOVABLE_TRACKLETS]]
            movable = {member: member.get_templates() for member in latest if member not in window.pinned}
            nodes += _build_identity_nodes(identity, movable, members, nearest)
    return nodes


def _build_identity_nodes(
    identity: Identity, movable: dict[Tracklet, list[Template]], members: list[Tracklet], nearest: list[Template]
) -> list[_Node]:
    """Returns an identity's anchor, and a node for each movable tracklet. By default the oldest is the anchor."""
    movable_keys = {template.key for templates in movable.values() for template in templates}
    # An identity may have thousands of enrolled templates, so the nearest come first.
    candidates = (
        identity.templates.values()
        if len(identity.templates) <= _MAX_ANCHOR_SIZE
        else [*nearest, *identity.templates.values()]
    )
    templates = [template for template in dict.fromkeys(candidates) if template.key not in movable_keys][
        :_MAX_ANCHOR_SIZE
    ]
    cannot_link_ids = {identity_id for template in templates for identity_id in template.cannot_link_ids}
    immovable = [member for member in members if member not in movable]
    if not templates:
        if not movable:
            return []
        immovable.append(oldest := min(movable, key=lambda member: (not member.is_confirmed, member.start_time)))
        templates = movable.pop(oldest)
    anchor = _Node(identity, True, templates, immovable, cannot_link_ids)
    return [anchor, *(_Node(identity, False, values, [member]) for member, values in movable.items())]


def _compute_score_sums(
    nodes: list[_Node], cache: IdentityCache, log_prior_odds: float, is_final: bool
) -> tuple[Floats, Floats]:
    """Returns the arguments of `cluster_by_average_linkage`, where the score of two templates is their log odds."""
    templates = [template for node in nodes for template in node.templates]
    bounds = np.cumsum([0, *(len(node.templates) for node in nodes)])
    scorer = PairScorer(cache.score_model, templates)
    template_weights = _compute_template_weights(templates, scorer)
    weights = np.add.reduceat(template_weights, bounds[:-1])
    ids = np.array([node.identity.id if node.identity else -1 - index for index, node in enumerate(nodes)])
    is_tentative = [
        not (node.identity or node.tracklets[0].is_ended or node.tracklets[0].is_confirmed) for node in nodes
    ]
    return_log_odds = np.array([cache.score_model.estimate_return_log_odds(domain) for domain in scorer.domains])
    priors = log_prior_odds + return_log_odds[scorer.domain_indices[bounds[:-1]]]
    offsets = (np.array(is_tentative) * _TENTATIVE_LOG_ODDS + priors / 2).astype(np.float32)
    score_sums = np.empty((len(nodes), len(nodes)), np.float32)
    blocks = [range(start, min(start + _BLOCK_NODES, len(nodes))) for start in range(0, len(nodes), _BLOCK_NODES)]
    template_blocks = [slice(bounds[block.start], bounds[block.stop]) for block in blocks]
    anchors = {index: node.identity for index, node in enumerate(nodes) if node.is_anchor and node.identity}
    mixtures = [index for index, identity in anchors.items() if identity.is_mixture]
    for block, rows, ratios in zip(
        blocks, template_blocks, scorer.iter_log_likelihood_ratios(template_blocks), strict=True
    ):
        sums = np.add.reduceat(ratios * (template_weights[rows] @ template_weights.T), bounds[:-1], axis=1)
        starts, pair_weights = bounds[block] - rows.start, weights[block] @ weights.T
        means = np.add.reduceat(sums, starts) / pair_weights
        for index in filter(block.__contains__, mixtures):
            node_rows = slice(bounds[index] - rows.start, bounds[index + 1] - rows.start)
            best = (sums[node_rows] / (template_weights[rows][node_rows] @ weights.T)).max(axis=0) - math.log(
                node_rows.stop - node_rows.start
            )
            means[index - block.start] = np.maximum(means[index - block.start], best)
        if not is_final:
            means += _HYSTERESIS_LOG_ODDS * (ids[block, None] == ids)
        score_sums[block] = (means + offsets[block, None] + offsets) * pair_weights
    score_sums[mixtures] = np.maximum(score_sums[mixtures], score_sums[:, mixtures].T)
    score_sums[:, mixtures] = score_sums[mixtures].T
    named = [index for index, identity in anchors.items() if identity.name]
    score_sums[np.ix_(named, named)] = -np.inf
    return score_sums, weights


def _compute_template_weights(templates: list[Template], scorer: PairScorer) -> Floats:
    """Returns a vector per template, whose dot product with another is the weight of that pair.

    A pair under different lighting counts only where there is no other. The crops of a tracklet are correlated, so the
    weight grows with the square root of their number.
    """
    lightings = np.array([domain.assumed_lighting for domain in scorer.domains])
    one_hot = (lightings[:, None] == np.unique(lightings)) * math.sqrt(1 - _CROSS_LIGHTING_WEIGHT)
    by_domain = np.column_stack([one_hot, np.full(len(lightings), math.sqrt(_CROSS_LIGHTING_WEIGHT))])
    weights: Floats = by_domain[scorer.domain_indices] * np.sqrt([[template.weight] for template in templates])
    return weights.astype(np.float32)


def _apply_cannot_link_constraints(score_sums: Floats, nodes: list[_Node], cache: IdentityCache) -> None:
    intervals_by_camera: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    nodes_by_identity = defaultdict(list)
    for index, node in enumerate(nodes):
        nodes_by_identity[node.identity].append(index)
        for tracklet in node.tracklets:
            intervals_by_camera[tracklet.camera] += [(index, *interval) for interval in tracklet.intervals]
    for intervals in filter(None, intervals_by_camera.values()):
        table: Array = np.array(intervals)
        indices, firsts, lasts = table.T
        rows, columns = np.nonzero((firsts[:, None] <= lasts) & (firsts <= lasts[:, None]))
        score_sums[indices[rows], indices[columns]] = -np.inf
    for index, node in enumerate(nodes):
        identities = {cache.get(identity_id) for identity_id in node.cannot_link_ids} - {None, node.identity}
        if others := [other for identity in identities for other in nodes_by_identity.get(identity, ())]:
            score_sums[index, others] = score_sums[others, index] = -np.inf
