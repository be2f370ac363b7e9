"""Third-party checkpoints reproduce the upstream embeddings, or are rejected with the cause."""

import functools
import zipfile

import numpy as np
import pytest
import torch
import torchvision
from support.memory import limit_address_space_growth
from support.seeded import compute_normalized_random_projection, generate_seeded_crop, generate_seeded_state_dict

from edgereid import EdgeReidError, Embedder
from edgereid.models.networks.registry import NETWORKS
from edgereid.models.torch_file import read_torch_file

# The sketch of the upstream embedding for the seeded weights and crop, at the default input size: torchreid 1.4,
# and fast-reid at its commit c9bc3ce or, for the 2020 variant, at its tag v0.1.1.
UPSTREAM_SKETCHES = {
    "osnet_x0_25": [0.13619, -0.08076, 0.08427, -0.12648, -0.1284, 0.41758],
    "osnet_x0_5": [-0.06078, -0.50311, -0.11584, -0.28883, -0.87078, 0.16316],
    "osnet_x0_75": [0.30209, -0.11905, 0.27773, 0.20922, -0.479, 0.50849],
    "osnet_x1_0": [0.53177, -0.35728, 0.67544, 0.18255, -0.33003, 0.31868],
    "osnet_ain_x0_25": [0.51257, -0.2522, 0.60849, 0.0507, -0.19543, 0.43917],
    "osnet_ain_x0_5": [-0.14768, -0.20508, 0.12857, -0.21674, -1.02935, 0.51723],
    "osnet_ain_x0_75": [0.55971, -0.02872, 0.4444, 0.27103, -0.5851, 0.27549],
    "osnet_ain_x1_0": [0.54815, -0.01487, 1.11578, 0.48867, -1.02952, 0.20135],
    "osnet_ibn_x1_0": [0.60698, -0.59461, 0.48314, 0.17265, -0.13283, 0.24307],
    "torchreid_resnet50": [0.18644, -0.11592, 0.88042, 0.71596, -0.06724, 0.00844],
    "torchreid_resnet50_fc512": [0.40743, -0.2939, 0.93132, 0.62605, -0.0895, -0.6773],
    "fastreid_bot": [0.60068, -0.14768, 1.43302, 0.6645, 0.17978, -1.04008],
    "fastreid_bot_ibn": [0.77387, -0.03076, 1.30037, 0.68925, 0.34411, -0.64256],
    "fastreid_sbs": [-0.07384, -0.25119, 0.5637, -0.15178, -0.20855, -0.56837],
    "fastreid_sbs_ibn_2020": [0.88232, -0.16479, 1.39931, 0.6535, 0.30549, -0.72932],
}
SMALL_NETWORK = "osnet_x0_25"


@functools.lru_cache(maxsize=2)
def get_seeded_weights(name):
    with torch.device("meta"):
        state = NETWORKS[name]().state_dict()
    return generate_seeded_state_dict(state)


def build_upstream_checkpoint(name):
    weights = get_seeded_weights(name)
    if not name.startswith("fastreid"):
        return weights | {"classifier.weight": torch.ones(751, 512), "classifier.bias": torch.ones(751)}
    if not name.endswith("2020"):
        return {"model": weights | {"heads.weight": torch.ones(751, 2048)}, "metric": np.float64(90)}
    early = {key.replace("bottleneck.0", "bnneck"): tensor for key, tensor in weights.items()}
    early["pixel_mean"] = torch.tensor([123.675, 116.28, 103.53]).view(1, 3, 1, 1)
    early["pixel_std"] = torch.tensor([58.395, 57.12, 57.375]).view(1, 3, 1, 1)
    return {"model": early | {"heads.classifier.weight": torch.ones(751, 2048)}}


def build_training_checkpoint():
    optimizer = torch.optim.Adam([weight := torch.ones(1, requires_grad=True)])
    weight.sum().backward()
    optimizer.step()
    return {
        "state_dict": {f"module.{key}": tensor for key, tensor in build_upstream_checkpoint(SMALL_NETWORK).items()},
        "rank1": np.float32(0.9),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [20, 40]).state_dict(),
        "rng_state": np.random.RandomState(0).get_state(),
    }


