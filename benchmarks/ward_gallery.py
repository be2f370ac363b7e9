"""Open-set recognition on WARD's test people, by day and under simulated lighting changes.

A gallery holds 1, 3 or 6 identities from one camera. The queries are every full window of the impostors, and of the
enrolled identities from other cameras, in the gallery's lighting. Rates are means over the enrollment camera and 40
random galleries. The lighting transforms are implemented independently of those in the product.
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

from edgereid import Embedder, Gallery
from edgereid.data.dataset import Tracklet
from edgereid.data.layouts import read_dataset
from edgereid.data.lighting import simulate_infrared
from edgereid_runtime.arrays import Array, Floats, Pixels, l2_normalize

GALLERY_SIZES = (1, 3, 6)


def get_normalized_y_coordinates(crop: Pixels) -> Array:
    return np.linspace(-1, 1, crop.shape[0])[:, None, None]


def get_normalized_x_coordinates(crop: Pixels) -> Array:
    return np.linspace(-1, 1, crop.shape[1])[:, None]


def generate_random_field(crop: Pixels, row_count: int, column_count: int) -> Array:
    """Returns a grid of uniform values that is interpolated to the crop's size, and seeded by its pixels."""
    grid = np.random.default_rng(int(crop.sum())).random((row_count, column_count))
    return cv2.resize(grid, crop.shape[1::-1])[..., None]


