"""Version 1 of the stored formats. If one of these fails, files from a released edgereid no longer open."""

import contextlib
import hashlib
import json

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from edgereid import EdgeReidError
from edgereid.cli.output import format_manifest_rows
from edgereid.models.checkpoint import Checkpoint
from edgereid.models.registry import create_model
from edgereid_runtime.formats.plan import decode_plan_record
from edgereid_runtime.images.generated import draw_test_images

PLAN_RECORD = """{
  "version": 1, "sha256": "00", "library": "tensorrt", "library_version": "10.3.0", "gpu": "Orin",
  "compute_capability": "8.7", "max_batch": 32,
  "manifest": {
    "version": 1, "model": "hcstnet, resnet18", "parameters": 9, "height": 128, "width": 64, "window": 8,
    "token_width": 2, "embedding_width": 1, "space": "ab", "precision": "int8", "target": "tensorrt",
    "quantisation": {"int8_share": 0.9, "float_layers": ["a"], "sensitivity": {"a": 0.1}},
    "projection": {"source_space": "cd", "matrix": "ADwAAA=="},
    "parity": {
      "verdict": "proved", "reason": "", "data": "labelled", "sequences": 9, "lowest_cosine": 0.9, "mean_cosine": 0.99,
      "neighbour_agreement": 1.0, "simulated": true, "max_drop": 0.5, "protocol": "WARD",
      "accuracy": {"all": {
        "people": 35,
        "map": {"reference": 80.0, "model": 79.9, "interval": [-0.2, 0.0]},
        "rank1": {"reference": 90.0, "model": 90.0, "interval": [0.0, 0.0]}
      }}
    },
    "threshold": {
      "curve": [[0.01, 0.5], [0.001, 0.7]], "frames": 8, "people": 50, "modalities": ["day"],
      "false_accept_rate": 0.011, "true_accept_rate": 0.8
    },
    "self_test": "ADwAPAA8ADw="
  }
}"""


def compute_sha256_prefix(value):
    return hashlib.sha256(value).hexdigest()[:12]


def test_plan_record_round_trips_without_loss():
    record = decode_plan_record(PLAN_RECORD, "")
    written = json.loads(msgspec.json.encode(record))
    assert written["manifest"].pop("batch_check") == ""  # which the first release did not store
    assert written == json.loads(PLAN_RECORD)


def test_self_test_images_are_unchanged():
    assert compute_sha256_prefix(draw_test_images(128, 64).tobytes()) == "bf635b5cab30"


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        ({"kind": "hcstnet"}, "4eb4931c645a"),
        ({"kind": "hcstnet", "temporal": "gru", "backbone": "mobilenetv2_100"}, "5d4c0974b066"),
        ({"kind": "cet"}, "a733472e931c"),
        ({"kind": "pcb", "backbone": "mobilenetv3_large_100"}, "87ad0b3ca70d"),
    ],
)
def test_checkpoint_settings_give_stored_state_dict_layout(settings, layout):
    stored = {"format": "edgereid", "version": 1, "model": settings, "weights": {}, "recipe": {}, "training": None}
    with torch.device("meta"):
        weights = create_model(msgspec.convert(stored, Checkpoint).model).state_dict()
    assert (
        compute_sha256_prefix(str(sorted((name, list(tensor.shape)) for name, tensor in weights.items())).encode())
        == layout
    )


@settings(max_examples=200)
@given(st.data())
def test_mutated_plan_record_decodes_or_raises_edgereid_error(data):
    table = stored = json.loads(PLAN_RECORD)
    while isinstance(table[key := data.draw(st.sampled_from(sorted(table)))], dict) and data.draw(st.booleans()):
        table = table[key]
    table[key] = data.draw(st.sampled_from([None, -1, 0, 10**30, 0.5, "", "x", [], {}, True]))
    with contextlib.suppress(EdgeReidError):
        record = decode_plan_record(json.dumps(stored), "")
        assert 16 <= record.manifest.height <= 1024
        assert 1 <= record.max_batch <= 1024
        assert format_manifest_rows(record.manifest)