def assert_matches_upstream_embedding(path, name, tolerance=3e-5):
    with Embedder(path) as embedder:
        assert embedder.manifest.model == f"plain, {name}"
        (vector,) = embedder.embed(
            [[generate_seeded_crop(embedder.manifest.height, embedder.manifest.width)]], color="rgb"
        )
    np.testing.assert_allclose(
        compute_normalized_random_projection(vector), UPSTREAM_SKETCHES[name], atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("name", UPSTREAM_SKETCHES)
def test_network_is_identified_and_matches_upstream_embedding(tmp_path, name):
    torch.save(build_upstream_checkpoint(name), path := tmp_path / "a.pth")
    assert_matches_upstream_embedding(path, name)
    path.unlink()  # a ResNet is 100 MB


@pytest.mark.parametrize(("file", "zipped"), [("a.pt", True), ("A.PTH.TAR", False), ("model.pth.tar-60", False)])
def test_training_checkpoint_loads_in_zip_and_legacy_format(tmp_path, file, zipped):
    torch.save(build_training_checkpoint(), tmp_path / file, _use_new_zipfile_serialization=zipped)
    assert_matches_upstream_embedding(tmp_path / file, SMALL_NETWORK)


def test_checkpoint_from_python_2_and_numpy_1_loads(tmp_path):
    stored = build_training_checkpoint()
    stored["state_dict"] = {key: value for key, value in stored["state_dict"].items() if "num_batches" not in key}
    torch.save(stored | {"note": "abc"}, path := tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    content, text = path.read_bytes(), b"X\x03\x00\x00\x00abc"
    assert text in content
    # Python 2 wrote the bytes of a NumPy value as a string, which need not be UTF-8.
    path.write_bytes(content.replace(text, b"U\x03\xff\xfe\xfd").replace(b"numpy._core.", b"numpy.core."))
    assert_matches_upstream_embedding(path, SMALL_NETWORK)


def test_import_constructs_network_only_on_meta_device(tmp_path, monkeypatch):
    torch.save(get_seeded_weights(SMALL_NETWORK), tmp_path / "a.pth")
    create_network, devices = NETWORKS[SMALL_NETWORK], []
    monkeypatch.setitem(
        NETWORKS, SMALL_NETWORK, lambda: devices.append(torch.get_default_device().type) or create_network()
    )
    assert_matches_upstream_embedding(tmp_path / "a.pth", SMALL_NETWORK)
    assert set(devices) == {"meta"}


def test_fp16_weights_and_boxmot_img_size_are_loaded(tmp_path):
    fp16_weights = {key: tensor.half() for key, tensor in get_seeded_weights(SMALL_NETWORK).items()}
    torch.save({"state_dict": fp16_weights, "img_size": [256, 128], "preprocess": "resize"}, tmp_path / "a.pt")
    assert_matches_upstream_embedding(tmp_path / "a.pt", SMALL_NETWORK, tolerance=3e-3)
    torch.save({"state_dict": fp16_weights, "img_size": [384, 192]}, tmp_path / "a.pt")
    manifest = Embedder(tmp_path / "a.pt").manifest
    assert (manifest.height, manifest.width) == (384, 192)


def test_embedding_space_is_independent_of_checkpoint_wrapper_and_counters(tmp_path):
    counters = {key: tensor + 7 for key, tensor in get_seeded_weights(SMALL_NETWORK).items() if "num_batches" in key}
    # fast-reid's published files have this extra counter.
    torch.save(
        get_seeded_weights(SMALL_NETWORK) | counters | {"heads.bnneck.num_batches_tracked": torch.tensor(7)},
        tmp_path / "a.pt",
    )
    torch.save(build_training_checkpoint(), tmp_path / "b.pt")
    assert Embedder(tmp_path / "a.pt").manifest.space == Embedder(tmp_path / "b.pt").manifest.space


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMALL_NETWORK, "fastreid_sbs_ibn_2020"])
def test_exported_model_matches_upstream_embedding(cli, tmp_path, name):
    torch.save(build_upstream_checkpoint(name), tmp_path / "a.pth")
    cli("export", tmp_path / "a.pth", "--target=cpu", "-o", tmp_path / "a.onnx")
    assert_matches_upstream_embedding(tmp_path / "a.onnx", name)


