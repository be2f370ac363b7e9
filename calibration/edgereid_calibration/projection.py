"""Fits the linear projection that reduces an embedding's width."""

import hashlib

import msgspec
import numpy as np

from edgereid_runtime.arrays import Floats
from edgereid_runtime.formats.manifest import Manifest, Projection


def fit_projection(vectors: Floats, width: int, space: str) -> Projection:
    """Returns the truncated SVD of `vectors` [N, E], from the embedding space `space`, as a projection to `width`.

    The data are not centered, so that cosines are preserved.
    """
    _, _, right_singular_vectors = np.linalg.svd(vectors, full_matrices=False)
    return Projection(space, right_singular_vectors[:width].T.astype("<f2").tobytes())


def decode_projection_matrix(projection: Projection, source_width: int) -> Floats:
    """Returns the stored matrix as float32 [source_width, projected width]."""
    return np.frombuffer(projection.matrix, "<f2").reshape(source_width, -1).astype(np.float32)


def add_projection_to_manifest(manifest: Manifest, projection: Projection) -> Manifest:
    """Returns a copy of `manifest` with the projection, the reduced width and a new embedding space."""
    return msgspec.structs.replace(
        manifest,
        projection=projection,
        embedding_width=len(projection.matrix) // (2 * manifest.embedding_width),
        space=hashlib.sha256(manifest.space.encode() + projection.matrix).hexdigest()[:16],
    )
