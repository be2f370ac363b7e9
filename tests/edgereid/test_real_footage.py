"""Recognition on real footage with real models. Which person each track shows is model-labeled."""

import csv
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgereid import Embedder, Gallery, Recognizer, export, recognize
from edgereid.models import catalog

pytestmark = pytest.mark.slow
PETS_VIDEO = Path("/usr/share/doc/opencv-doc/examples/data/vtest.avi")


@pytest.fixture(scope="module")
def intel_export_path(get_real_data, tmp_path_factory):
    cache = get_real_data("models")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(catalog, "user_cache_path", lambda *_, **__: cache)
        return export("intel-0287", tmp_path_factory.mktemp("real") / "model.onnx", target="cpu").path


@pytest.fixture(scope="module")
def sequential_recording(get_real_data):
    """A video in which six people appear one at a time, and its track file."""
    return get_real_data("videos") / "one-by-one.mp4", get_real_data("videos") / "one-by-one.txt"


def read_ward_crops(directory, label, camera=1):
    return [cv2.imread(str(path)) for path in sorted(directory.glob(f"{label:04}{camera:04}*.jpg"))]


def recognize_single_track(recognizer, crops, fps=30):
    """Runs one track alone in a gray frame, and returns its final identity id."""
    camera = recognizer.camera("door")
    for index, crop in enumerate(crops):
        frame = np.pad(crop, ((20, 20), (20, 20), (0, 0)), constant_values=128)
        (person,) = camera.update(
            frame, [[20, 20, 20 + crop.shape[1], 20 + crop.shape[0]]], [1], color="bgr", time=index / fps
        )
    camera.close()
    return person and person.id


