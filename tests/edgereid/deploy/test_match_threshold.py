"""The match threshold keeps its false accept rate under changed lighting, and infrared is told from dim color."""

import logging
import shutil
from dataclasses import replace

import cv2
import msgspec
import numpy as np
import onnx_ir as ir
import pytest

from edgereid import Embedder, Gallery
from edgereid.data.layouts import read_dataset
from edgereid.data.lighting import simulate_infrared
from edgereid.data.synthetic import write_synthetic_dataset
from edgereid.deploy.match_threshold import fit_match_threshold
from edgereid.evaluation.split import read_calibration_evaluation_split
from edgereid_calibration.threshold import compute_pairwise_match_mask
from edgereid_export.onnx.serialization import serialize_model_with_manifest
from edgereid_runtime.backends.onnx_runtime import OnnxBackend
from edgereid_runtime.images.lighting import is_monochrome

pytestmark = pytest.mark.filterwarnings("ignore:The gallery has outgrown")
GALLERY_SIZE = 6


def to_uint8(values):
    return np.clip(values, 0, 255).round().astype(np.uint8)


def apply_jpeg_compression(rgb):
    return cv2.imdecode(cv2.imencode(".jpg", rgb, [cv2.IMWRITE_JPEG_QUALITY, 85])[1], cv2.IMREAD_COLOR)


# Independent of the product's lighting simulation. The threshold is never fitted on the last three kinds.
LIGHTING_TRANSFORMS = {
    "day": lambda crop: crop,
    "gray": lambda crop: to_uint8(crop.mean(axis=2, keepdims=True).repeat(3, axis=2)),
    "dusk": lambda crop: crop // 4,
    "infrared": simulate_infrared,
    "orange": lambda crop: to_uint8(crop * [1, 0.6, 0.15]),
    "glare": lambda crop: to_uint8(crop * 2.0 + 60),
    "shadow": lambda crop: to_uint8(crop * np.linspace(1.2, 0, len(crop))[:, None, None]),
    "blinds": lambda crop: to_uint8(crop * (0.3 + 0.8 * (np.arange(crop.shape[1])[:, None] % 16 < 8))),
    "thermal": lambda crop: 255 - LIGHTING_TRANSFORMS["gray"](crop),
}


def select_visible_light_tracklets(tracklets):
    return [tracklet for tracklet in tracklets if not tracklet.infrared]


def load_embedder_with_fitted_threshold(path, tracklets):
    """Returns the export at `path` as an Embedder, with a threshold for 1% false accepts fitted on `tracklets`."""
    model = Embedder(path)
    manifest = msgspec.structs.replace(model.manifest, threshold=fit_match_threshold(model, tracklets, 0.01))
    return Embedder(OnnxBackend(serialize_model_with_manifest(ir.load(path), manifest)))


def measure_identification_rates(embedder, clips_by_camera, lighting, directory):
    """Returns the false positive and the true positive identification rate, over galleries of `GALLERY_SIZE`."""
    enrolled, queries = (
        embedder.embed([map(LIGHTING_TRANSFORMS[lighting], clip) for clip in clips], color="rgb")
        for clips in clips_by_camera
    )
    false_positives, true_positives = [], []
    for first_id in range(0, len(enrolled), GALLERY_SIZE):
        enrolled_ids = range(first_id, first_id + GALLERY_SIZE)
        with Gallery(directory / f"{first_id}.db", embedder) as gallery:
            for identity_id in enrolled_ids:
                gallery.add(str(identity_id), enrolled[identity_id])
            for identity_id, matches in enumerate(gallery.search(queries)):
                if identity_id in enrolled_ids:
                    true_positives.append([match.name for match in matches] == [str(identity_id)])
                else:
                    false_positives.append(bool(matches))
    return np.mean(false_positives), np.mean(true_positives)


@pytest.fixture(scope="module")
def held_out_clips_by_camera(tmp_path_factory):
    """Decoded clips from each of two cameras, of identities that no model or threshold was fitted on."""
    write_synthetic_dataset(directory := tmp_path_factory.mktemp("held_out"), train=0, test=48, frames=8, seed=1)
    tracklets = read_dataset(directory).test
    return [[list(tracklet) for tracklet in tracklets if tracklet.camera == camera] for camera in ("day1", "day2")]


@pytest.fixture(scope="module")
def daylight_embedder(get_export, tmp_path_factory):
    """A model whose threshold was fitted on visible-light data only."""
    write_synthetic_dataset(directory := tmp_path_factory.mktemp("day"), train=0, test=36, frames=8, seed=2)
    return load_embedder_with_fitted_threshold(
        get_export(), select_visible_light_tracklets(read_dataset(directory).test)
    )


@pytest.fixture
def reduced_relit_clip_count(monkeypatch):
    """Shortens the lighting simulation, which takes most of a fit's time."""
    monkeypatch.setattr("edgereid.deploy.match_threshold._RELIT_CLIP_COUNT", 10)


