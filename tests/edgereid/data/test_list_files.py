"""MARS and MSMT17 are read and scored by their official protocols, on generated trees of the same layout."""

import json
import shutil

import numpy as np
import pytest
from scipy.io import savemat
from sklearn.metrics import auc, average_precision_score, precision_recall_curve

from edgereid import EdgeReidError, Embedder, evaluate
from edgereid.data.layouts import read_dataset
from edgereid.evaluation.metrics import compute_retrieval_scores
from edgereid.evaluation.protocols import build_evaluation_set
from edgereid.evaluation.split import read_calibration_evaluation_split
from edgereid_runtime.arrays import l2_normalize

# Each tracklet is (identity, camera, frame count). Junk is -1, and distractors are 0.
MARS_TRAIN = [(identity, camera, 2) for identity in (1, 3, 5, 7) for camera in (1, 2)]
MARS_TEST = [(-1, 1, 2), (-1, 2, 1), (0, 1, 1), (0, 2, 3), (0, 6, 1)]
MARS_TEST += [(identity, camera, 1 + camera % 3) for identity in (2, 4, 6) for camera in (1, 1, 2, 6)]
MARS_TEST += [(8, 1, 2), (8, 2, 2)]  # each of these queries has only the other as its true match
MARS_QUERY_ROWS = [6, 8, 10, 13, 15, 18, 19]  # 1-based


@pytest.fixture
def copy_image(dataset_directory):
    def copy_synthetic_image(path, identity, camera, frame):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(dataset_directory / f"test/person{65 + identity}/day{1 + camera % 2}/{frame % 8}.jpg", path)

    return copy_synthetic_image


@pytest.fixture
def mars(tmp_path, copy_image):
    (root := tmp_path / "MARS").joinpath("info").mkdir(parents=True)
    for split, tracklets in {"train": MARS_TRAIN, "test": MARS_TEST}.items():
        names, rows = [], []
        for number, (identity, camera, frame_count) in enumerate(tracklets, 1):
            rows.append((len(names) + 1, len(names) + frame_count, identity, camera))
            for frame in range(1, frame_count + 1):
                names.append(f"{identity:0>4}C{camera}T{number:04}F{frame:03}.jpg")
                copy_image(root / f"bbox_{split}" / names[-1][:4] / names[-1], identity, camera, number + frame)
        (root / "info" / f"{split}_name.txt").write_text("".join(f"{name}\r\n" for name in names), newline="")
        savemat(root / "info" / f"tracks_{split}_info.mat", {f"track_{split}_info": np.array(rows, np.int32)})
    savemat(root / "info" / "query_IDX.mat", {"query_IDX": np.array([MARS_QUERY_ROWS], np.uint16)})
    return root


@pytest.fixture
def create_msmt17(tmp_path, copy_image):
    def write_tree(train_directory="train", test_directory="test"):
        cameras_by_list = {"train": (1, 2), "val": (3,), "query": (1, 15), "gallery": (1, 4, 15)}
        for list_number, (name, cameras) in enumerate(cameras_by_list.items()):
            directory, lines = train_directory if name in ("train", "val") else test_directory, []
            for identity in range(4):
                for camera in cameras:
                    file = f"{identity:04}/{identity:04}_{list_number:03}_{camera:02}_0303morning_0015_0_ex.jpg"
                    copy_image(tmp_path / "MSMT17" / directory / file, identity * camera % 5, camera, list_number)
                    lines.append(f"{file} {identity}\n")
            (tmp_path / "MSMT17" / f"list_{name}.txt").write_text("".join(lines))
        return tmp_path / "MSMT17"

    return write_tree


def test_mars_tracklets_follow_one_based_rows_without_junk(mars):
    dataset = read_dataset(mars.parent)
    for tracklets, expected in ((dataset.train, MARS_TRAIN), (dataset.test, MARS_TEST[2:])):
        assert [(int(item.person), int(item.camera), len(item)) for item in tracklets] == expected
    assert [query.frames[0].name[7:] for query in dataset.queries] == [f"{row:04}F001.jpg" for row in MARS_QUERY_ROWS]
    split = read_calibration_evaluation_split(mars)
    assert split.calibration == dataset.train
    assert len(split.evaluation_set.items) == len(dataset.test)  # a query is embedded once
    assert sorted({item.person for item in split.labeled_tracklets}) == ["0002", "0004", "0006", "0008"]


@pytest.mark.parametrize("seed", range(3))
def test_mars_scores_equal_trapezoidal_area_over_whole_test_set(mars, seed):
    identities, cameras, _ = np.array(MARS_TEST).T
    rng = np.random.default_rng(seed)
    vectors = l2_normalize(rng.standard_normal((10, 8))[identities] + rng.standard_normal((len(identities), 8)))
    areas, first_hits = [], []
    for query in np.array(MARS_QUERY_ROWS) - 1:
        is_match = identities == identities[query]
        is_scored = (identities != -1) & ~(is_match & (cameras == cameras[query]))
        similarities = vectors[is_scored] @ vectors[query]
        precision, recall, _ = precision_recall_curve(is_match[is_scored], similarities)
        areas.append(auc(recall, precision))
        first_hits.append(is_match[is_scored][similarities.argmax()])
    evaluation_set = build_evaluation_set(read_dataset(mars))
    rows = [int(item.frames[0].name[7:11]) - 1 for item in evaluation_set.items]
    scores = compute_retrieval_scores(evaluation_set.protocols["all"], vectors[rows])
    assert (scores.map, scores.rank1) == pytest.approx((100 * np.mean(areas), 100 * np.mean(first_hits)))
    assert (scores.queries, scores.skipped_queries, scores.gallery) == (7, 0, 17)


