import dataclasses
import random
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from edgereid import EdgeReidError
from edgereid.data.layouts import read_dataset
from edgereid.data.lighting import simulate_infrared
from edgereid.data.synthetic import write_synthetic_dataset
from edgereid.evaluation.evaluation_set import ProtocolOptions
from edgereid.evaluation.metrics import compute_retrieval_scores
from edgereid.evaluation.protocols import build_evaluation_set
from edgereid.evaluation.split import read_calibration_evaluation_split
from edgereid.training.augmentation import convert_to_grayscale
from edgereid_runtime.images.generated import draw_test_images
from edgereid_runtime.images.lighting import is_monochrome


def write_images(root, *names):
    for name in names:
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(draw_test_images(32, 16)[0])
        (image.convert("L") if "night" in name else image).save(path, "PNG")
    return root


def summarize_tracklets(tracklets):
    return [
        (tracklet.person, tracklet.camera, [frame.name for frame in tracklet.frames], tracklet.infrared)
        for tracklet in tracklets
    ]


def test_custom_layout_handles_nested_archive_mixed_case_unicode_and_metadata_files(tmp_path):
    root = tmp_path / "archive" / "people"
    write_images(
        root, "Train/é 人/door/10.jpg", "Train/é 人/door/2.JPG", "Train/b/gate/night/1.png", "Train/b/gate/noon/1.png"
    )
    write_images(root, "test/c/1.bmp", "test/c/2.tif", "__MACOSX/test/c/1.bmp", "../../__MACOSX/x/1.png")
    for metadata_file in ("test/c/._1.bmp", "test/c/Thumbs.db", "test/.DS_Store"):
        (root / metadata_file).write_text("metadata_file")
    dataset = read_dataset(tmp_path)
    assert summarize_tracklets(dataset.train) == [
        ("b", "gate", ["1.png"], True),
        ("b", "gate", ["1.png"], False),
        ("é 人", "door", ["2.JPG", "10.jpg"], False),
    ]
    assert summarize_tracklets(dataset.test) == [("c", "", ["1.bmp"], False), ("c", "", ["2.tif"], False)]


def test_hash_split_is_stable_when_identities_are_added(tmp_path):
    test_people_before = {
        tracklet.person for tracklet in read_dataset(write_images(tmp_path, *(f"p{n}/1.png" for n in range(30)))).test
    }
    test_people_after = {
        tracklet.person
        for tracklet in read_dataset(write_images(tmp_path, *(f"p{n}/1.png" for n in range(30, 200)))).test
    }
    assert test_people_before == {person for person in test_people_after if int(person[1:]) < 30}
    assert 45 < len(test_people_after) < 75


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.png", "b.png"], "not a labeled dataset"),
        (["train/a/1.png", "test/a/1.png"], "both train and test"),
        (["train/a/1.png", "train/loose.png"], r"loose\.png"),
        (["train/a/cam/walk/more/1.png"], "too deeply"),
        (["bounding_box_train/cat.jpg"], r"cat\.jpg"),
        (["labeled/x/1.png", "detected/x/1.png"], "both variants"),
    ],
)
def test_invalid_layout_is_rejected_with_cause(tmp_path, names, message):
    with pytest.raises(EdgeReidError, match=message):
        read_dataset(write_images(tmp_path, *names))


def test_extra_directory_next_to_splits_is_reported_as_ignored(cli, stored_model, dataset_directory, tmp_path):
    for split_name, number in (("test", 64), ("test", 65), ("Val", 66)):
        shutil.copytree(dataset_directory / "test" / f"person{number}", tmp_path / split_name / str(number))
    assert "Ignored: Val." in cli("eval", stored_model, tmp_path).stderr
    assert "Ignored" not in cli("eval", stored_model, dataset_directory).stderr


