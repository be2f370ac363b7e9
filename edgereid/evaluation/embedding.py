"""Embeds many sequences, prefetching the next batch of frames during inference."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice
from operator import itemgetter
from typing import TypeVar

from edgereid.progress import track_progress
from edgereid_runtime.arrays import Floats
from edgereid_runtime.embedding.backend_selection import reaches_long_job_crop_count
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.images.preprocessing import Crop, preprocess_crop

Item = TypeVar("Item")


def embed_with_prefetch(embedder: Embedder, sequences: Sequence[Iterable[Crop]]) -> Floats:
    """Returns the embeddings [N, E] of N non-empty sequences, with a progress bar. Array crops must be RGB."""
    if reaches_long_job_crop_count(sequences):
        embedder.warm_up()
    manifest, backend = embedder.manifest, embedder.backend
    frames = (
        (index, preprocess_crop(crop, manifest.height, manifest.width, "rgb"))
        for index, sequence in enumerate(sequences)
        for crop in sequence
    )
    # The frames are prefetched as one stream, and then regrouped by sequence index.
    by_sequence = groupby(_prefetch_items(frames, backend.max_batch), key=itemgetter(0))
    prefetched = (map(itemgetter(1), indexed_frames) for _, indexed_frames in by_sequence)
    description = f"Embedding ({backend.name}, {manifest.precision})"
    return embedder.embed(track_progress(prefetched, description, len(sequences)), color="rgb")


def _prefetch_items(items: Iterator[Item], prefetch_count: int) -> Iterator[Item]:
    """Yields `items` unchanged, while a background thread produces the next `prefetch_count` of them."""
    with ThreadPoolExecutor(1) as pool:
        next_chunk = pool.submit(lambda: list(islice(items, prefetch_count)))
        while chunk := next_chunk.result():
            next_chunk = pool.submit(lambda: list(islice(items, prefetch_count)))
            yield from chunk
