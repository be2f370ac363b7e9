"""An untrusted checkpoint runs no code, allocates no more than its size justifies, and never loads partially."""

import zipfile

import msgspec
import pytest
import torch
from support.memory import limit_address_space_growth

from edgereid import EdgeReidError, Embedder
from edgereid.models.checkpoint import Checkpoint, write_checkpoint
from edgereid.models.hcstnet import HcstnetConfig
from edgereid.models.registry import AnyModelConfig, create_model

HUGE_MODEL_SETTINGS = {"rows": 64, "columns": 64, "temporal": "gru"}


@pytest.fixture(scope="module")
def small_checkpoint_path(tmp_path_factory):
    config = HcstnetConfig(backbone="osnet_x0_25", height=64, width=32, rows=2)
    path = tmp_path_factory.mktemp("checkpoint") / "small.pt"
    write_checkpoint(path, Checkpoint(model=config, weights=create_model(config).state_dict(), recipe={}))
    return path


class TouchFileOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def expand_scalar_to_huge_weights(stored, _):
    settings = stored["model"] | HUGE_MODEL_SETTINGS
    with torch.device("meta"):
        weights = create_model(msgspec.convert(settings, AnyModelConfig)).state_dict()
    expanded = {name: torch.zeros(()).expand(tensor.shape) for name, tensor in weights.items()}
    return stored | {"model": settings, "weights": expanded}


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda stored, _: stored["weights"], "not written by"),
        (lambda stored, _: stored | {"version": 3, "model": "new"}, "Upgrade edgereid"),
        (lambda stored, _: stored | {"model": stored["model"] | HUGE_MODEL_SETTINGS}, "do not match"),
        (expand_scalar_to_huge_weights, "more weights than it stores"),
        (lambda stored, _: stored | {"model": stored["model"] | {"height": 10**6}}, "corrupt"),
        (lambda stored, _: stored | {"model": stored["model"] | {"backbone": "hf-hub:x/y"}}, "corrupt"),
        (lambda stored, _: stored | {"weights": {}}, "do not match"),
        (lambda stored, directory: stored | {"recipe": TouchFileOnUnpickle(directory / "ran")}, "contains code"),
    ],
)
def test_invalid_checkpoint_is_rejected_without_running_code(cli, small_checkpoint_path, tmp_path, mutate, message):
    torch.save(mutate(torch.load(small_checkpoint_path), tmp_path), path := tmp_path / "a.pt")
    with limit_address_space_growth():
        with pytest.raises(EdgeReidError, match=message):
            Embedder(path)
        assert message in cli("export", path, "-o", tmp_path / "a.onnx", expect=2).stderr
    assert list(tmp_path.iterdir()) == [path]


def test_compressed_checkpoint_is_rejected(small_checkpoint_path, tmp_path):
    stored = torch.load(small_checkpoint_path)
    stored["weights"] = {name: torch.zeros_like(tensor) for name, tensor in stored["weights"].items()}
    torch.save(stored, uncompressed := tmp_path / "uncompressed.pt")
    with (
        zipfile.ZipFile(uncompressed) as source,
        zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as compressed,
    ):
        for name in source.namelist():
            compressed.writestr(name, source.read(name))
    with pytest.raises(EdgeReidError, match="not written by"):
        Embedder(tmp_path / "a.pt")


def test_missing_truncated_or_html_checkpoint_gives_one_line_error(cli, small_checkpoint_path, tmp_path):
    path = tmp_path / "a.pt"
    assert "no model file" in cli("info", path, expect=2).stderr
    for content in (small_checkpoint_path.read_bytes()[: 10**5], b"<html>", b""):
        path.write_bytes(content)
        (line,) = cli("info", path, expect=2).stderr.splitlines()
        assert "truncated, is in another format" in line