def test_train_or_test_directory_is_not_split_again(dataset_directory):
    assert (read_dataset(dataset_directory / "train").test, len(read_dataset(dataset_directory / "test").test)) == (
        [],
        60,
    )
    assert read_calibration_evaluation_split(dataset_directory / "train").labeled_tracklets == []


@pytest.mark.parametrize("separator", ["/", "_"])
def test_unlabeled_crops_are_split_within_each_modality(tmp_path, separator):
    split = read_calibration_evaluation_split(
        write_images(tmp_path, *(f"{kind}{separator}{n}.png" for kind in ("day", "night") for n in range(10)))
    )
    assert [
        [still.infrared for still in part].count(True) for part in (split.calibration, split.evaluation_set.items)
    ] == [7, 3]
    assert (len(split.calibration), split.evaluation_set.protocols) == (14, {})


DIRECTORY_NAMES = st.sampled_from(
    ["train", "test", "a", "b c", "é", "exp", "cam1", "query", "bounding_box_train", ".hidden"]
)
FILE_NAMES = st.sampled_from(["1.png", "000100010001.png", "0001_c1_1.png", "test_id.txt", "-1_c1s1_0.png"])


def test_arbitrary_tree_gives_identity_disjoint_splits_or_edgereid_error(tmp_path_factory):
    valid_tree = [(["train", "x", "in"], "1.png"), *((["test", p, c], "1.png") for p in "yz" for c in ("in", "out"))]
    accepted_trees = []

    @settings(max_examples=150)
    @given(
        st.lists(st.tuples(st.lists(DIRECTORY_NAMES, max_size=4), FILE_NAMES), max_size=8),
        st.booleans(),
    )
    def check_tree(entries, extends_valid_tree):
        entries = entries + valid_tree * extends_valid_tree  # random paths alone almost never form a dataset
        root = write_images(
            tmp_path_factory.mktemp("tree"), *("/".join([*directories, file]) for directories, file in entries)
        )
        try:
            dataset = read_dataset(root)
            evaluation_set = build_evaluation_set(dataset)
        except EdgeReidError:
            return
        assert (
            not {tracklet.person for tracklet in dataset.train} & {tracklet.person for tracklet in dataset.test}
            or dataset.queries
        )
        assert evaluation_set.items
        accepted_trees.append(entries)

    check_tree()
    assert len(accepted_trees) >= 20


PEOPLE = st.sets(st.sampled_from(["a", "b c", "é", "7", "007", "exp"]), min_size=2, max_size=3)


@given(PEOPLE, PEOPLE)
def test_presplit_dataset_is_rejected_only_if_train_and_test_share_identity(
    tmp_path_factory, train_people, test_people
):
    people_by_split = {"train": train_people, "test": test_people}
    files = [
        f"{split_name}/{person}/{camera}/1.png"
        for split_name in people_by_split
        for person in people_by_split[split_name]
        for camera in ("in", "out")
    ]
    root = write_images(tmp_path_factory.mktemp("tree"), *files)
    if train_people & test_people:
        with pytest.raises(EdgeReidError, match="is in both train and test"):
            read_dataset(root)
    else:
        dataset = read_dataset(root)
        assert ({tracklet.person for tracklet in dataset.train}, {tracklet.person for tracklet in dataset.test}) == (
            train_people,
            test_people,
        )
        assert len(build_evaluation_set(dataset).items) == 2 * len(test_people)


def test_single_camera_protocol_excludes_only_query_itself(tmp_path):
    evaluation_set = build_evaluation_set(
        read_dataset(write_images(tmp_path, "test/a/door/1/1.png", "test/a/door/2/1.png", "test/b/door/1/1.png"))
    )
    scores = compute_retrieval_scores(evaluation_set.protocols["all"], np.float32([[1, 0], [0, 1], [0.6, 0.8]]))
    assert "own sequence left out" in evaluation_set.protocols["all"].name
    assert (scores.queries, scores.skipped_queries, scores.map) == (2, 1, 50)


