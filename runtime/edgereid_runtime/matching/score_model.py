"""Scores pairs of templates by appearance and time, with statistics that it learns for each pair of domains."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import numpy as np

from edgereid_runtime.arrays import Floats
from edgereid_runtime.formats.manifest import Manifest
from edgereid_runtime.matching.score_normalization import Domain, DomainKey
from edgereid_runtime.matching.scoring import compute_log_likelihood_ratios, get_prior_impostor_distance
from edgereid_runtime.matching.statistics import DomainStatistics, PairStatistics
from edgereid_runtime.matching.transition_prior import BIN_COUNT, get_gap_bins

MAX_UNUSED_CAMERA_COUNT = 256  # closed cameras without templates, whose statistics are kept
_MAX_PAIRS_PER_DOMAIN = 64
_SAME_DOMAIN_GENUINE_MEAN, _CROSS_DOMAIN_GENUINE_MEAN = 0.75, 0.6  # priors, for templates of unlimited weight
# The upper bound keeps the near-copies of fragmented tracks from raising the threshold for real returns.
_MIN_GENUINE_MEAN, _MAX_GENUINE_MEAN = 0.3, 0.75
_GENUINE_PRIOR_WEIGHT = 5  # in matches
_CROP_NOISE_RATIO = 0.25  # the variance of one good crop's noise, over that of the rest of its embedding
_RETURN_PRIOR_WEIGHT, _MAX_RETURN_RATE = 10, 0.95
_TRANSITION_WEIGHT = 2.0  # averaging over pairs dilutes the evidence of the one pair that is adjacent in time


@dataclass(frozen=True, slots=True, eq=False)
class Template:
    """Holds the mean embedding of one tracklet under one lighting, or an enrolled embedding.

    Attributes:
        key: Its key in the gallery.
        vector: The unit-length embedding, [E].
        domain: Its camera and lighting.
        weight: The equivalent number of good crops.
        start_time: When its tracklet began, or NaN if that is unknown.
        end_time: When its tracklet was last seen, or NaN.
        cannot_link_ids: Some identities that were in the same frame.
    """

    key: int
    vector: Floats
    domain: DomainKey
    weight: float
    start_time: float = np.nan
    end_time: float = np.nan
    cannot_link_ids: tuple[int, ...] = ()


class ScoreModel:
    """Holds the domains of a site, and their statistics."""

    def __init__(self, manifest: Manifest) -> None:
        self._width, self._prior_distance = manifest.embedding_width, get_prior_impostor_distance(manifest)
        self._domains: dict[DomainKey, Domain] = {}
        self._statistics: dict[str, dict[str, DomainStatistics]] = {}  # by camera and lighting
        self._transition_log_ratios: dict[DomainKey, dict[str, Floats]] = {}  # a cache, by later and earlier domain

    def get_domain(self, key: DomainKey) -> Domain:
        """Returns a domain, which is created on first use."""
        if key not in self._domains:
            statistics = DomainStatistics()
            if key.camera is not None:
                statistics = self._statistics.setdefault(key.camera, {}).setdefault(key.lighting, statistics)
            self._domains[key] = Domain(key, statistics, self._width, self._prior_distance)
        return self._domains[key]

    def estimate_genuine_mean(self, first: DomainKey, second: DomainKey) -> float:
        """Returns the mean genuine score of two domains: a prior, updated by the matches in both directions."""
        weight: float = _GENUINE_PRIOR_WEIGHT
        total = weight * (_SAME_DOMAIN_GENUINE_MEAN if first == second else _CROSS_DOMAIN_GENUINE_MEAN)
        for later, earlier in {(first, second), (second, first)}:
            if pair := self.get_domain(later).statistics.pairs.get(earlier.name):
                weight += pair.genuine_scores.count
                total += pair.genuine_scores.count * pair.genuine_scores.mean
        return min(_MAX_GENUINE_MEAN, max(_MIN_GENUINE_MEAN, total / weight))

    def estimate_return_log_odds(self, key: DomainKey) -> float:
        """Returns the log odds that a tracklet of a domain shows a known identity."""
        rate = self.get_domain(key).statistics.returns.compute_posterior_mean(0.5, _RETURN_PRIOR_WEIGHT)
        rate = min(_MAX_RETURN_RATE, max(1 - _MAX_RETURN_RATE, rate))
        return math.log(rate / (1 - rate))

    def get_transition_log_ratios(self, later: DomainKey, earlier: DomainKey) -> "Floats | float":
        """Returns the evidence of each bin of the time gap from domain `earlier` to domain `later`."""
        if not (pair := self.get_domain(later).statistics.pairs.get(name := earlier.name)):
            return 0
        cache = self._transition_log_ratios.setdefault(later, {})
        if name not in cache:
            cache[name] = _TRANSITION_WEIGHT * pair.transitions.compute_log_ratios()
        return cache[name]

    def add_match(
        self, later: DomainKey, earlier: DomainKey, score: float, gaps_s: tuple[Floats, Floats], probability: float
    ) -> None:
        """Learns from a match that is genuine with `probability`. `gaps_s` are as for `TransitionHistogram`."""
        pairs = self.get_domain(later).statistics.pairs
        pair = pairs[earlier.name] = pairs.pop(earlier.name, PairStatistics())  # reinserted as the most recent
        pair.genuine_scores.add_sample(score, probability)
        pair.transitions.add_match(*gaps_s, probability)
        if len(pairs) > _MAX_PAIRS_PER_DOMAIN:
            del pairs[next(iter(pairs))]
            self._transition_log_ratios.pop(later, None)
        self._transition_log_ratios.get(later, {}).pop(earlier.name, None)

    def retain_cameras(self, cameras: Collection[str | None]) -> list[str]:
        """Unloads the domains of all other cameras. Returns the cameras whose statistics have expired."""
        self._domains = {key: domain for key, domain in self._domains.items() if key.camera in cameras}
        self._transition_log_ratios = {}
        unused = sorted((camera for camera in self._statistics if camera not in cameras), key=self.get_sequence)
        for camera in (expired := unused[:-MAX_UNUSED_CAMERA_COUNT]):
            del self._statistics[camera]
        return expired

    def get_sequence(self, camera: str) -> int:
        """Returns the logical timestamp with which a camera's statistics were last encoded."""
        return max((statistics.sequence for statistics in self._statistics[camera].values()), default=0)

    def encode_statistics(self, camera: str, sequence: int) -> bytes:
        """Returns a camera's statistics as JSON, with the logical timestamp `sequence`."""
        for statistics in self._statistics.setdefault(camera, {}).values():
            statistics.sequence = sequence
        return msgspec.json.encode(self._statistics[camera])

    def load_statistics(self, camera: str, encoded: bytes) -> None:
        """Loads the result of `encode_statistics`. Statistics that are out of range are discarded."""
        by_lighting = self._statistics.setdefault(camera, {})
        with suppress(msgspec.DecodeError):
            by_lighting |= msgspec.json.decode(encoded, type=dict[str, DomainStatistics])
        for lighting, statistics in by_lighting.items():
            self._transition_log_ratios.pop(key := DomainKey(camera, lighting), None)
            if key in self._domains:
                self._domains[key].statistics = statistics


