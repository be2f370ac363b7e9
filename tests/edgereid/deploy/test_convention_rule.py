"""An incorrect input convention can outscore the correct one, so only a large accuracy loss is rejected."""

import shutil
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from edgereid import CheckError
from edgereid.deploy.convention_check import check_input_convention
from edgereid.evaluation.split import read_calibration_evaluation_split
from edgereid_export.external.convention import Convention
from edgereid_export.external.model import ExternalModel

SCALE_ONLY = "of the input convention, only the scale was checked"


class FakeModel:
    """A test double that reads the identity from the first pixel, and adds the given noise for each color order."""

    convention, has_uint8_input, manifest = Convention.from_preset("none"), True, SimpleNamespace(height=32, width=16)

    def __init__(self, **noise_by_color):
        self._noise_by_color = noise_by_color

    def compute_features(self, frames, convention):
        noise = [np.random.default_rng(zlib.crc32(frame.tobytes())).normal(size=64) for frame in frames]
        return np.eye(64)[frames[:, 0, 0, 0]] + self._noise_by_color[convention.color] * np.array(noise)


@pytest.fixture(scope="module")
def noise_evaluation_set(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    for identity_id in range(20):
        for camera in range(3):
            pixels = rng.integers(256, size=(32, 16, 3), dtype=np.uint8)
            pixels[0, 0, 0] = identity_id
            (directory := root / "test" / str(identity_id) / str(camera)).mkdir(parents=True)
            Image.fromarray(pixels).save(directory / "0.png")
    return read_calibration_evaluation_split(root).evaluation_set


def test_highest_scoring_input_convention_passes_without_notice(noise_evaluation_set):
    assert check_input_convention(FakeModel(rgb=0.1, bgr=0.17), noise_evaluation_set) == ""


def test_moderately_outperformed_convention_is_logged_and_accepted(noise_evaluation_set, caplog):
    with caplog.at_level("INFO", "edgereid"):
        assert check_input_convention(FakeModel(rgb=0.17, bgr=0.1), noise_evaluation_set) == SCALE_ONLY
    assert '`color="bgr"` gives' in caplog.text


def test_convention_that_loses_most_accuracy_is_rejected(noise_evaluation_set):
    with pytest.raises(CheckError, match='`color="bgr"` gives'):
        check_input_convention(FakeModel(rgb=0.35, bgr=0.1), noise_evaluation_set)


@pytest.fixture
def check_osnet_convention(get_real_data, tmp_path):
    """Checks a convention for OSNet x0.25, which was trained on ImageNet-normalized RGB, on one still per camera."""
    model_path = get_real_data("models") / "osnet_x0_25_msmt17.onnx"
    if not model_path.is_file():
        pytest.skip(f"needs {model_path.name} in $EDGEREID_DATA/models")

    def check(normalization, identity_ids):
        for identity_id in identity_ids:
            for camera in (1, 2, 3):
                (directory := tmp_path / "test" / str(identity_id) / str(camera)).mkdir(parents=True)
                shutil.copy(min(get_real_data("ward").glob(f"{identity_id:04}{camera:04}*.jpg")), directory)
        model = ExternalModel(model_path, Convention.from_preset(normalization))
        return check_input_convention(model, read_calibration_evaluation_split(tmp_path).evaluation_set)

    return check


@pytest.mark.slow
def test_correct_osnet_convention_is_accepted_although_another_scores_higher(check_osnet_convention):
    assert check_osnet_convention("imagenet", range(1, 21)) == SCALE_ONLY


@pytest.mark.slow
def test_unnormalized_osnet_convention_is_rejected(check_osnet_convention):
    with pytest.raises(CheckError, match='does not expect `normalize="none"`: on a sample'):
        check_osnet_convention("none", range(1, 21))
