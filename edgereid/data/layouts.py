"""Detects a dataset's directory layout, and reads it."""

import hashlib
import logging
import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from edgereid.data.dataset import CUSTOM_LAYOUT, Dataset, Tracklet, UnlabeledError
from edgereid.data.duplicates import create_thumbnail_bytes
from edgereid.data.layout_validation import reject_single_video_directories, validate_directory_order
from edgereid.data.list_files import is_mars, is_msmt17, read_mars, read_msmt17
from edgereid.data.listing import list_directories, list_images, log_unsupported_images
from edgereid.data.model_labeled import find_model_labeled_marker
from edgereid_runtime.embedding.embedder import check_sequence_length
from edgereid_runtime.errors import EdgeReidError, summarize_error
from edgereid_runtime.images.decode import decode_image
from edgereid_runtime.images.lighting import is_monochrome
from edgereid_runtime.system.files import read_text

log = logging.getLogger(__name__)

TEST_FRACTION = 0.3
SYSU_INFRARED_CAMERAS = "36"
MARKET_DISTRACTOR_LABEL = "0000"  # shared by all distractors, also in MARS, so it is not one identity
_MARKET_JUNK_LABEL = "-1"  # these crops are dropped
_WARD_FILE_NAME = re.compile(r"(00\d\d)(000[1-3])\d{4}")
_MARKET_FILE_NAME = re.compile(r"(-1|\d+)_c(\d+)(s\d+)?_")


def read_dataset(path: Path) -> Dataset:
    """Reads the labeled dataset in the directory `path`, in any supported layout.

    Raises:
        UnlabeledError: The layout gives no identity labels.
        EdgeReidError: The directory is missing, or the dataset is corrupt.
    """
    if not path.is_dir():
        raise EdgeReidError(f"There is no data directory at {path}.")
    log_unsupported_images(path)
    dataset = _detect_and_read_layout(path)
    if marker := find_model_labeled_marker(dataset.train + dataset.test + dataset.queries):
        log.info(f"This dataset is model-labelled, so its scores are optimistic. To confirm the labels, see {marker}.")
    return dataset


