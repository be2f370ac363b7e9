"""Implements exact nearest-neighbor search over a gallery's templates, in memory."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from edgereid_runtime.arrays import Array, Floats, iter_similarity_rows
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.matching.dot_product import limit_blas_threads
from edgereid_runtime.matching.index import VectorIndex
from edgereid_runtime.matching.match_rule import MatchRule

_LOAD_BATCH_ROWS = 1024
_COHORT_SIZE = 64
_PROBE_ROWS = 2048


class Match(NamedTuple):
    """Holds one result of `Gallery.search`.

    Attributes:
        name: The person's name.
        score: The cosine similarity, from -1 to 1, between the query and that name's nearest matching vector.
    """

    name: str
    score: float


class Candidate(NamedTuple):
    """Holds one result of `Gallery.find_people`.

    Attributes:
        id: The person's current id.
        name: The person's name, or None if the person is unnamed.
        score: The cosine similarity, from -1 to 1, between the query and the person's nearest vector. For a match,
            that is the nearest matching vector.
        is_match: Whether the rule of `Gallery.search` accepts the person. Otherwise the person is only similar.
    """

    id: int
    name: str | None
    score: float
    is_match: bool


class TemplateSearch:
    """Ranks the identities of a set of templates by their nearest template. Queries are unit vectors, or zeros."""

    def __init__(self, width: int, rule: MatchRule, threads: int | None) -> None:
        self._width, self._rule = width, rule
        self._index: VectorIndex[int] = VectorIndex(
            width,
            threads,
            template_id=np.int64,
            identity_id=np.int64,
            name=object,
            residual_norm=np.float32,
            lighting=np.int64,
        )

    def __len__(self) -> int:
        return len(self._index)

    def add(self, templates: Iterable[tuple[int, int, str | None, bytes]], max_count: int) -> None:
        """Adds (template id, identity id, name, little-endian float32 vector) tuples, at most `max_count`."""
        self._index.reserve(max_count)
        templates = iter(templates)
        while batch := list(islice(templates, _LOAD_BATCH_ROWS)):
            for _, identity_id, name, blob in batch:
                if len(blob) != 4 * self._width:
                    raise EdgeReidError(
                        f"The gallery is corrupt: a vector of {name or f'id {identity_id}'} has {len(blob)} bytes "
                        f"instead of {4 * self._width}. Remove that person, or restore a backup."
                    )
            template_ids, identity_ids, names, blobs = zip(*batch, strict=True)
            vectors = np.frombuffer(b"".join(blobs), "<f4").reshape(len(batch), self._width)
            with limit_blas_threads():
                _, residual_norms, lightings = self._rule.project_out_lighting(vectors)
            self._index.add(
                template_ids,
                vector=vectors,
                template_id=template_ids,
                identity_id=identity_ids,
                name=names,
                residual_norm=residual_norms,
                lighting=lightings,
            )

    def remove(self, template_ids: Iterable[int]) -> None:
        """Removes templates. Unknown ids are ignored."""
        for template_id in template_ids:
            self._index.remove(template_id)

    def clear(self) -> None:
        """Removes all templates, and frees their memory."""
        self._index.clear()

    def close(self) -> None:
        """Stops the search threads, and removes all templates."""
        self._index.close()

    def find_by_cosine(self, queries: Floats, k: int, min_cosine: float) -> list[list[Candidate]]:
        """Returns, for each of `queries` [Q, E], up to `k` identities that reach `min_cosine`, best first."""
        results = []
        with limit_blas_threads():
            for query, cosines in zip(queries, self._iter_dot_products(queries), strict=True):
                is_kept = cosines >= (min_cosine if query.any() else np.inf)
                if np.count_nonzero(is_kept) > 4 * _PROBE_ROWS:
                    # Any k identities give a lower bound on the top k scores, which prunes most rows before sorting.
                    probed = self._select_top_identities(np.arange(_PROBE_ROWS), cosines[:_PROBE_ROWS], k, False)
                    if len(probed) == k:
                        is_kept = cosines >= max(min_cosine, probed[-1].score)
                (rows,) = np.nonzero(is_kept)
                results.append(self._select_top_identities(rows, cosines[rows], k, is_match=False))
        return results

    def find_matches(self, queries: Floats, k: int) -> list[list[Candidate]]:
        """Returns, for each of `queries` [Q, E], up to `k` identities that the rule accepts, best first."""
        if not len(self):
            return [[] for _ in queries]
        vectors, identity_ids, residual_norms, lightings = map(
            self._index.get_column, ("vector", "identity_id", "residual_norm", "lighting")
        )
        # Most identities are impostors for any one query, so a strided sample serves as the cohort.
        sample_rows = np.arange(0, len(self), len(self) // _COHORT_SIZE + 1)
        cohort_rows = np.array([*dict(zip(identity_ids[sample_rows].tolist(), sample_rows, strict=True)).values()])
        self._rule.prepare_background_cohort(len(cohort_rows) - 1)
        min_scores = self._rule.compute_min_scores(len(self))
        results = []
        with limit_blas_threads():
            residuals, _, query_lightings = self._rule.project_out_lighting(queries)
            # A residual is orthogonal to the lighting directions, so the stored vectors need no projection.
            products = self._iter_dot_products(residuals)
            for query, residual, lighting, cosines in zip(queries, residuals, query_lightings, products, strict=True):
                cosines /= residual_norms
                # An impostor mean is not negative, so normalization only lowers a score.
                (rows,) = np.nonzero(cosines >= (min_scores[lighting] if query.any() else np.inf))
                if len(rows):
                    nearest_id = identity_ids[rows[cosines[rows].argmax()]]
                    cohort_cosines = cosines[cohort_rows[identity_ids[cohort_rows] != nearest_id]]
                    scores = self._rule.normalize_scores(cosines[rows], residual, cohort_cosines)
                    rows = rows[scores >= np.maximum(min_scores, min_scores[lighting])[lightings[rows]]]
                results.append(self._select_top_identities(rows, vectors[rows] @ query, k, is_match=True))
        return results

    def _iter_dot_products(self, queries: Floats) -> Iterator[Floats]:
        vectors = self._index.get_column("vector")
        return iter_similarity_rows(queries, vectors, lambda block, _: self._index.compute_dot_products(block))

    def _select_top_identities(self, rows: Array, cosines: Floats, k: int, is_match: bool) -> list[Candidate]:
        """Returns the `k` identities with the highest cosines among `rows`. Ties go to the lower template id."""
        template_ids, identity_ids, names = map(self._index.get_column, ("template_id", "identity_id", "name"))
        count = 8 * k  # enough unless identities have many templates, and much cheaper than a full sort
        while True:
            top = np.arange(len(rows)) if count >= len(rows) else np.argpartition(cosines, -count)[-count:]
            top = top[np.lexsort((template_ids[rows[top]], -cosines[top]))]
            best: dict[int, Candidate] = {}
            for index, identity_id in zip(top.tolist(), identity_ids[rows[top]].tolist(), strict=True):
                if identity_id not in best:
                    best[identity_id] = Candidate(identity_id, names[rows[index]], float(cosines[index]), is_match)
                    if len(best) == k:
                        break
            if len(best) == k or len(top) == len(rows):
                return list(best.values())
            count *= 8