LIGHTING_TRANSFORMS: dict[str, Callable[[Pixels], Array]] = {
    "Day": lambda crop: crop,
    "Gray": lambda crop: cv2.cvtColor(cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB),
    "A quarter of the light": lambda crop: crop / 4,
    "Simulated infrared": simulate_infrared,
    "Orange light": lambda crop: crop * [1, 0.6, 0.15],
    "Glare": lambda crop: crop * 1.8 + 60,
    # Transforms that neither training nor the threshold fit simulates.
    "Spotlight": lambda crop: (
        crop * 1.6 * np.exp(-2 * (get_normalized_y_coordinates(crop) ** 2 + get_normalized_x_coordinates(crop) ** 2))
    ),
    "Flicker bands": lambda crop: crop * (0.7 + 0.3 * np.sin(14 * get_normalized_y_coordinates(crop))),
    "Two colored lamps": lambda crop: crop * (0.7 + get_normalized_x_coordinates(crop) * [0.3, -0.1, -0.3]),
    "Equalized contrast": lambda crop: np.dstack([cv2.equalizeHist(channel) for channel in cv2.split(crop)]),
    "Dusk, in 8 levels, smeared": lambda crop: cv2.blur(crop // 32 * 12, (7, 1)),
    "Overexposed green infrared": lambda crop: simulate_infrared(crop) * [1.5, 1.9, 1.5],
    "Shadows of a fence": lambda crop: (
        crop
        * (
            0.65
            + 0.35 * np.sign(np.sin(6 * get_normalized_x_coordinates(crop) + 9 * get_normalized_y_coordinates(crop)))
        )
    ),
    "Flare from above": lambda crop: crop * 0.7 + 90 * (1 - get_normalized_y_coordinates(crop)) * [1, 0.9, 0.7],
    "Hue rotation": lambda crop: crop[..., [1, 2, 0]],
    # Transforms that the background cohort does not simulate either, and that no setting was chosen on.
    "Dappled shade": lambda crop: crop * (0.4 + 0.8 * (generate_random_field(crop, 12, 6) > 0.5)),
    "Rain streaks": lambda crop: crop * 0.8 + 130 * (generate_random_field(crop, 10, 48) > 0.8),
    "Negative gray": lambda crop: 255 - crop.mean(axis=2, keepdims=True).repeat(3, axis=2),
}


def convert_to_uint8(crop: Array) -> Pixels:
    return np.asarray(np.rint(crop).clip(0, 255), np.uint8)


def embed_tracklets(
    embedder: Embedder, tracklets: Sequence[list[Pixels]], lighting: str, window_length: int
) -> dict[str, Array]:
    """Returns a template for each tracklet, a query for each full window, and each query's tracklet index."""
    windows = [
        (index, crops[start : start + window_length])
        for index, crops in enumerate(tracklets)
        for start in range(0, len(crops), window_length)
    ]
    transform = LIGHTING_TRANSFORMS[lighting]
    vectors = embedder.embed(
        ([convert_to_uint8(transform(crop)) for crop in crops] for _, crops in windows), color="rgb"
    )
    indices, lengths = np.array([(index, len(crops)) for index, crops in windows]).T
    templates = l2_normalize(np.array([(lengths * (indices == index)) @ vectors for index in range(len(tracklets))]))
    is_full = lengths == window_length
    return {"templates": templates, "queries": vectors[is_full], "query_indices": indices[is_full]}


def measure_rates(
    embedder: Embedder, tracklets: Sequence[Tracklet], templates: Floats, queries: Floats, query_indices: Array
) -> list[Floats]:
    """Returns the rates of false accepts, true accepts and misidentifications for each of `GALLERY_SIZES`."""
    labels, cameras = np.array([(tracklet.person, tracklet.camera) for tracklet in tracklets]).T
    query_labels, rates = labels[query_indices], defaultdict(list)
    for seed in range(40):
        names = np.random.default_rng(seed).permutation(np.unique(labels))[: max(GALLERY_SIZES)]
        for camera in np.unique(cameras):
            with Gallery(None, embedder) as gallery:
                for size, name in enumerate(names, 1):
                    gallery.add(name, templates[(labels == name) & (cameras == camera)])
                    if size not in GALLERY_SIZES:
                        continue
                    predicted = np.array([matches[0].name if matches else "" for matches in gallery.search(queries)])
                    is_impostor = ~np.isin(query_labels, names[:size])
                    is_genuine = ~is_impostor & (cameras[query_indices] != camera)
                    is_accepted, is_correct = predicted != "", predicted == query_labels
                    outcomes = is_accepted[is_impostor], is_correct[is_genuine], (is_accepted & ~is_correct)[is_genuine]
                    rates[size].append([outcome.mean() for outcome in outcomes])
    return [np.mean(rates[size], axis=0) for size in GALLERY_SIZES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("ward", type=Path)
    parser.add_argument("--crops", type=int, help="Reduce each tracklet to one window of this many spaced crops.")
    parser.add_argument("--cache", type=Path, help="An existing directory that keeps the embeddings for later runs.")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The gallery has outgrown")
    embedder, tracklets = Embedder(arguments.model), read_dataset(arguments.ward).test
    embedder.warm_up()
    manifest, crop_count = embedder.manifest, arguments.crops
    crops = [
        [tracklet.read_crop(int((index + 0.5) * len(tracklet) / crop_count)) for index in range(crop_count)]
        if crop_count
        else list(tracklet)
        for tracklet in tracklets
    ]
    print("Cells are false accepts / true accepts / misidentifications, in percent, by gallery size.")
    print(f"| Lighting | {' | '.join(map(str, GALLERY_SIZES))} |\n|---|{'---|' * len(GALLERY_SIZES)}")
    for lighting in LIGHTING_TRANSFORMS:
        path = (
            arguments.cache and arguments.cache / f"{manifest.space}-{manifest.precision}-{crop_count}-{lighting}.npz"
        )
        if path and path.exists():
            arrays = dict(np.load(path))
        else:
            arrays = embed_tracklets(embedder, crops, lighting, crop_count or manifest.track_window)
            if path:
                np.savez(path, allow_pickle=False, **arrays)
        cells = [
            " / ".join(f"{100 * rate:.1f}" for rate in rates) for rates in measure_rates(embedder, tracklets, **arrays)
        ]
        print(f"| {lighting} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