def create_tracklet(person: str, camera: str, frames: Sequence[Path]) -> Tracklet:
    """Creates a tracklet from image files, decoding up to three of them to detect infrared and make the thumbnail."""
    check_sequence_length(len(frames), frames[0].parent)
    middle = decode_image(frames[len(frames) // 2])
    # One camera can record both modalities, so the modality is detected from the pixels.
    infrared = is_monochrome(middle)
    if infrared and len(frames) > 2:  # gray clothes on a gray background can look infrared, but rarely in every frame
        infrared = any(is_monochrome(decode_image(frame)) for frame in (frames[0], frames[-1]))
    return Tracklet(person, camera, tuple(frames), infrared=infrared, thumbnail=create_thumbnail_bytes(middle))


def _detect_and_read_layout(path: Path) -> Dataset:
    if is_mars(path):
        return read_mars(path)
    if is_msmt17(path):
        return read_msmt17(path)
    subdirectories = {directory.name.lower(): directory for directory in list_directories(path)}
    files = list_images(path)
    if "bounding_box_train" in subdirectories:
        return _read_market(path)
    if {"exp", "cam1"} <= subdirectories.keys():
        return _read_sysu(path)
    if {"labeled", "detected"} <= subdirectories.keys():
        raise EdgeReidError(f"{path} contains both variants of CUHK03. Pass its labeled or its detected directory.")
    if files and all(_WARD_FILE_NAME.fullmatch(file.stem) for file in files):
        return _read_ward(path, files)
    if subdirectories.keys() & {"train", "test", "query", "gallery"}:
        return _read_split_directories(path, subdirectories)
    if len(subdirectories) == 1 and not files:  # the top directory of an extracted archive
        return _detect_and_read_layout(*subdirectories.values())
    if len(subdirectories) < 2:
        raise UnlabeledError(
            f"{path} is not a labeled dataset. "
            f"Expected WARD, Market-1501, CUHK03, MSMT17, MARS, SYSU-MM01 or {CUSTOM_LAYOUT}."
        )
    tracklets = _read_identity_directories(path)
    validate_directory_order(path, tracklets)
    # Splitting a split again would test on training identities, or on only some test identities.
    split_name = path.resolve().name.lower()
    if split_name == "train":
        return Dataset(path, "folders", train=tracklets, test=[])
    if split_name == "test":
        return Dataset(path, "folders", train=[], test=tracklets)
    reject_single_video_directories(path, tracklets)
    train = [tracklet for tracklet in tracklets if not _is_in_test_split(tracklet.person)]
    test = [tracklet for tracklet in tracklets if _is_in_test_split(tracklet.person)]
    return Dataset(path, "folders", train, test, split_by_hash=True)


def _is_in_test_split(person: str) -> bool:
    """Returns whether `person` is in the test split. The label's hash decides, so adding identities moves no other."""
    digest = hashlib.sha256(person.encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:4], "big") < TEST_FRACTION * 2**32


def _read_ward(root: Path, files: list[Path]) -> Dataset:
    """Reads WARD, whose file names encode person and camera. The lower half of the ids is the training split."""
    tracklets = []
    for prefix, frames in groupby(files, lambda file: file.stem[:8]):
        person, camera = int(prefix[:4]), int(prefix[4:])
        tracklets.append(create_tracklet(str(person), str(camera), list(frames)))
    identity_ids = sorted({int(tracklet.person) for tracklet in tracklets})
    train_ids = identity_ids[: len(identity_ids) // 2]
    train = [tracklet for tracklet in tracklets if int(tracklet.person) in train_ids]
    return Dataset(root, "WARD", train, tracklets[len(train) :])


def _read_market(root: Path) -> Dataset:
    def read_split(directory: Path) -> list[Tracklet]:
        if not directory.is_dir():
            raise EdgeReidError(f"{root} has the Market-1501 layout, but its {directory.name} directory is missing.")
        tracklets = []
        for file in list_images(directory):
            match = _MARKET_FILE_NAME.match(file.name)
            if not match:
                raise EdgeReidError(f"{file} must be named like 0002_c1s1_000451_03.jpg or 0001_c1_1.png.")
            person, camera = match[1], match[2]
            if person != _MARKET_JUNK_LABEL:
                tracklets.append(create_tracklet(person, camera, [file]))
        return tracklets

    train, test, queries = (read_split(root / name) for name in ("bounding_box_train", "bounding_box_test", "query"))
    return Dataset(root, "Market-1501", train, test, queries)


def _read_sysu(root: Path) -> Dataset:
    """Reads SYSU-MM01 as one tracklet per person and camera. By convention, training includes the validation split."""

    def read_splits(*names: str) -> list[Tracklet]:
        identity_ids = [number for name in names for number in _read_sysu_ids(root / "exp" / f"{name}_id.txt")]
        tracklets = []
        for identity_id in sorted(identity_ids):
            for camera in "123456":
                directory = root / f"cam{camera}" / f"{identity_id:04}"
                if directory.is_dir() and (frames := list_images(directory)):
                    infrared = camera in SYSU_INFRARED_CAMERAS
                    tracklets.append(Tracklet(str(identity_id), camera, tuple(frames), infrared=infrared))
        return tracklets

    return Dataset(root, "SYSU-MM01", read_splits("train", "val"), read_splits("test"))


def _read_sysu_ids(path: Path) -> list[int]:
    try:
        identity_ids = [int(word) for word in read_text(path).replace(",", " ").split()]
    except (OSError, ValueError) as error:
        raise EdgeReidError(f"Cannot read the identity ids in {path}: {summarize_error(error)}") from error
    if not identity_ids:
        raise EdgeReidError(f"{path} contains no identity ids. Copy it again from the dataset.")
    return identity_ids


def _read_split_directories(root: Path, subdirectories: dict[str, Path]) -> Dataset:
    split_names = ["train", "gallery" if "gallery" in subdirectories else "test", "query"]
    train, test, queries = (
        _read_identity_directories(subdirectories[name]) if name in subdirectories else [] for name in split_names
    )
    validate_directory_order(root, train + test + queries)
    train_people = {tracklet.person for tracklet in train}
    test_people = {tracklet.person for tracklet in test + queries}
    if overlap := train_people & test_people:
        raise EdgeReidError(
            f"{min(overlap)} is in both train and {split_names[1]} under {root}, which would inflate every score. "
            "Keep each person in one split, and give different people different names."
        )
    if ignored := [directory.name for name, directory in subdirectories.items() if name not in split_names]:
        used = [subdirectories[name].name for name in split_names if name in subdirectories]
        log.info(f"Reading the directories {', '.join(used)} of {root}. Ignored: {', '.join(ignored)}.")
    return Dataset(root, "folders", train, test, queries)


def _read_identity_directories(parent: Path) -> list[Tracklet]:
    if unlabeled_images := list_images(parent):
        raise UnlabeledError(f"{unlabeled_images[0]} is not in a person's directory. Expected {CUSTOM_LAYOUT}.")
    tracklets = []
    for person_directory in list_directories(parent):
        tracklets += _read_stills(person_directory)
        for camera_directory in list_directories(person_directory):
            tracklets += _read_camera_directory(_get_normalized_directory_name(person_directory), camera_directory)
    return tracklets


def _read_stills(person_directory: Path) -> list[Tracklet]:
    """Reads each image directly in `person_directory` as a still. Only a Market-1501 file name gives it a camera."""
    person = _get_normalized_directory_name(person_directory)
    stills = []
    for file in list_images(person_directory):
        match = _MARKET_FILE_NAME.match(file.name)
        if match and match[1] == _MARKET_JUNK_LABEL:
            continue
        camera = f"c{match[2]}" if match else ""
        stills.append(create_tracklet(person, camera, [file]))
    return stills


def _read_camera_directory(person: str, camera_directory: Path) -> list[Tracklet]:
    """Reads the images directly in `camera_directory` as one tracklet, and each subdirectory as another."""
    tracklets = []
    for directory in [camera_directory, *list_directories(camera_directory)]:
        if frames := list_images(directory):
            tracklets.append(create_tracklet(person, _get_normalized_directory_name(camera_directory), frames))
        if directory != camera_directory and (nested := list_directories(directory)):
            raise UnlabeledError(f"{nested[0]} is nested too deeply. Expected {CUSTOM_LAYOUT}.")
    return tracklets


def _get_normalized_directory_name(directory: Path) -> str:
    return unicodedata.normalize("NFC", directory.name)  # macOS stores file names in NFD