@pytest.mark.parametrize("directories", [("train", "test"), ("mask_train_v2", "mask_test_v2")])
def test_msmt17_scores_equal_average_precision_across_cameras(create_msmt17, stored_model, directories):
    root = create_msmt17(*directories)
    queries, gallery = (sorted((root / directories[1]).glob(f"*/*_00{number}_*")) for number in (2, 3))
    with Embedder(stored_model, backend="onnxruntime") as embedder:
        vectors = dict(zip(queries + gallery, embedder.embed([[file] for file in queries + gallery]), strict=True))
    expected = []
    for query in queries:
        files = [file for file in gallery if (file.parent, file.name[9:11]) != (query.parent, query.name[9:11])]
        is_match = [file.parent == query.parent for file in files]
        expected.append(average_precision_score(is_match, [vectors[file] @ vectors[query] for file in files]))
    result = evaluate(stored_model, root)
    assert result.map == pytest.approx(100 * np.mean(expected))
    assert (result.protocol, result.queries, result.gallery) == ("MSMT17, single query, across cameras", 8, 12)


def test_msmt17_trains_on_validation_list_and_keeps_identity_zero_of_each_split(create_msmt17):
    split = read_calibration_evaluation_split(create_msmt17())
    assert sorted(item.camera for item in split.calibration) == sorted("123" * 4)
    train_people, test_people = (
        {item.person for item in part} for part in (split.calibration, split.labeled_tracklets)
    )
    assert (len(train_people), len(test_people), train_people & test_people) == (4, 4, set())


def test_eval_and_verify_report_mars_protocol(cli, stored_model, mars):
    result = json.loads(cli("eval", stored_model, mars, "--json").stdout)
    assert result["protocol"] == "MARS, single query, queries in the gallery, across cameras"
    assert result["ap_definition"].startswith("trapezoid rule")
    parity = json.loads(cli("verify", stored_model, "--against", stored_model, "--data", mars, "--json").stdout)
    assert parity["accuracy"]["all"]["map"]["model"] == pytest.approx(result["map"])


@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "swapped"])
@pytest.mark.parametrize(
    ("name", "other_name"),
    [
        ("test_name.txt", "train_name.txt"),
        ("tracks_train_info.mat", "tracks_test_info.mat"),
        ("query_IDX.mat", "test_name.txt"),
    ],
)
def test_damaged_mars_info_file_is_named_with_remedy(mars, name, other_name, damage):
    path = mars / "info" / name
    contents = {"empty": b"", "truncated": path.read_bytes()[:-30], "swapped": path.with_name(other_name).read_bytes()}
    path.unlink()
    if damage in contents:
        path.write_bytes(contents[damage])
    with pytest.raises(EdgeReidError, match=rf"Cannot read .*{name}: .*MARS-evaluation"):
        read_calibration_evaluation_split(mars)


@pytest.mark.parametrize("row_number", [0, 1, 20])
def test_mars_query_outside_table_or_on_junk_is_refused(mars, row_number):
    savemat(mars / "info" / "query_IDX.mat", {"query_IDX": [[6, row_number]]})
    with pytest.raises(EdgeReidError, match=rf"query_IDX\.mat: the query {row_number} "):
        read_dataset(mars)


@pytest.mark.parametrize(
    ("text", "message"), [("\n", "it is empty"), ("0000/0000_000_01_0303noon", "must have the form")]
)
def test_damaged_msmt17_list_is_named(create_msmt17, text, message):
    (root := create_msmt17()).joinpath("list_query.txt").write_text(text)
    with pytest.raises(EdgeReidError, match=rf"list_query\.txt: .*{message}"):
        read_dataset(root)


def test_msmt17_v1_without_lists_is_recognized(create_msmt17):
    for path in (root := create_msmt17()).glob("list_*"):
        path.unlink()
    with pytest.raises(EdgeReidError, match=r"list_train\.txt: it is missing.*MSMT17"):
        read_dataset(root)


def test_missing_listed_image_is_reported_when_dataset_is_read(mars, create_msmt17):
    (mars / "bbox_test/0008/0008C2T0019F002.jpg").unlink()
    with pytest.raises(EdgeReidError, match=r"0008C2T0019F002\.jpg is listed in test_name\.txt"):
        read_dataset(mars)
    shutil.rmtree((root := create_msmt17()) / "test")
    with pytest.raises(EdgeReidError, match=r"is listed in list_gallery\.txt"):
        read_dataset(root)