@pytest.mark.parametrize(("flicker_depth", "min_true_accept_rate"), [(0, 0.3), (0.3, 0.2)])
def test_search_without_fitted_threshold_rejects_impostors_at_any_gallery_size(
    intel_export_path, get_real_data, flicker_depth, min_true_accept_rate
):
    def read_flickering_crops(label, camera):
        crops = read_ward_crops(get_real_data("ward"), label, camera)
        for crop in crops[len(crops) // 4 :: len(crops) // 2][:2]:
            gains = 1 - flicker_depth * (1 - np.sin(np.linspace(-14, 14, len(crop))))
            yield (crop * gains[:, None, None]).astype(np.uint8)

    embedder, count = Embedder(intel_export_path), 18
    templates, queries = (
        embedder.embed([read_flickering_crops(label, camera) for label in range(1, count + 1)], color="bgr")
        for camera in (1, 2)
    )
    for size in (1, 3, 6):
        false_accepts, true_accepts = [], []
        for enrolled in np.arange(count).reshape(-1, size):
            with Gallery(None, embedder) as gallery:
                for index in enrolled:
                    gallery.add(str(index), templates[index])
                names = np.array([int(matches[0].name) if matches else -1 for matches in gallery.search(queries)])
            false_accepts += list(np.delete(names, enrolled) >= 0)
            true_accepts += list(names[enrolled] == enrolled)
        assert np.mean(false_accepts) < 0.05
        assert np.mean(true_accepts) > min_true_accept_rate


def test_six_people_appearing_in_turn_get_at_least_five_ids(intel_export_path, sequential_recording, tmp_path):
    assert len(recognize(intel_export_path, [sequential_recording], tmp_path / "people.csv").people) >= 5


def test_enrolled_name_is_assigned_only_to_matching_track(intel_export_path, sequential_recording, cli, tmp_path):
    rows = np.loadtxt(sequential_recording[1], delimiter=",")
    rows = rows[rows[:, 1] == 0]
    frame_number, _, left, top, width, height = rows[len(rows) // 2, :6].round().astype(int)
    capture = cv2.VideoCapture(str(sequential_recording[0]))
    for _ in range(frame_number):
        frame = capture.read()[1]
    cv2.imwrite(str(photo := tmp_path / "photo.png"), frame[top : top + height, left : left + width])
    cli("gallery", "add", tmp_path / "people.db", intel_export_path, "visitor", photo)
    cli(
        "recognize",
        intel_export_path,
        *sequential_recording,
        "--gallery",
        tmp_path / "people.db",
        "-o",
        tmp_path / "people.csv",
    )
    names = defaultdict(set)
    with (tmp_path / "people.csv").open(encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            names[row["name"]].add(row["track"])
    assert names == {"visitor": {"0"}, "": {"1", "2", "3", "4", "5"}}


def test_pets_final_idf1_is_at_least_99(intel_export_path, get_real_data, tmp_path):
    if not PETS_VIDEO.exists():
        pytest.skip("needs vtest.avi from Debian's opencv-doc")
    pets = get_real_data("pets")
    result = recognize(
        intel_export_path, [(PETS_VIDEO, pets / "tracks.txt")], tmp_path / "people.csv", truth=pets / "people.csv"
    )
    assert result.final.idf1 >= 99


@pytest.mark.parametrize("dark_frame_count", [3, 10])
def test_dark_first_frames_cause_no_false_merge(intel_export_path, get_real_data, dark_frame_count):
    rng, ids = np.random.default_rng(0), []
    with Recognizer(intel_export_path) as recognizer:
        for label in range(36, 46):
            crops = read_ward_crops(get_real_data("ward"), label)
            dark = [(0.06 * crop + rng.normal(0, 2, crop.shape)).clip(0, 255).astype(np.uint8) for crop in crops]
            ids.append(recognize_single_track(recognizer, dark[:dark_frame_count] + crops))
        assert len(set(map(recognizer.resolve, ids))) == 10


@pytest.mark.parametrize(("first_label", "second_label"), [(36, 37), (38, 39), (40, 41), (42, 43)])
def test_track_loses_id_when_person_changes_as_light_drops(intel_export_path, get_real_data, first_label, second_label):
    first, second = (
        [cv2.resize(crop, (64, 160)) for crop in read_ward_crops(get_real_data("ward"), label)]
        for label in (first_label, second_label)
    )
    for crops, keeps_id in (first, True), (second, False):
        with Recognizer(intel_export_path) as recognizer:
            dim_crops = [crop // 4 for crop in islice(cycle(crops), 30)]
            assert (recognize_single_track(recognizer, first + dim_crops, fps=10) == 1) == keeps_id


def test_track_whose_box_shrinks_by_half_keeps_one_id(intel_export_path, get_real_data):
    crops = islice(cycle(read_ward_crops(get_real_data("ward"), 36)), 81)
    shrinking = [cv2.resize(crop, ((152 - index) * 2 // 5, 152 - index)) for index, crop in enumerate(crops)]
    with Recognizer(intel_export_path) as recognizer:
        assert recognize_single_track(recognizer, shrinking, fps=7) == 1
        assert len(recognizer.gallery.people()) == 1


def test_jittering_boxes_of_background_create_no_identity(intel_export_path, sequential_recording):
    rng, capture = np.random.default_rng(0), cv2.VideoCapture(str(sequential_recording[0]))
    boxes = np.array([[40, 60, 140, 300], [330, 100, 430, 340], [620, 80, 720, 320]])
    with Recognizer(intel_export_path) as recognizer:
        for index in range(30):  # the room is empty
            jittered = boxes + rng.normal(0, 1.5, boxes.shape)
            recognizer.camera("door").update(capture.read()[1], jittered, [1, 2, 3], color="bgr", time=index / 2)
        assert recognizer.gallery.people() == []


def test_sparse_boxes_give_as_many_people_as_video_of_only_their_frames(
    intel_export_path, sequential_recording, tmp_path
):
    rows = np.loadtxt(sequential_recording[1], delimiter=",")
    rows = rows[rows[:, 0] % 40 == 0]
    np.savetxt(tracks := tmp_path / "sparse.txt", rows, "%g", ",")
    result = recognize(intel_export_path, [(sequential_recording[0], tracks)], tmp_path / "people.csv")
    capture = cv2.VideoCapture(str(sequential_recording[0]))
    with Recognizer(intel_export_path) as control:
        for frame_number, track_id, left, top, width, height, score in rows:
            capture.set(cv2.CAP_PROP_POS_FRAMES, frame_number - 1)
            box = [left, top, left + width, top + height]
            control.camera("room").update(
                capture.read()[1], [box], [track_id], scores=[score], color="bgr", time=frame_number / 10
            )
        assert len(result.people) == len(control.gallery.people()) > 3


def test_noise_in_dark_crops_creates_no_identity(intel_export_path, get_real_data):
    rng, crops = np.random.default_rng(0), read_ward_crops(get_real_data("ward"), 36)
    with Recognizer(intel_export_path) as recognizer:
        noisy = [(0.06 * crop + rng.normal(0, 8, crop.shape)).clip(0, 255).astype(np.uint8) for crop in crops]
        assert recognize_single_track(recognizer, noisy) is None


@pytest.mark.parametrize(("second_label", "expected_id"), [(36, 1), (37, None)])
def test_small_boxes_confirm_or_revoke_existing_track_id(intel_export_path, get_real_data, second_label, expected_id):
    first = [cv2.resize(crop, (19, 44)) for crop in read_ward_crops(get_real_data("ward"), 36)]
    second = [cv2.resize(crop, (17, 38)) for crop in read_ward_crops(get_real_data("ward"), second_label)]
    with Recognizer(intel_export_path) as recognizer:
        assert recognize_single_track(recognizer, first + 4 * second) == expected_id


@pytest.mark.parametrize(("height", "expected_id_count"), [(16, 0), (32, 0), (48, 3)])
def test_boxes_below_minimum_height_create_no_identity(intel_export_path, get_real_data, height, expected_id_count):
    with Embedder(intel_export_path) as embedder, Recognizer(embedder) as recognizer:
        for label in range(36, 39):
            crops = read_ward_crops(get_real_data("ward"), label)
            recognize_single_track(recognizer, [cv2.resize(crop, (height * 2 // 5, height)) for crop in crops])
        assert len(recognizer.gallery.people()) == expected_id_count