class PairScorer:
    """Scores all pairs of N templates, by blocks of rows, with a snapshot of a model's statistics.

    Attributes:
        domains: The D distinct domains of the templates.
        domain_indices: Each template's index in `domains`, [N].
        reliabilities: The expected cosine of each template with its noise-free embedding, [N].
        impostor_stds: The impostor standard deviation of each pair of domains, [D, D].
    """

    def __init__(self, model: ScoreModel, templates: Sequence[Template]) -> None:
        indices: dict[DomainKey, int] = {}
        self.domain_indices = np.array([indices.setdefault(template.domain, len(indices)) for template in templates])
        self._model, self.domains = model, list(indices)
        centers, _, means, stds, separabilities = (
            np.array(values, np.float32)
            for values in zip(*(model.get_domain(key).get_normalization() for key in self.domains), strict=True)
        )
        vectors = np.array([template.vector for template in templates], np.float32) - centers[self.domain_indices]
        self._vectors = vectors / (np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-9)
        self._impostor_means = np.minimum.outer(means, means)  # two domains share at most the smaller shift
        self._separabilities = np.minimum.outer(separabilities, separabilities)
        self.impostor_stds = np.sqrt(np.outer(stds, stds))
        weights, self._start_times, self._end_times = np.array(
            [(template.weight, template.start_time, template.end_time) for template in templates]
        ).T
        self.reliabilities = np.sqrt(weights / (weights + _CROP_NOISE_RATIO)).astype(np.float32)

    def compute_scores(self, rows: slice) -> Floats:
        """Returns the normalized scores [rows, N], on which impostors have a mean of 0 and a copy has 1."""
        means = self._expand_domain_pairs(self._impostor_means, rows)
        scores: Floats = (self._vectors[rows] @ self._vectors.T - means) / (1 - means)
        return scores

    def iter_log_likelihood_ratios(self, row_blocks: Sequence[slice]) -> Iterator[Floats]:
        """Yields the LLR [rows, N] of appearance and time, for each of `row_blocks`."""
        count = len(self.domains)
        genuine_means = np.empty((count, count), np.float32)
        transitions = np.empty((count, count, BIN_COUNT + 1), np.float32)
        for row, later in enumerate(self.domains):
            for column, earlier in enumerate(self.domains):
                transitions[row, column] = self._model.get_transition_log_ratios(later, earlier)
                if column <= row:
                    genuine_means[row, column] = self._model.estimate_genuine_mean(later, earlier)
                    genuine_means[column, row] = genuine_means[row, column]
        starts, ends, columns = self._start_times, self._end_times, self.domain_indices
        for rows in row_blocks:
            means = self._expand_domain_pairs(genuine_means, rows) * self.reliabilities[rows, None] * self.reliabilities
            stds = self._expand_domain_pairs(self.impostor_stds, rows)
            ratios = compute_log_likelihood_ratios(self.compute_scores(rows), means, stds)
            bins = get_gap_bins(np.maximum(starts[rows, None] - ends, starts - ends[rows, None]))
            forward, backward = (
                transitions[columns[rows, None], columns, bins],
                transitions[columns, columns[rows, None], bins],
            )
            is_later, is_earlier = ends[rows, None] > ends, ends[rows, None] < ends
            ratios += np.where(is_later, forward, np.where(is_earlier, backward, np.maximum(forward, backward)))
            yield np.minimum(ratios, ratios * self._expand_domain_pairs(self._separabilities, rows))

    def _expand_domain_pairs(self, table: Floats, rows: slice) -> Floats:
        expanded: Floats = table[self.domain_indices[rows]].take(self.domain_indices, axis=1)
        return expanded