def copy_weights_without_key(weights, removed_key):
    return {key: tensor for key, tensor in weights.items() if key != removed_key}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda w: copy_weights_without_key(w, "fc.1.running_var"),
            "closest to osnet_x0_25, but it lacks 'fc.1.running_var'. Supp",
        ),
        (lambda w: w | {"a": torch.ones(1), "b": torch.ones(1)}, "also has 'a'. That is one of 2 differences"),
        (lambda w: w | {"fc.0.bias": torch.ones(256)}, "'fc.0.bias' has the shape [256] and not [512]"),
        (lambda w: w | {"fc.0.bias": torch.ones(512).to_sparse()}, "not dense numeric tensors"),
        (lambda w: {"cls_token": torch.ones(1)}, "such as 'cls_token', match no supported network"),
        (lambda w: {"epoch": 3, "net": w}, "contains no state dict"),
        (lambda w: list(w.values()), "contains no state dict"),
        (lambda w: {"state_dict": w, "preprocess": "resize_pad"}, "letterboxed crops"),
        (lambda w: {"state_dict": w, "img_size": [10**6, 128]}, "img_size"),
        (lambda w: {"state_dict": w, "img_size": [250, 128]}, "multiples of 16"),
        (lambda w: {"model": w | {"pixel_mean": torch.full([1, 3, 1, 1], 127.5)}}, "is not ImageNet's"),
        (lambda w: {key: torch.zeros(()).expand(w[key].shape) for key in w}, "more weights than it stores"),
        (lambda w: {"model": torch.nn.Linear(1, 1)}, "contains code (torch.nn.modules.linear.Linear)"),
    ],
)
def test_mismatched_checkpoint_gives_one_line_error(cli, tmp_path, change, message):
    torch.save(
        change(get_seeded_weights(SMALL_NETWORK)), path := tmp_path / "a.pth", _use_new_zipfile_serialization=False
    )
    (line,) = cli("info", path, expect=2).stderr.splitlines()
    assert message in line


def test_imagenet_classifier_is_rejected_with_specific_error(tmp_path):
    with torch.device("meta"):
        state = torchvision.models.resnet50().state_dict()
    weights = {key: torch.zeros(tensor.shape, dtype=torch.int8) for key, tensor in state.items()}
    torch.save(weights, path := tmp_path / "a.pth")
    with pytest.raises(EdgeReidError, match="is an ImageNet classifier"):
        Embedder(path)
    path.unlink()


def test_torchscript_archive_is_rejected_with_specific_error(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:  # only the member names, since PyTorch no longer writes it
        for name in "data.pkl", "code/__torch__/torch/nn/modules/linear.py", "constants.pkl", "version":
            archive.writestr(f"a/{name}", "")
    with pytest.raises(EdgeReidError, match="is TorchScript"):
        Embedder(tmp_path / "a.pt")


def test_legacy_file_that_is_truncated_or_declares_gigabytes_is_rejected(tmp_path):
    torch.save({"a": torch.ones(70_000)}, path := tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    content, count = path.read_bytes(), b"J" + (70_000).to_bytes(4, "little")
    assert count in content
    for corrupt_content in (content[:-1], content.replace(count, b"J" + (2**30).to_bytes(4, "little"))):
        path.write_bytes(corrupt_content)
        with limit_address_space_growth(), pytest.raises(EdgeReidError, match="truncated"):
            Embedder(path)


@pytest.mark.parametrize(
    "name", ["_utils._validate_loaded_sparse_tensors", "_weights_only_unpickler.Unpickler", "TypedStorage"]
)
@pytest.mark.parametrize("change", ["removed", "new signature"])
def test_change_in_pytorch_private_api_is_not_reported_as_corrupt_file(tmp_path, monkeypatch, name, change):
    torch.save({"a": torch.ones(3)}, path := tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    if change == "removed":
        monkeypatch.delattr(f"torch.{name}")
    else:
        monkeypatch.setattr(f"torch.{name}", lambda *, new_parameter: None)
    with pytest.raises(EdgeReidError, match=r"does not work with PyTorch \d.*Upgrade edgereid"):
        read_torch_file(path)


def test_legacy_format_preserves_dtypes_and_views(tmp_path):
    grid = torch.arange(12.0).view(3, 4)
    tensors = [
        grid,
        grid.T,
        grid[1:, ::2],
        grid.half(),
        grid.bfloat16(),
        grid.long(),
        grid > 5,
        grid[0, 1],
        torch.ones(0),
    ]
    torch.save(tensors, path := tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_torch_file(path), tensors, rtol=0, atol=0)


def test_legacy_tensor_larger_than_its_storage_is_rejected(tmp_path):
    torch.save({"a": torch.ones(80_000)[:70_000]}, path := tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    content, size = path.read_bytes(), b"J" + (70_000).to_bytes(4, "little")
    assert size in content
    path.write_bytes(content.replace(size, b"J" + (90_000).to_bytes(4, "little")))
    with pytest.raises(EdgeReidError, match="not a readable checkpoint"):
        read_torch_file(path)


def test_application_safe_globals_are_ignored_and_restored(tmp_path):
    torch.save(build_training_checkpoint() | {"more": range(3)}, tmp_path / "a.pth")
    with torch.serialization.safe_globals([range]):
        before = set(torch.serialization.get_safe_globals())
        with pytest.raises(EdgeReidError, match="contains code"):
            Embedder(tmp_path / "a.pth")
        assert set(torch.serialization.get_safe_globals()) == before