def test_market1501_layout_drops_junk_images_and_keeps_distractors(tmp_path):
    gallery = [
        "-1_c1s1_000001_00.jpg",
        "0000_c2s1_000001_00.jpg",
        "0003_c1s1_000002_00.jpg.jpg",
        "0003_c2s1_000002_00.jpg",
    ]
    write_images(tmp_path, "bounding_box_train/0002_c1s1_000451_03.jpg", "query/0003_c1s1_000001_00.jpg")
    dataset = read_dataset(write_images(tmp_path, *(f"bounding_box_test/{name}" for name in gallery)))
    assert (dataset.layout, [tracklet.person for tracklet in dataset.test]) == ("Market-1501", ["0000", "0003", "0003"])
    assert (
        compute_retrieval_scores(
            build_evaluation_set(dataset).protocols["all"], np.float32([[1], [0.8], [0.9], [0.7]])
        ).map
        == 50
    )


def test_cuhk03_and_ward_layouts_are_read_from_png_files(tmp_path):
    names = [f"cuhk/{directory}/0001_c1_1.png" for directory in ("bounding_box_train", "bounding_box_test", "query")]
    write_images(tmp_path, *names, "ward/000100010001.png", "ward/000100010002.png", "ward/000200030001.png")
    assert summarize_tracklets(read_dataset(tmp_path / "cuhk").queries) == [("0001", "1", ["0001_c1_1.png"], False)]
    assert summarize_tracklets(read_dataset(tmp_path / "ward").test) == [("2", "3", ["000200030001.png"], False)]


def test_real_ward_has_expected_splits_and_protocols(get_real_data):
    ward = read_dataset(get_real_data("ward"))
    assert [len(ward.train), len(ward.test), sum(map(len, ward.train + ward.test))] == [105, 105, 4786]
    assert {int(tracklet.person) for tracklet in ward.test} == set(range(36, 71))
    assert not any(tracklet.infrared for tracklet in ward.train + ward.test)
    night = build_evaluation_set(ward.with_simulated_infrared(["3"]))
    assert list(night.protocols) == ["all", "day", "cross"]
    assert "simulated infrared" in night.protocols["cross"].name


def test_sysu_id_lists_load_in_common_encodings_and_empty_list_is_rejected(tmp_path):
    write_images(tmp_path, *(f"cam1/000{person}/1.jpg" for person in range(1, 7)))
    (exp_directory := tmp_path / "exp").mkdir()
    (exp_directory / "train_id.txt").write_text("1,2\r\n", "utf-8-sig")
    (exp_directory / "val_id.txt").write_text("3\r\n4\r\n\r\n", "utf-16")
    (exp_directory / "test_id.txt").write_text("5, 6,")
    dataset = read_dataset(tmp_path)
    assert ["".join(tracklet.person for tracklet in split_name) for split_name in (dataset.train, dataset.test)] == [
        "1234",
        "56",
    ]
    (exp_directory / "train_id.txt").write_text("")
    with pytest.raises(EdgeReidError, match=r"train_id\.txt contains no identity ids"):
        read_dataset(tmp_path)


@pytest.fixture(scope="module")
def sysu_dataset(get_real_data, tmp_path_factory):
    """SYSU-MM01's test split as empty files, with the real directory structure and file counts."""
    loadmat = pytest.importorskip("scipy.io").loadmat
    source, root = get_real_data("sysu-protocol"), tmp_path_factory.mktemp("sysu")
    shutil.copytree(source / "exp", root / "exp", copy_function=shutil.copyfile)
    (root / "exp").chmod(0o755)
    shutil.copyfile(source / "rand_perm_cam.mat", root / "exp" / "rand_perm_cam.mat")
    people = (root / "exp" / "test_id.txt").read_text().strip()
    (root / "exp" / "test_id.txt").write_bytes(f"\ufeff{people}\r\n".encode())
    for camera, directories in enumerate(loadmat(source / "rand_perm_cam.mat")["rand_perm_cam"][:, 0], 1):
        for person in (person for person in map(int, people.split(",")) if person <= len(directories)):
            for number in range(1, directories[person - 1, 0].shape[1] + 1):
                (directory := root / f"cam{camera}" / f"{person:04}").mkdir(parents=True, exist_ok=True)
                (directory / f"{number:04}.jpg").touch()
    return read_dataset(root)


