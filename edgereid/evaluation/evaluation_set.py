"""Defines the evaluation set (test sequences and their protocols), and scores a model on it."""

from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

from edgereid.data.dataset import Tracklet
from edgereid.evaluation.embedding import embed_with_prefetch
from edgereid.evaluation.metrics import EvaluationProtocol, compute_retrieval_scores
from edgereid.evaluation.reranking import RERANKING_DESCRIPTION
from edgereid.results import Evaluation
from edgereid_runtime.arrays import Array
from edgereid_runtime.embedding.embedder import Embedder

SysuSearch = Literal["all", "indoor"]
SysuShots = Literal[1, 10]
SysuGalleries = Literal["seeded", "official"]


@dataclass(frozen=True)
class ProtocolOptions:
    """Holds the parameters of an evaluation protocol. `edgereid.evaluate` documents each field."""

    frames: int | None = None  # per sequence; by default all, but one for SYSU-MM01
    # SYSU-MM01 only
    search: SysuSearch = "all"
    shots: SysuShots = 1
    galleries: SysuGalleries = "seeded"


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    """Holds the test sequences, and the protocols that refer to them by their indices in `items`."""

    items: list[Tracklet]
    protocols: dict[str, EvaluationProtocol]  # "all", and "day", "night" and "cross" where the data have them


def encode_labels_as_sorted_indices(labels: list[str]) -> Array:
    """Returns each label's index among the sorted distinct labels."""
    return np.unique(labels, return_inverse=True)[1]


def score_model(embedder: Embedder, evaluation_set: EvaluationSet, *, rerank: bool = False) -> Evaluation:
    """Embeds the set's items, and scores them overall and for each modality."""
    vectors = embed_with_prefetch(embedder, evaluation_set.items)
    scores = {
        name: compute_retrieval_scores(protocol, vectors, rerank=rerank)
        for name, protocol in evaluation_set.protocols.items()
    }
    description = evaluation_set.protocols["all"].name
    return Evaluation(
        **msgspec.structs.asdict(scores.pop("all")),
        protocol=f"{description}, {RERANKING_DESCRIPTION}" if rerank else description,
        ap_definition=evaluation_set.protocols["all"].ap_definition,
        modalities=scores,
        reranked=rerank,
    )
