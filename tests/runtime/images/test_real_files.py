"""Real-world file variants give the same results as canonical files, through the API and the command line."""

import json
import os
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile
from support.engines import write_fake_plan

from edgereid import EdgeReidError, Embedder
from edgereid_runtime.arrays import compute_row_cosines
from edgereid_runtime.formats.plan import get_plan_record_path
from edgereid_runtime.images.generated import draw_test_images
from edgereid_runtime.images.preprocessing import preprocess_crop

COLOR_IMAGE = draw_test_images(64, 32)[0]
GRAY_IMAGE = np.linspace(0, 255, 64 * 32).round().astype(np.uint8).reshape(64, 32)
SYSTEM_FILES = ("Thumbs.db", ".DS_Store", "._1.jpg", "__MACOSX/1.jpg")


def create_image_writer_for_pil_mode(mode, **options):
    return lambda path: Image.fromarray(COLOR_IMAGE).convert(mode, palette=Image.Palette.ADAPTIVE).save(path, **options)


def create_exif_rotated_image_writer(**options):
    exif = Image.Exif()
    exif[0x0112] = 6
    return lambda path: Image.fromarray(np.rot90(COLOR_IMAGE)).save(path, exif=exif, **options)


def create_grayscale_image_writer(bit_depth):
    return lambda path: Image.fromarray(
        GRAY_IMAGE if bit_depth == 8 else GRAY_IMAGE.astype(np.uint16) << (bit_depth - 8)
    ).save(path)


def write_16_bit_three_channel_gray_image(path):
    cv2.imwrite(str(path), np.dstack([GRAY_IMAGE.astype(np.uint16) << 4] * 3))


