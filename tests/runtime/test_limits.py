"""Input over a documented limit is rejected before it is allocated, and a model cannot reference other files."""

import itertools
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support.memory import limit_address_space_growth

from edgereid import EdgeReidError, Embedder
from edgereid_runtime.backends.openvino import OpenVinoBackend
from edgereid_runtime.embedding import embedder as embedder_module


def write_png_with_wrong_header_size(side_pixels, path):
    Image.new("RGB", (8, 8)).save(path)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side_pixels, side_pixels) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    return path


@pytest.fixture(scope="module")
def embedder(stored_model):
    """The tiny stored model, since these tests do not depend on accuracy."""
    return Embedder(stored_model, threads=1)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [7100, 12_000, 30_000])
def test_image_over_pixel_limit_is_rejected(cli, stored_model, embedder, tmp_path, side):
    path, message = write_png_with_wrong_header_size(side, tmp_path / "huge.png"), "huge.png: .*50,000,000 pixels"
    with limit_address_space_growth(), pytest.raises(EdgeReidError, match=message):
        embedder.embed([[path]])
    (line,) = cli("embed", stored_model, path, "-o", tmp_path / "vectors.npz", expect=2).stderr.splitlines()
    assert "50,000,000 pixels" in line


def test_sequence_over_frame_limit_is_rejected_before_reading(embedder):
    with limit_address_space_growth(), pytest.raises(EdgeReidError, match="over 100,000 frames"):
        embedder.embed([["missing.jpg"] * 100_001])


def test_infinite_sequence_and_large_directory_are_rejected_at_frame_limit(
    cli, stored_model, embedder, dataset_directory, crops, monkeypatch
):
    monkeypatch.setattr(embedder_module, "MAX_SEQUENCE_FRAMES", 7)
    assert len(embedder.embed([crops[:7]], color="rgb")) == 1
    with pytest.raises(EdgeReidError, match="over 7 frames"):
        embedder.embed([itertools.cycle(crops)], color="rgb")
    for command in (
        ["eval", stored_model, dataset_directory],
        ["gallery", "add", dataset_directory / "x.db", stored_model, "visitor", dataset_directory],
    ):
        assert "day1 has over 7 frames" in cli(*command, expect=2).stderr


def test_frame_over_box_limit_is_rejected(embedder, frame_and_boxes):
    frame, boxes = frame_and_boxes[0], np.tile(frame_and_boxes[1][0], (2049, 1))
    with limit_address_space_growth():
        with pytest.raises(EdgeReidError, match="2048 boxes"):
            embedder.embed_boxes(frame, boxes, color="rgb")
        with pytest.raises(EdgeReidError, match="2048 boxes"):
            embedder.tracks().update(frame, boxes, range(2049), color="rgb")


@pytest.mark.parametrize(
    ("field", "claim", "message"),
    [
        ("height", 10**6, "damaged manifest"),
        ("height", 1024, "cannot run"),
        ("window", 10**6, "damaged manifest"),
        ("token_width", 10**9, "damaged manifest"),
        ("token_width", 2**20, "cannot run"),
        ("embedding_width", 2**20, "manifest claims"),
        ("embedding_width", 512, "manifest claims"),
    ],
)
def test_manifest_with_wrong_sizes_is_rejected(stored_model, embedder, crops, tmp_path, field, claim, message):
    stored = f'"{field}":{getattr(embedder.manifest, field)}'.encode()
    # Removes a field that has a default, so that the file keeps its length.
    data = stored_model.read_bytes().replace(b'"target":"tensorrt",', b"", 1)
    claimed = f'"{field}":{claim}'.encode().ljust(len(stored + b'"target":"tensorrt",'))
    (path := tmp_path / "model.onnx").write_bytes(data.replace(stored, claimed, 1))
    with limit_address_space_growth(), pytest.raises(EdgeReidError, match=message):
        Embedder(path, threads=1).embed([crops[:1]], color="rgb")


def encode_protobuf_field(number, content):
    """Encodes a protobuf field. The length always takes two bytes, which is valid but not what exporters write."""
    return bytes([number << 3 | 2, len(content) & 0x7F | 0x80, len(content) >> 7]) + content


@pytest.mark.parametrize("key", [b"\n\x08location", encode_protobuf_field(1, b"location")])
def test_model_with_external_data_is_rejected(cli, tmp_path, key):
    """The graph outputs its only tensor, which is 256 bytes of the file ../secret."""
    (tmp_path / "secret").write_bytes(bytes(256))
    tensor = (
        b"\x08\x80\x02\x10\x02"
        + encode_protobuf_field(8, b"y")
        + encode_protobuf_field(13, key + encode_protobuf_field(2, b"../secret"))
        + b"\x70\x01"
    )
    graph = (
        encode_protobuf_field(2, b"g")
        + encode_protobuf_field(5, tensor)
        + encode_protobuf_field(
            12, encode_protobuf_field(1, b"y") + encode_protobuf_field(2, encode_protobuf_field(1, b"\x08\x02"))
        )
    )
    (path := tmp_path / "inner" / "model.onnx").parent.mkdir()
    path.write_bytes(b"\x08\x09" + encode_protobuf_field(7, graph) + encode_protobuf_field(8, b"\x10\x13"))
    with pytest.raises(EdgeReidError, match="names other files"):
        Embedder(path)
    with pytest.raises(EdgeReidError, match="names other files"):
        OpenVinoBackend(path)
    assert "names other files" in cli("info", path, expect=2).stderr
