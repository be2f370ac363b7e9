"""Color conversion and resizing of arrays."""

import cv2
import numpy as np
import pytest

from edgereid_runtime.images.preprocessing import preprocess_crop


@pytest.mark.parametrize("channel_count", [3, 4])
@pytest.mark.parametrize("size", [(21, 9), (64, 32), (128, 64), (301, 127), (40, 500)])
def test_bgr_crop_of_any_size_equals_resized_rgb_crop(size, channel_count):
    crop = np.random.default_rng(0).integers(0, 256, (*size, channel_count), np.uint8)
    expected, output = cv2.resize(crop[..., 2::-1].copy(), (32, 64)), np.zeros((64, 32, 3), np.uint8)
    preprocess_crop(crop, 64, 32, "bgr", output)
    np.testing.assert_array_equal(output, expected)
    np.testing.assert_array_equal(preprocess_crop(crop, 64, 32, "bgr"), expected)
