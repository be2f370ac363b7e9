"""The host app's `fp32_precision` settings do not affect inference or tracing, and are restored afterwards."""

import numpy as np
import pytest
import torch
from support.models import TINY_CET, create_untrained_backend

from edgereid_export.onnx.tracing import trace_to_onnx
from edgereid_runtime.images.generated import draw_test_images

BACKENDS = torch.backends
OPERATORS = BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn, BACKENDS.mkldnn.conv, BACKENDS.mkldnn.matmul
INPUTS = {"frames": draw_test_images(48, 32)}


def get_operator_fp32_precisions():
    return [operator.fp32_precision for operator in OPERATORS]


@pytest.fixture(autouse=True)
def restore_operator_fp32_precisions():
    precisions = get_operator_fp32_precisions()
    yield
    BACKENDS.cudnn.allow_tf32 = True
    for operator, precision in zip(OPERATORS, precisions, strict=True):
        operator.fp32_precision = precision


@pytest.fixture(scope="module")
def untrained_torch_backend():
    return create_untrained_backend("cet-small", *TINY_CET)


def test_inference_uses_ieee_fp32_and_restores_application_precision_settings(untrained_torch_backend):
    expected = untrained_torch_backend.run(INPUTS)["embedding"]
    BACKENDS.cudnn.conv.fp32_precision = "ieee"
    BACKENDS.mkldnn.matmul.fp32_precision = "bf16"
    before, during = get_operator_fp32_precisions(), []
    with untrained_torch_backend.graph.register_forward_pre_hook(
        lambda *_: during.append(BACKENDS.mkldnn.matmul.fp32_precision)
    ):
        np.testing.assert_array_equal(untrained_torch_backend.run(INPUTS)["embedding"], expected)
    assert (during, get_operator_fp32_precisions()) == (["ieee"], before)


def test_inherited_precision_still_follows_global_setting_after_run(untrained_torch_backend):
    with BACKENDS.flags(fp32_precision="tf32"):
        untrained_torch_backend.run(INPUTS)
    assert BACKENDS.mkldnn.conv.fp32_precision == "none"


@pytest.mark.parametrize(("allow_tf32", "conv_precision"), [(True, "ieee"), (False, "none"), (False, "tf32")])
def test_onnx_tracing_accepts_and_preserves_application_cudnn_precision(
    untrained_torch_backend, allow_tf32, conv_precision
):
    class Flatten(torch.nn.Module):
        def forward(self, frames):
            return frames.float().flatten(1)

    BACKENDS.cudnn.allow_tf32 = allow_tf32
    BACKENDS.cudnn.conv.fp32_precision = conv_precision
    before = get_operator_fp32_precisions()
    assert [output.name for output in trace_to_onnx(Flatten(), untrained_torch_backend.manifest).graph.outputs] == [
        "embedding"
    ]
    assert get_operator_fp32_precisions() == before
