"""Ambiguous directory trees are read as intended, or rejected with the cause."""

import json
import shutil

import pytest
from PIL import Image

from edgereid.data.layouts import read_dataset
from edgereid.deploy.options import ExportOptions
from edgereid.evaluation.split import read_calibration_evaluation_split


@pytest.fixture
def create_dataset_tree(dataset_directory, tmp_path):
    """A function that copies synthetic test images to the paths that `pattern` gives, and returns their root."""

    def copy_images(pattern, identity_count=6, cameras=("day1", "day2"), frames=range(8)):
        for identity_id in range(64, 64 + identity_count):
            for camera in cameras:
                for frame in frames:
                    name = pattern.format(person=identity_id, camera=camera, camera_number=camera[-1], frame=frame)
                    (target := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(dataset_directory / "test" / f"person{identity_id}" / camera / f"{frame}.jpg", target)
        return tmp_path / "data"

    return copy_images


@pytest.fixture
def run_eval(cli, stored_model):
    return lambda data: json.loads(cli("eval", stored_model, data, "--json").stdout)


@pytest.mark.parametrize("with_train", [False, True])
def test_query_and_gallery_directories_are_read(create_dataset_tree, run_eval, dataset_directory, with_train):
    create_dataset_tree("query/{person}/q.jpg", cameras=["day1"], frames=[0])
    data = create_dataset_tree("gallery/{person}/{camera}.jpg", cameras=["day2", "night"], frames=[0])
    if with_train:
        shutil.copytree(dataset_directory / "train" / "person0", data / "train" / "0")
    result = run_eval(data)
    assert (result["queries"], result["gallery"]) == (6, 12)


def test_videos_of_one_identity_are_separated_by_directory_and_file_prefix(create_dataset_tree, run_eval, tmp_path):
    assert run_eval(create_dataset_tree("test/{person}/{camera}_{frame}.jpg"))["queries"] == 96
    shutil.rmtree(tmp_path / "data")
    create_dataset_tree("query/{person}/{frame}.jpg", cameras=["day1"])
    assert run_eval(create_dataset_tree("gallery/{person}/{frame}.jpg", cameras=["day2"]))["queries"] == 48


@pytest.mark.parametrize(
    "pattern", ["{person}/2026-05-1{frame}/{camera_number}.jpg", "test/{person}/cam{frame}/{camera_number}.jpg"]
)
def test_few_identities_with_many_date_or_camera_directories_are_accepted(create_dataset_tree, pattern):
    dataset = read_dataset(create_dataset_tree(pattern, identity_count=4))
    assert len({tracklet.person for tracklet in dataset.train + dataset.test}) == 4


def test_camera_is_parsed_from_market_file_name_in_identity_directory(create_dataset_tree, run_eval):
    create_dataset_tree("query/00{person}/00{person}_c{camera_number}s1_{frame}.jpg", cameras=["day1"], frames=[0])
    assert (
        "across cameras"
        in run_eval(create_dataset_tree("gallery/00{person}/00{person}_c{camera_number}s1_{frame}.jpg"))["protocol"]
    )


def test_protocol_name_says_market_layout_for_dataset_in_that_layout(create_dataset_tree, run_eval):
    for directory in ("bounding_box_train", "bounding_box_test", "query"):
        data = create_dataset_tree(directory + "/00{person}_c{camera_number}_f004618{frame}.jpg", frames=[0])
    assert run_eval(data)["protocol"].startswith("Market-1501 layout,")


@pytest.mark.parametrize(
    ("pattern", "identity_count", "message"),
    [
        ("{camera}/{person}/{frame}.jpg", 6, "<camera>/<person>"),
        ("train/{camera}/{person}/{frame}.jpg", 6, "<camera>/<person>"),
        ("{camera}/{person}{camera_number}/{frame}.jpg", 15, "<camera>/<person>"),
        ("cam{camera_number}/{person}/{frame}.jpg", 2, "named like cameras"),
        ("{camera}/{frame}.jpg", 1, "one person's cameras"),
    ],
)
def test_train_rejects_camera_directories_at_identity_level(
    cli, create_dataset_tree, tmp_path, pattern, identity_count, message
):
    data = create_dataset_tree(
        pattern, identity_count, cameras=["day1", "day2", "night"] if "{camera}" in pattern else ["day1", "day2"]
    )
    arguments = "--recipe", "hcstnet-small", "--set=weights=none", "--max-steps=0", "-o", tmp_path / "a.pt"
    assert message in cli("train", data, *arguments, expect=2).stderr


def test_single_video_identities_give_no_score_parity_verdict_or_threshold(
    cli, stored_model, get_source, create_dataset_tree, tmp_path
):
    from edgereid.deploy.export import export_source  # requires onnx

    data = create_dataset_tree("test/{person}/{frame}.jpg", identity_count=20, cameras=["day1"])
    assert "frames of one video" in cli("eval", stored_model, data, expect=2).stderr
    manifest = export_source(
        get_source("cet"), tmp_path / "a.onnx", ExportOptions(target="cpu"), read_calibration_evaluation_split(data)
    )
    assert (manifest.parity.verdict, manifest.parity.data, manifest.threshold) == ("unproved", "unlabelled", None)


@pytest.mark.parametrize("pattern", ["test/{person}/%s.jpg", "test/{person}/%s/0.jpg"], ids=["stills", "cameras"])
def test_duplicate_images_do_not_increase_rank1(create_dataset_tree, run_eval, pattern):
    for camera in ("day1", "day2"):
        data = create_dataset_tree(pattern % camera, identity_count=20, cameras=[camera], frames=[0])
    rank1_without_duplicates = run_eval(data)["rank1"]
    for camera in ("day1", "day2"):
        create_dataset_tree(pattern % f"{camera} copy", identity_count=20, cameras=[camera], frames=[0])
    assert run_eval(data)["rank1"] <= rank1_without_duplicates < 100


def test_eval_rejects_single_camera_gallery_of_query_duplicates(cli, stored_model, create_dataset_tree):
    for directory in ("bounding_box_train", "bounding_box_test", "query"):
        data = create_dataset_tree(directory + "/00{person}_c1s1_{frame}.jpg", cameras=["day1"], frames=[0])
    assert "copies of each other" in cli("eval", stored_model, data, expect=2).stderr


def test_gallery_search_and_embed_give_same_notice_for_directory_of_stills(
    cli, stored_model, create_dataset_tree, tmp_path
):
    data, file = create_dataset_tree("{person}.jpg", cameras=["day1"], frames=[0]), tmp_path / "people.db"
    cli("gallery", "add", file, stored_model, "known", data / "64.jpg")
    notice = cli("embed", stored_model, data, "-o", tmp_path / "vectors.npz").stderr
    assert "--stills" in notice
    assert cli("gallery", "search", file, stored_model, data).stderr == notice
    assert len(json.loads(cli("gallery", "search", file, stored_model, data, "--stills", "--json").stdout)) == 6


def test_unsupported_images_are_counted_in_one_notice(cli, stored_model, create_dataset_tree, tmp_path):
    data = create_dataset_tree("test/{person}/{camera}/{frame}.jpg")
    for name in ("a.gif", "b.GIF", "c.ppm"):
        Image.new("RGB", (8, 8)).save(data / "test" / "64" / "day1" / name)
    for name in ("d.heic", "e.avif"):
        (data / "test" / "65" / "day1" / name).touch()
    for command in (["eval", stored_model, data], ["embed", stored_model, data, "-o", tmp_path / "vectors.npz"]):
        assert cli(*command).stderr.count("Skipped 5 images") == 1


@pytest.mark.parametrize("pattern", ["{person}_{frame}.jpg", "{person}/{camera_number}/{frame}.jpg"])
def test_simulate_infrared_is_rejected_for_unlabeled_crops(cli, stored_model, create_dataset_tree, pattern):
    arguments = "--against", stored_model, "--data", create_dataset_tree(pattern), "--simulate-infrared", "1"
    assert "labeled data set" in cli("verify", stored_model, *arguments, expect=2).stderr
