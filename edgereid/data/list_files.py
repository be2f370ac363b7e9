"""Reads MARS and MSMT17, whose splits are defined by list files. No image is decoded: both are visible-light only."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edgereid.data.dataset import Dataset, Tracklet
from edgereid_runtime.arrays import Array
from edgereid_runtime.errors import EdgeReidError, summarize_error
from edgereid_runtime.system.extras import translate_import_errors
from edgereid_runtime.system.files import read_text

_MARS_JUNK_ID = -1
_MARS_REMEDY = "Copy the directory info from github.com/liangzheng06/MARS-evaluation."
_MSMT17_REMEDY = "Copy it again from the MSMT17 archive."
_MSMT17_V1_DIRECTORIES, _MSMT17_V2_DIRECTORIES = ("train", "test"), ("mask_train_v2", "mask_test_v2")
# Such as "0000/0000_000_01_0303morning_0015_0.jpg 0": directory, file name with the camera as third field, identity
_MSMT17_LINE = re.compile(r"(\d+)/(\d+_\d+_(\d+)_[^/\s]+)\s+(\d+)")


def is_mars(root: Path) -> bool:
    """Returns whether `root` has a part of the MARS layout."""
    return (root / "bbox_train").is_dir() or (root / "bbox_test").is_dir()


def is_msmt17(root: Path) -> bool:
    """Returns whether `root` has a part of the MSMT17 layout. V1 without its lists is recognized by its file names."""
    entries = ("list_train.txt", "list_query.txt", "list_gallery.txt", *_MSMT17_V2_DIRECTORIES)
    return any((root / entry).exists() for entry in entries) or all(
        any((root / name / "0000").glob("0000_???_??_????[mna]*_????_*")) for name in _MSMT17_V1_DIRECTORIES
    )


def read_mars(root: Path) -> Dataset:
    """Reads MARS. As in its authors' code, the gallery has every test tracklet except junk, including the queries."""
    train, test = _read_mars_split(root, "train"), _read_mars_split(root, "test")
    path = root / "info" / "query_IDX.mat"
    row_numbers = _read_mars_matrix(path, "query_IDX").ravel().tolist()
    if invalid_numbers := set(row_numbers) - test.keys():
        raise _build_mars_error(path, f"the query {min(invalid_numbers)} is not a person's row of tracks_test_info.mat")
    return Dataset(root, "MARS", list(train.values()), list(test.values()), [test[number] for number in row_numbers])


def read_msmt17(root: Path) -> Dataset:
    """Reads MSMT17 V1 or V2. As in its paper, the 32,621 training images include the validation list."""
    is_v2 = any((root / name).is_dir() for name in _MSMT17_V2_DIRECTORIES)
    train_directory, test_directory = (root / name for name in (_MSMT17_V1_DIRECTORIES, _MSMT17_V2_DIRECTORIES)[is_v2])
    train = [still for name in ("train", "val") for still in _read_msmt17_list(name, train_directory, "train")]
    gallery, queries = (_read_msmt17_list(name, test_directory, "test") for name in ("gallery", "query"))
    return Dataset(root, "MSMT17", train, gallery, queries)


def _read_mars_split(root: Path, split: str) -> dict[int, Tracklet]:
    """Returns a split's tracklets without junk, by their 1-based row number in its table."""
    names_path, table_path = root / "info" / f"{split}_name.txt", root / "info" / f"tracks_{split}_info.mat"
    names = _read_lines(names_path, _MARS_REMEDY)
    table = _read_mars_matrix(table_path, f"track_{split}_info")
    if table.shape[1] != 4:
        raise _build_mars_error(table_path, f"it must have 4 columns, but has {table.shape[1]}")
    images, tracklets = _ImageDirectory(root / f"bbox_{split}", names_path), {}
    for row_number, (first_line, last_line, identity_id, camera) in enumerate(table.tolist(), 1):
        if identity_id == _MARS_JUNK_ID:
            continue
        person, frame_names = f"{identity_id:04}", names[first_line - 1 : last_line]  # 1-based and inclusive
        prefix = f"{person}C{camera}T"
        if not (1 <= first_line <= last_line <= len(names) and all(name.startswith(prefix) for name in frame_names)):
            reason = f"row {row_number} of {table_path.name} expects {prefix}* on lines {first_line} to {last_line}"
            raise _build_mars_error(names_path, reason)
        tracklets[row_number] = Tracklet(person, str(camera), images.resolve_files(person, frame_names))
    return tracklets


def _read_mars_matrix(path: Path, variable: str) -> Array:
    with translate_import_errors():
        from scipy.io import loadmat

    try:
        with path.open("rb") as file:
            variables = loadmat(file)
        matrix: Array = np.asarray(variables.get(variable, ()), np.int64)
    except Exception as error:  # SciPy raises many types for a damaged file
        raise _build_mars_error(path, summarize_error(error)) from error
    if matrix.ndim != 2 or not matrix.size:
        raise _build_mars_error(path, f"it has no matrix named {variable}")
    return matrix


def _build_mars_error(path: Path, reason: str) -> EdgeReidError:
    return _build_list_error(path, reason, _MARS_REMEDY)


def _read_msmt17_list(name: str, directory: Path, split: str) -> list[Tracklet]:
    path = directory.parent / f"list_{name}.txt"
    images, stills = _ImageDirectory(directory, path), []
    for line in _read_lines(path, _MSMT17_REMEDY):
        if not (match := _MSMT17_LINE.fullmatch(line)):
            reason = f'{line[:80]!r} must have the form "0000/0000_000_01_0303morning_0015_0.jpg 0"'
            raise _build_list_error(path, reason, _MSMT17_REMEDY)
        subdirectory, file_name, camera, identity_id = match.groups()
        person = f"{split}-{int(identity_id)}"  # both splits number their identities from 0
        stills.append(Tracklet(person, str(int(camera)), images.resolve_files(subdirectory, [file_name])))
    return stills


def _read_lines(path: Path, remedy: str) -> list[str]:
    try:
        lines = list(filter(None, map(str.strip, read_text(path).splitlines())))
    except OSError as error:
        raise _build_list_error(path, summarize_error(error), remedy) from error
    if not lines:
        raise _build_list_error(path, "it is empty", remedy)
    return lines


def _build_list_error(path: Path, reason: str, remedy: str) -> EdgeReidError:
    reason = reason.rstrip(".") if path.exists() else "it is missing"
    return EdgeReidError(f"Cannot read {path}: {reason}. {remedy}")


class _ImageDirectory:
    """Resolves the file names in the list `list_path`, so that a missing image is reported before a long job."""

    def __init__(self, directory: Path, list_path: Path) -> None:
        self._directory, self._list_path = directory, list_path
        self._names_by_subdirectory: dict[str, set[str]] = {}

    def resolve_files(self, subdirectory: str, names: Sequence[str]) -> tuple[Path, ...]:
        """Returns the paths of `names` in `subdirectory`, or raises EdgeReidError if one does not exist."""
        parent = self._directory / subdirectory
        if subdirectory not in self._names_by_subdirectory:
            entries = os.scandir(parent) if parent.is_dir() else ()
            self._names_by_subdirectory[subdirectory] = {entry.name for entry in entries}
        if missing_names := set(names) - self._names_by_subdirectory[subdirectory]:
            raise EdgeReidError(
                f"{parent / min(missing_names)} is listed in {self._list_path.name}, but is missing. "
                "Extract the data set again."
            )
        return tuple(parent / name for name in names)
