"""Renders the result of a parity check as a self-contained HTML page."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from edgereid.data.dataset import Tracklet
from edgereid.evaluation.comparison import Comparison
from edgereid.evaluation.evaluation_set import EvaluationSet
from edgereid.evaluation.metrics import EvaluationProtocol, Trial, iter_genuine_and_impostor_masks, rank_gallery
from edgereid.reports.charts import render_histogram, render_line_chart
from edgereid.reports.pages import TEMPLATES
from edgereid_runtime.arrays import Floats, compute_row_cosines
from edgereid_runtime.formats.manifest import Manifest, Parity

_PAIR_SAMPLE_SIZE = 2048


class _Thumbnail(NamedTuple):
    jpeg: bytes
    label: str
    css_class: str


_Ranking = tuple[list[_Thumbnail], float]  # the nearest items, and the AP


def render_parity_report(
    title: str, manifest: Manifest, parity: Parity, comparison: Comparison, evaluation_set: EvaluationSet | None
) -> str:
    """Returns the page's HTML: the verdict, the drift and, for labeled data, accuracy charts and example crops."""
    cosines = compute_row_cosines(comparison.vectors, comparison.aligned_reference_vectors)
    accuracy_charts, changed_queries = [], []
    if evaluation_set and evaluation_set.protocols:
        protocol = evaluation_set.protocols["all"]
        accuracy_charts = [
            _render_cmc_chart(protocol, comparison),
            _render_score_histogram(protocol, comparison, manifest),
        ]
        changed_queries = _list_queries_with_largest_ap_change(evaluation_set, comparison)
    return TEMPLATES.get_template("parity.html").render(
        generator="edgereid verify",
        title=title,
        parity=parity,
        quantization=manifest.quantisation,
        accuracy_charts=accuracy_charts,
        drift_chart=render_histogram("Sequences by drift", "1 - cosine to the reference", {"model": 1 - cosines}),
        changed_queries=changed_queries,
    )


def _get_vectors_by_model(comparison: Comparison) -> dict[str, Floats]:
    return {"reference": comparison.reference_vectors, "model": comparison.vectors}


def _render_cmc_chart(protocol: EvaluationProtocol, comparison: Comparison) -> str:
    ranks, curves = np.arange(1.0, 21), {}
    for name, vectors in _get_vectors_by_model(comparison).items():
        first_ranks = np.concatenate([rank_gallery(protocol, trial, vectors).first_rank for trial in protocol.trials])
        curves[name] = 100 * (first_ranks[:, None] <= ranks).mean(axis=0)
    return render_line_chart("CMC: queries matched, in percent", "rank", ranks, curves)


def _render_score_histogram(protocol: EvaluationProtocol, comparison: Comparison, manifest: Manifest) -> str:
    # The sample keeps each identity's items together, so that it retains their genuine pairs.
    has_queries = np.isin(protocol.identity_ids, protocol.identity_ids[protocol.trials[0].queries])
    identity_order = np.argsort(protocol.identity_ids[has_queries], kind="stable")
    sample = np.flatnonzero(has_queries)[identity_order][:_PAIR_SAMPLE_SIZE]
    first, second = np.triu_indices(len(sample), 1)
    vectors, identity_ids = comparison.vectors[sample], protocol.identity_ids[sample]
    cosines, is_genuine = (vectors @ vectors.T)[first, second], identity_ids[first] == identity_ids[second]
    groups = {"genuine": cosines[is_genuine], "impostor": cosines[~is_genuine]}
    threshold = manifest.threshold.similarity if manifest.threshold else None
    return render_histogram("Pairs by score", "cosine", groups, threshold)


def _list_queries_with_largest_ap_change(
    evaluation_set: EvaluationSet, comparison: Comparison
) -> list[tuple[_Thumbnail, list[_Ranking]]]:
    protocol = evaluation_set.protocols["all"]
    trial = protocol.trials[0]
    before, after = (rank_gallery(protocol, trial, vectors) for vectors in _get_vectors_by_model(comparison).values())
    rows = []
    changes = np.abs(np.round(100 * after.average_precision, 1) - np.round(100 * before.average_precision, 1))
    for index in np.argsort(-changes)[: min(6, np.count_nonzero(changes))]:
        query = after.queries[index]
        is_genuine, is_impostor = next(
            iter_genuine_and_impostor_masks(protocol, Trial(np.array([query]), trial.gallery))
        )
        is_scored = is_genuine | is_impostor
        gallery, css_classes = trial.gallery[is_scored], np.where(is_genuine[is_scored], "genuine", "impostor")
        rankings = []
        for vectors, ranking in zip(_get_vectors_by_model(comparison).values(), (before, after), strict=True):
            nearest = np.argsort(-(vectors[gallery] @ vectors[query]))[:6]
            thumbnails = [_create_thumbnail(evaluation_set.items[gallery[row]], css_classes[row]) for row in nearest]
            rankings.append((thumbnails, float(ranking.average_precision[index])))
        rows.append((_create_thumbnail(evaluation_set.items[query], ""), rankings))
    return rows


def _create_thumbnail(item: Tracklet, css_class: str) -> _Thumbnail:
    buffer = io.BytesIO()
    Image.fromarray(item.read_crop(len(item) // 2)).resize((48, 96)).save(buffer, "JPEG", quality=85)
    return _Thumbnail(buffer.getvalue(), f"{item.person}, camera {item.camera}", str(css_class))