BEST_JPEG_OPTIONS = {"quality": 100, "subsampling": 0}
IMAGE_WRITERS = {
    "plain.png": create_image_writer_for_pil_mode("RGB"),
    "plain.bmp": create_image_writer_for_pil_mode("RGB"),
    "plain.tif": create_image_writer_for_pil_mode("RGB"),
    "packed.tif": create_image_writer_for_pil_mode("RGB", compression="tiff_lzw"),
    "plain.webp": create_image_writer_for_pil_mode("RGB", lossless=True),
    "é 人.JPG": create_image_writer_for_pil_mode("RGB", **BEST_JPEG_OPTIONS),
    "plain.jfif": create_image_writer_for_pil_mode("RGB", **BEST_JPEG_OPTIONS),
    "misnamed.jpg": create_image_writer_for_pil_mode("RGB", format="PNG"),
    "rgba.png": create_image_writer_for_pil_mode("RGBA"),
    "palette.png": create_image_writer_for_pil_mode("P"),
    "cmyk.tiff": create_image_writer_for_pil_mode("CMYK"),
    "cmyk.jpeg": create_image_writer_for_pil_mode("CMYK", **BEST_JPEG_OPTIONS),
    "rotated.jpg": create_exif_rotated_image_writer(**BEST_JPEG_OPTIONS),
    "rotated.png": create_exif_rotated_image_writer(),
    "rotated.tif": create_exif_rotated_image_writer(),
    "rotated.webp": create_exif_rotated_image_writer(lossless=True),
    **{
        f"gray{bits}{suffix}": create_grayscale_image_writer(bits)
        for bits in (8, 12, 14, 16)
        for suffix in (".png", ".tif")
    },
    "gray floats.tif": lambda path: Image.fromarray(GRAY_IMAGE / np.float32(8) + 290).save(path),
    "gray integers.tif": lambda path: Image.fromarray(GRAY_IMAGE.astype(np.int32) << 12).save(path),
    "gray in three channels.png": write_16_bit_three_channel_gray_image,
    "gray in three channels.tif": write_16_bit_three_channel_gray_image,
}
CORRUPTIONS = {
    "cut off": lambda data: data[: len(data) * 3 // 4],
    "empty": lambda data: b"",
    "html": lambda data: b"<html>",
}


def get_expected_pixels(file_name):
    return np.dstack([GRAY_IMAGE] * 3) if file_name.startswith("gray") else COLOR_IMAGE


@pytest.fixture(scope="module")
def embedder(stored_model):
    """The tiny stored model, since these tests do not depend on accuracy."""
    return Embedder(stored_model, threads=1)


@pytest.mark.parametrize("load_truncated", [False, True])
@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_image_formats_decode_to_expected_pixels(tmp_path, monkeypatch, name, load_truncated):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", load_truncated)
    IMAGE_WRITERS[name](path := tmp_path / name)
    tolerance = 4 if Image.open(path).format == "JPEG" else 0
    for crop in (path, Image.open(path)):
        np.testing.assert_allclose(preprocess_crop(crop, 64, 32).astype(int), get_expected_pixels(name), atol=tolerance)


def test_image_formats_give_expected_embedding(cli, stored_model, embedder, tmp_path):
    for name, write in IMAGE_WRITERS.items():
        write(tmp_path / name)
    cli("embed", stored_model, tmp_path, "--stills", "-o", tmp_path / "vectors.npz")
    stored = np.load(tmp_path / "vectors.npz")
    names = [os.path.relpath(path, tmp_path) for path in stored["paths"]]
    assert sorted(names) == sorted(IMAGE_WRITERS)
    expected = np.vstack([embedder.embed([[get_expected_pixels(name)]], color="rgb") for name in names])
    for actual in (stored["vectors"], embedder.embed([[tmp_path / name] for name in names])):
        assert compute_row_cosines(actual, expected).min() > 0.9999


def test_unpadded_frame_numbers_sort_numerically_and_system_files_are_ignored(
    cli, stored_model, embedder, crops, tmp_path
):
    (tmp_path / "__MACOSX").mkdir()
    for name in SYSTEM_FILES:
        (tmp_path / name).write_text("clutter")
    for number, crop in enumerate(crops[:12], 1):
        Image.fromarray(crop).save(tmp_path / f"{number}.png")
    cli("embed", stored_model, tmp_path, "-o", tmp_path / "vectors.npz")
    expected = embedder.embed([crops[:12]], color="rgb")
    np.testing.assert_allclose(np.load(tmp_path / "vectors.npz")["vectors"], expected, atol=1e-5)


def test_unicode_paths_and_system_files_do_not_change_scores(cli, stored_model, dataset_directory, tmp_path):
    for person in (dataset_directory / "test").iterdir():
        copy = shutil.copytree(person, tmp_path / "mes données" / "Test" / f"人 {person.name}")
        for name in SYSTEM_FILES[:3]:
            (copy / "day1" / name).write_text("clutter")
    shutil.copytree(dataset_directory / "test" / "person64", tmp_path / "__MACOSX")
    assert (
        cli("eval", stored_model, tmp_path, "--json").stdout
        == cli("eval", stored_model, dataset_directory, "--json").stdout
    )


def test_single_camera_dataset_is_scored_and_unmatched_queries_are_counted(
    cli, stored_model, dataset_directory, tmp_path
):
    for number, sequence_names in ((64, ["day1", "day2"]), (65, ["day1", "day2"]), (66, ["day1"])):
        for sequence_name in sequence_names:
            shutil.copytree(
                dataset_directory / "test" / f"person{number}" / sequence_name,
                tmp_path / f"test/{number}/door/{sequence_name}",
            )
    result = json.loads(cli("eval", stored_model, tmp_path, "--json").stdout)
    assert (result["queries"], result["skipped_queries"]) == (4, 1)
    assert "own sequence left out" in result["protocol"]


@pytest.mark.parametrize("load_truncated", [False, True])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", ["bad.jpg", "bad.png", "bad.bmp", "bad.webp", "bad.tif"])
def test_corrupt_image_error_includes_file_name(embedder, tmp_path, monkeypatch, name, corruption, load_truncated):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", load_truncated)
    Image.fromarray(COLOR_IMAGE).save(path := tmp_path / name)
    assert len(embedder.embed([[path]])) == 1
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    with pytest.raises(EdgeReidError, match=name):
        embedder.embed([[path]])


@pytest.mark.parametrize("image_format", ["JPEG", "MPO"])  # the second is a JPEG as many phones save it
def test_truncated_jpeg_padded_by_pillow_is_rejected(embedder, tmp_path, monkeypatch, image_format):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    image = Image.fromarray(COLOR_IMAGE)
    image.save(path := tmp_path / "bad.jpg", image_format, save_all=image_format == "MPO", append_images=[image])
    assert len(embedder.embed([[path]])) == 1
    first_image, _, _ = path.read_bytes().partition(b"\xff\xd9")
    path.write_bytes(first_image[:-50])
    with Image.open(path) as opened:
        opened.load()
        assert opened.format == image_format
        for crop in (path, opened):
            with pytest.raises(EdgeReidError, match="cut off"):
                embedder.embed([[crop]])


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_image_fails_every_command_without_output(cli, stored_model, dataset_directory, tmp_path, corruption):
    for person in ("person64", "person65"):
        shutil.copytree(dataset_directory / "test" / person, (data := tmp_path / "test") / person)
    corrupt_path = data / "person65" / "night" / "7.jpg"
    corrupt_path.write_bytes(CORRUPTIONS[corruption](corrupt_path.read_bytes()))
    for command in (
        ["embed", stored_model, data, "-o", tmp_path / "vectors.npz"],
        ["gallery", "add", tmp_path / "people.db", stored_model, "visitor", data],
        ["eval", stored_model, data],
        ["verify", stored_model, "--against", stored_model, "--data", data, "--report", tmp_path / "report.html"],
    ):
        (line,) = cli(*command, expect=2).stderr.splitlines()
        assert str(corrupt_path) in line
    assert list(tmp_path.iterdir()) == [data]


def test_pil_image_closed_before_load_is_rejected(embedder, tmp_path):
    Image.fromarray(COLOR_IMAGE).save(path := tmp_path / "crop.png")
    with Image.open(path) as unread, Image.open(path) as read:
        read.load()
    assert len(embedder.embed([[read]])) == 1
    with pytest.raises(EdgeReidError, match="closed before"):
        embedder.embed([[unread]])


def test_float_image_with_nan_is_rejected(embedder, tmp_path):
    Image.fromarray(np.where(GRAY_IMAGE > 9, GRAY_IMAGE, np.nan).astype(np.float32)).save(
        path := tmp_path / "holes.tif"
    )
    with pytest.raises(EdgeReidError, match=r"holes\.tif.*NaN"):
        embedder.embed([[path]])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_plan_record_with_bom_and_crlf_is_readable(cli, stored_model, tmp_path, encoding):
    record = get_plan_record_path(plan := write_fake_plan(stored_model, tmp_path))
    expected = cli("info", plan, "--json").stdout
    record.write_text(record.read_text("utf-8"), encoding, newline="\r\n")
    assert cli("info", plan, "--json").stdout == expected


def test_unicode_names_print_to_cp1252_pipe(cli, stored_model, dataset_directory, tmp_path):
    cli(
        "gallery", "add", tmp_path / "people.db", stored_model, "é 人", dataset_directory / "test" / "person64" / "day1"
    )
    command = [sys.executable, "-m", "edgereid", "gallery", "list", tmp_path / "people.db"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert r"é \u4eba" in output.decode("cp1252")