@pytest.mark.parametrize("lighting", LIGHTING_TRANSFORMS)
def test_daylight_threshold_limits_false_positives_in_any_lighting(
    daylight_embedder, held_out_clips_by_camera, lighting, tmp_path
):
    false_positive_rate, _ = measure_identification_rates(
        daylight_embedder, held_out_clips_by_camera, lighting, tmp_path
    )
    assert false_positive_rate <= 0.06


def test_fitting_with_low_light_data_preserves_daylight_true_positive_rate(
    get_export, dataset_directory, held_out_clips_by_camera, reduced_relit_clip_count, tmp_path
):
    data = shutil.copytree(dataset_directory / "test", tmp_path / "data" / "test")
    for path in data.glob("*/night/*.jpg"):  # weak illumination, under which all identities look similar
        cv2.imwrite(str(path), cv2.imread(str(path)) // 8)
    all_tracklets = read_calibration_evaluation_split(data).labeled_tracklets
    day_tracklets = [tracklet for tracklet in all_tracklets if tracklet.camera != "night"]
    true_positive_rates = {}
    for name, tracklets in {"day": day_tracklets, "both": all_tracklets}.items():
        (tmp_path / name).mkdir()
        model = load_embedder_with_fitted_threshold(get_export(), tracklets)
        _, true_positive_rates[name] = measure_identification_rates(
            model, held_out_clips_by_camera, "day", tmp_path / name
        )
    assert true_positive_rates["both"] >= 0.7 * true_positive_rates["day"] > 0.05


@pytest.mark.parametrize("has_cameras", [True, False])
def test_threshold_fitted_on_stills_generalizes_to_held_out_tracklets(
    get_export, split, reduced_relit_clip_count, has_cameras
):
    model, tracklets = Embedder(get_export(model="cet")), select_visible_light_tracklets(split.calibration)
    fitting, held_out = tracklets[: len(tracklets) // 2], tracklets[len(tracklets) // 2 :]
    assert not {tracklet.person for tracklet in fitting} & {tracklet.person for tracklet in held_out}
    stills = [
        replace(tracklet.get_clip(index, 1), camera=tracklet.camera if has_cameras else "")
        for tracklet in fitting
        for index in range(len(tracklet))
    ]
    threshold = fit_match_threshold(model, stills, false_accept_rate=0.05)
    is_accepted = compute_pairwise_match_mask(threshold, model.embed(held_out, color="rgb"))
    labels = np.array([tracklet.person for tracklet in held_out])
    assert 0.005 < is_accepted[labels[:, None] != labels].mean() < 0.05


def test_threshold_with_low_true_accept_rate_is_discarded(embedder, split, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("edgereid"), "propagate", True)
    monkeypatch.setattr("edgereid.deploy.match_threshold._RELIT_CLIP_COUNT", 5)  # for speed
    tracklets = select_visible_light_tracklets(split.labeled_tracklets)
    # With the labels shifted by one, every genuine pair shows two different identities.
    mislabeled = [
        replace(tracklet, person=tracklets[(index + 1) % len(tracklets)].person)
        for index, tracklet in enumerate(tracklets)
    ]
    with caplog.at_level(logging.INFO, "edgereid"):
        assert fit_match_threshold(embedder, mislabeled, false_accept_rate=0.01) is None
    assert "true accept rate is only" in caplog.text


def test_manifest_contains_no_identity_embedding(embedder, split):
    lighting = embedder.manifest.threshold.lighting
    directions = np.frombuffer(lighting.directions, "<f2").reshape(-1, embedder.manifest.embedding_width)
    stored = np.vstack([directions, np.array(lighting.classifier)[:, :-1] @ directions])
    stored /= np.linalg.norm(stored, axis=1, keepdims=True)
    assert (embedder.embed(split.labeled_tracklets, color="rgb") @ stored.T).max() < 0.9


def test_threshold_records_frame_count_of_longest_fitted_clip(get_export, split, reduced_relit_clip_count):
    # Training identities, since this small model matches too few unseen ones from two frames.
    clips = [tracklet.get_clip(0, 2) for tracklet in select_visible_light_tracklets(split.calibration)]
    assert fit_match_threshold(Embedder(get_export(model="cet")), clips, false_accept_rate=0.01).frames == 2


@pytest.mark.parametrize("source", ["generated", "ward"])
def test_tinted_infrared_is_monochrome_and_dim_color_is_not(split, get_real_data, source):
    tracklets = read_dataset(get_real_data("ward")).test if source == "ward" else split.labeled_tracklets
    color_crops = [tracklet.read_crop(len(tracklet) // 2) for tracklet in select_visible_light_tracklets(tracklets)]
    infrared_crops = [simulate_infrared(crop) for crop in color_crops]

    def measure_monochrome_rate(crops, channel_gains):
        return np.mean([is_monochrome(apply_jpeg_compression(to_uint8(crop * channel_gains))) for crop in crops])

    for channel_gains in ([1.03, 1, 1.03], [1.15, 0.85, 1.25], [0.7, 1, 0.7], [0.5, 0.4, 0.55]):
        assert measure_monochrome_rate(infrared_crops, channel_gains) > 0.95
    for channel_gains in ([0.25] * 3, [1, 0.6, 0.15]):
        assert measure_monochrome_rate(color_crops, channel_gains) < 0.03