@pytest.mark.parametrize("galleries", ["seeded", "official"])
@pytest.mark.parametrize(
    ("search", "shots", "gallery_size", "valid_query_count"),
    [("all", 1, 301, 3803), ("indoor", 1, 112, 2208), ("all", 10, 3010, 3803), ("indoor", 10, 1120, 2208)],
)
def test_sysu_protocol_has_official_query_and_gallery_sizes(
    sysu_dataset, galleries, search, shots, gallery_size, valid_query_count
):
    protocol = build_evaluation_set(sysu_dataset, ProtocolOptions(None, search, shots, galleries)).protocols["all"]
    assert [(len(trial.queries), len(set(trial.gallery))) for trial in protocol.trials] == [(3803, gallery_size)] * 10
    perfect = np.eye(534, dtype=np.float32)[protocol.identity_ids]
    scores = compute_retrieval_scores(dataclasses.replace(protocol, trials=protocol.trials[:1]), perfect)
    assert (scores.queries, scores.skipped_queries, scores.map) == (valid_query_count, 3803 - valid_query_count, 100)


def list_gallery_files(evaluation_set, trial):
    return [evaluation_set.items[index].frames[0] for index in evaluation_set.protocols["all"].trials[trial].gallery]


def test_sysu_seeded_gallery_draws_one_image_per_sorted_directory(sysu_dataset):
    directories = sorted(
        sysu_dataset.root.glob("cam[1245]/*"), key=lambda directory: (directory.name, directory.parent.name)
    )
    rng = random.Random(7)
    assert list_gallery_files(build_evaluation_set(sysu_dataset), 7) == [
        rng.choice(sorted(directory.iterdir())) for directory in directories
    ]


def test_sysu_official_galleries_follow_permutation_table(sysu_dataset):
    table = pytest.importorskip("scipy.io").loadmat(sysu_dataset.root / "exp" / "rand_perm_cam.mat")["rand_perm_cam"]
    first = list_gallery_files(build_evaluation_set(sysu_dataset, ProtocolOptions(galleries="official")), 4)[0]
    assert first == sysu_dataset.root / "cam1" / "0006" / f"{table[0, 0][5, 0][4, 0]:04}.jpg"


def test_sysu_clips_cover_each_query_image_once(sysu_dataset):
    evaluation_set = build_evaluation_set(sysu_dataset, ProtocolOptions(frames=8))
    queries = [evaluation_set.items[index] for index in evaluation_set.protocols["all"].trials[0].queries]
    assert len({frame for clip in queries for frame in clip.frames}) == sum(map(len, queries)) == 3803
    assert max(map(len, evaluation_set.items)) == 8


def test_simulated_infrared_is_monochrome_deterministic_and_not_determined_by_luminance():
    saturated, dull = np.full((2, 64, 32, 3), [[[[0, 0, 255]]], [[[29, 29, 29]]]], np.uint8)
    assert (convert_to_grayscale(saturated) == convert_to_grayscale(dull)).all()
    assert simulate_infrared(saturated).mean() > 2 * simulate_infrared(dull).mean()
    assert is_monochrome(simulate_infrared(saturated))
    assert not is_monochrome(saturated)
    assert (simulate_infrared(dull) == simulate_infrared(dull)).all()


def test_synthetic_dataset_depends_only_on_seed(tmp_path):
    images = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        write_synthetic_dataset(tmp_path / name, train=1, test=1, frames=2, seed=seed)
        images.append([file.read_bytes() for file in sorted((tmp_path / name).rglob("*.jpg"))])
    assert images[0] == images[1] != images[2]
