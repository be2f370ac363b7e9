"""The catalog of pretrained models that can be selected by name. Their weights are not redistributed."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from edgereid_export.external.convention import Convention
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.formats.manifest import Task

_OPEN_MODEL_ZOO_URL = "https://storage.openvinotoolkit.org/repositories/open_model_zoo/2023.0/models_bin/1"
_YOLOX_URL = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"


@dataclass(frozen=True)
class PublishedFile:
    """The metadata of one published ONNX file. The JSON output of `edgereid models` uses these field names.

    Attributes:
        name: The name in the catalog, such as "intel-0287".
        file_name: The publisher's file name.
        url: The publisher's download URL.
        size: The file's size in bytes.
        licence: The license of the weights.
        training_data: One sentence on what the publisher discloses about the training data.
    """

    name: str
    file_name: str
    url: str
    size: int
    licence: str
    training_data: str

    @property
    def pinned_hash(self) -> tuple[str, str]:
        """The name of a hash algorithm, and the file's digest."""
        raise NotImplementedError

    def matches_file(self, path: Path) -> bool:
        """Returns whether the file at `path` has this model's size and hash. It is read only if the size matches."""
        if not (path.is_file() and path.stat().st_size == self.size):
            return False
        algorithm, digest = self.pinned_hash
        return hashlib.new(algorithm, path.read_bytes()).hexdigest() == digest


@dataclass(frozen=True)
class PublishedModel(PublishedFile):
    """The metadata of a published re-ID model.

    Attributes:
        sha384: The file's published SHA-384 digest.
        market_map: The mAP on Market-1501 that the publisher reports, in percent.
        convention: The model's input normalization and channel order.
        stranger_distance: The median same-camera impostor cosine distance, or None if it was not measured.
            It is the lower of the values on the training splits of WARD and Market-1501.
    """

    sha384: str
    market_map: float
    convention: Convention
    stranger_distance: float | None = None

    @property
    def pinned_hash(self) -> tuple[str, str]:
        """The name of a hash algorithm, and the file's digest."""
        return "sha384", self.sha384


@dataclass(frozen=True)
class PublishedDetector(PublishedFile):
    """The metadata of a published detector.

    Attributes:
        sha256: The file's SHA-256 digest. The publisher gives none, so it is the one that other projects pin.
    """

    sha256: str

    @property
    def pinned_hash(self) -> tuple[str, str]:
        """The name of a hash algorithm, and the file's digest."""
        return "sha256", self.sha256


def _create_intel_entry(
    number: str, file_number: str, size: int, market_map: float, sha384: str, stranger_distance: float | None = None
) -> PublishedModel:
    """Creates the entry for an Open Model Zoo model, whose ONNX `file_number` differs from its model `number`."""
    file_name = f"person-reidentification-retail-{file_number}.onnx"
    return PublishedModel(
        name=f"intel-{number}",
        file_name=file_name,
        url=f"{_OPEN_MODEL_ZOO_URL}/person-reidentification-retail-{number}/{file_name}",
        size=size,
        sha384=sha384,
        licence="Apache-2.0",
        market_map=market_map,
        convention=Convention.from_preset("none"),  # RGB, although Intel's OpenVINO files take BGR
        training_data="Intel does not disclose its training data, so any public test set may have been seen.",
        stranger_distance=stranger_distance,
    )


_MODELS = (
    _create_intel_entry(
        "0287",
        "0267",
        size=3_571_437,
        market_map=76.6,
        stranger_distance=0.8,
        sha384="c650c97722d597efd65fe041d67e17658d776c45d56736b817264ec544d8a9b5a5e8cdc1a0920cc2aada61151c1a9191",
    ),
    _create_intel_entry(
        "0286",
        "0270",
        size=6_147_141,
        market_map=83.7,
        sha384="d6f60731c58b9d9493ac8bc2e8e27ad26b6666133cd8cd2ed8af35e574e16a83def51938927c0e721ef053285c06db12",
    ),
    _create_intel_entry(
        "0277",
        "0265",
        size=9_632_724,
        market_map=87.7,
        stranger_distance=0.73,
        sha384="2c79fadc11b59c207e42db877c6c087435116eec2b6adc972e93a5689a67d9991e188d986ceaf73e7fbd5a2a63034b1a",
    ),
)
CATALOG: dict[str, PublishedModel] = {model.name: model for model in _MODELS}


def _create_yolox_entry(variant: str, size: int, sha256: str) -> PublishedDetector:
    return PublishedDetector(
        name=f"yolox-{variant}",
        file_name=f"yolox_{variant}.onnx",
        url=f"{_YOLOX_URL}/yolox_{variant}.onnx",
        size=size,
        licence="Apache-2.0",
        training_data="Megvii trained its YOLOX detectors on COCO.",
        sha256=sha256,
    )


_DETECTORS = (
    _create_yolox_entry("nano", 3_659_407, "c789161ed43c8269fcd4e67c67eeeb4e80c622da2eb296a20bc6007bd18a0b7d"),
    _create_yolox_entry("tiny", 20_219_662, "427cc366d34e27ff7a03e2899b5e3671425c262ea2291f88bb942bc1cc70b0f7"),
    _create_yolox_entry("s", 35_858_002, "c5c2d13e59ae883e6af3b45daea64af4833a4951c92d116ec270d9ddbe998063"),
)
DETECTOR_CATALOG: dict[str, PublishedDetector] = {detector.name: detector for detector in _DETECTORS}


def get_published_file(name: object) -> PublishedFile | None:
    """Returns the re-ID model or the detector that has `name` in the catalog, or None."""
    return CATALOG.get(str(name)) or DETECTOR_CATALOG.get(str(name))


def reject_name_of_other_task(name: object, task: Task) -> None:
    """Raises EdgeReidError if `name` is a detector of the catalog where a re-ID model is needed, or the reverse."""
    if task == "reid" and str(name) in DETECTOR_CATALOG:
        raise EdgeReidError(f"{name} is a person detector. Pass a re-ID model: {', '.join(CATALOG)}, or a file.")
    if task == "detection" and str(name) in CATALOG:
        raise EdgeReidError(f"{name} is a re-ID model. Pass a detector: {', '.join(DETECTOR_CATALOG)}, or a file.")


def identify_published_model(path: Path) -> PublishedModel | None:
    """Returns the catalog entry that matches the contents of the file at `path`, or None."""
    return next((model for model in CATALOG.values() if model.matches_file(path)), None)


def identify_published_detector(path: Path) -> PublishedDetector | None:
    """Returns the catalog's detector that matches the contents of the file at `path`, or None."""
    return next((detector for detector in DETECTOR_CATALOG.values() if detector.matches_file(path)), None)


def get_cache_directory() -> Path:
    """Returns edgereid's directory in the user's cache. It may not exist."""
    return user_cache_path("edgereid", appauthor=False)


def get_cache_path(model: PublishedFile) -> Path:
    """Returns the path of `model` in the user's cache directory. The file may not exist."""
    return get_cache_directory() / model.file_name
