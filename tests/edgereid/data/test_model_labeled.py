import json
import shutil
from pathlib import Path

from edgereid.data.layouts import read_dataset
from edgereid.data.model_labeled import MARKER_FILE_NAME, find_model_labeled_marker, mark_model_labeled
from edgereid.data.synthetic import write_synthetic_dataset


def test_marker_is_found_from_parent_child_symlink_and_relative_paths_but_not_from_sibling(tmp_path, monkeypatch):
    marked = tmp_path / "site" / "crops"
    write_synthetic_dataset(marked, train=0, test=2, frames=1)
    shutil.copytree(marked, tmp_path / "site" / ".own")
    mark_model_labeled(marked)
    (tmp_path / "linked").mkdir()
    for person in (marked / "test").iterdir():
        (tmp_path / "linked" / person.name).symlink_to(person)
    monkeypatch.chdir(marked / "test")
    for directory in (marked, marked / "test", marked.parent, tmp_path / "linked", Path()):
        assert (
            find_model_labeled_marker(read_dataset(directory).test + read_dataset(directory).train)
            == marked / MARKER_FILE_NAME
        )
    assert find_model_labeled_marker(read_dataset(marked / ".." / ".own").test) is None


def test_parity_on_model_labeled_data_is_inconclusive_until_marker_file_is_deleted(
    cli, dataset_directory, get_export, tmp_path
):
    shutil.copytree(dataset_directory / "test", tmp_path / "crops" / "test", ignore=shutil.ignore_patterns("[2-7].jpg"))
    mark_model_labeled(tmp_path / "crops")
    data = "--data", tmp_path / "crops" / "test", "--strict"
    verify = "verify", get_export(), "--against", get_export(), *data, "--json"
    parity = json.loads(cli(*verify, expect=1).stdout)
    assert (parity["verdict"], parity["protocol"].split(", ")[-1]) == ("unproved", "model-labelled")
    assert (
        f"deleted {MARKER_FILE_NAME}"
        in cli("export", get_export(), "-o", tmp_path / "new.onnx", *data, expect=1).stderr
    )
    assert not (tmp_path / "new.onnx").exists()
    assert "only a model's choice" in cli("export", get_export(), "-o", tmp_path / "new.onnx", *data[:2]).stderr

    (tmp_path / "crops" / MARKER_FILE_NAME).unlink()
    assert json.loads(cli(*verify).stdout)["verdict"] == "proved"
