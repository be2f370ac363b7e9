"""Creates the exports that tests without torch load. CI runs this file first, and shares them with those tests."""

import pytest
from support.detectors import get_or_export_small_detector

from edgereid import Detector, Embedder


@pytest.mark.parametrize("model", ["hcstnet", "cet"])
def test_shared_exports_pass_self_test(cache_directory, get_export, small_export_paths_by_kind, model):
    Detector(get_or_export_small_detector(cache_directory)).close()
    for path in small_export_paths_by_kind.values():
        Embedder(path).close()
    for precision, target in ("fp32", "cpu"), ("fp16", "tensorrt"), ("int8", "cpu"), ("int8", "tensorrt"):
        with Embedder(get_export(precision, target, model)) as embedder:
            assert (embedder.manifest.precision, embedder.manifest.target) == (precision, target)
