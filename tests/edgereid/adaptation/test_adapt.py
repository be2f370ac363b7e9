"""The `adapt` command from end to end, on synthetic people and tiny models."""

import shlex

import numpy as np
import pytest
from PIL import Image
from support.models import write_shallow_osnet_checkpoint
from support.videos import write_two_camera_recordings

from edgereid import CheckError, Embedder, adapt
from edgereid.adaptation.self_check import SelfCheck
from edgereid.data.synthetic import render_synthetic_walk
from edgereid.models.checkpoint import read_checkpoint


def render_site_crops(person, camera, count):
    """Each camera has its own background and range of poses."""
    color, first_pose = {"door": ((150, 140, 120), 0), "hall": ((110, 125, 140), 4)}[camera]
    sprites = render_synthetic_walk(1000 + person)[first_pose : first_pose + count]
    return [
        np.array(Image.alpha_composite(Image.new("RGBA", sprite.size, color), sprite))[..., :3] for sprite in sprites
    ]


def write_site_crops(directory, person_count):
    for person in range(person_count):
        for camera in ("door", "hall"):
            (track_directory := directory / "person-0" / f"camera-{camera}" / f"track-{person}").mkdir(parents=True)
            for index, crop in enumerate(render_site_crops(person, camera, 3)):
                Image.fromarray(crop).save(track_directory / f"{50 * person + 50 * index:06}.jpg", quality=92)
    return directory


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    return write_site_crops(tmp_path_factory.mktemp("site"), 80)


@pytest.fixture
def source(tmp_path_factory, monkeypatch):
    frames = np.array([render_site_crops(person, "door", 1)[0][::2, ::2] for person in range(500, 532)])
    return write_shallow_osnet_checkpoint(tmp_path_factory.mktemp("source") / "osnet.pt", monkeypatch, frames)


def compute_unseen_mean_rank(model):
    """Queries the door's crops of 100 other people with the hall's."""
    door, hall = (
        Embedder(model).embed([render_site_crops(person, camera, 1) for person in range(200, 300)], color="rgb")
        for camera in ("door", "hall")
    )
    scores = hall @ door.T
    return (scores >= scores.diagonal()[:, None]).sum(axis=1).mean()


@pytest.mark.slow
def test_adapted_model_improves_on_unseen_people_and_printed_export_command_runs(
    cli, source, site_directory, tmp_path, monkeypatch
):
    # The self-check has its own tests. On so few tracks, its verdict would depend on the CPU's rounding.
    monkeypatch.setattr(SelfCheck, "is_improvement", True)
    (output := tmp_path / "my site.pt").write_text("earlier")
    printed = cli("adapt", site_directory, "--from", source, "-o", output).stdout
    assert compute_unseen_mean_rank(output) < 0.9 * compute_unseen_mean_rank(source)
    assert (tmp_path / "my site.1.pt").read_text() == "earlier"
    assert output.stat().st_mode & 0o077 == 0
    export, migrate = (shlex.split(line, comments=True)[1:] for line in printed.splitlines() if " edgereid " in line)
    cli(*export)
    manifest = Embedder(migrate[-1]).manifest
    assert manifest.model.startswith("hcstnet")
    assert manifest.stranger_distance == read_checkpoint(output).stranger_distance > 0


@pytest.mark.slow
def test_model_without_gain_is_declined_and_existing_output_is_kept(source, site_directory, tmp_path):
    (output := tmp_path / "site.pt").write_text("earlier")
    with pytest.raises(CheckError, match="no significant gain"):
        adapt([site_directory], output, start_from=source, steps=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_short_video_and_few_people_are_declined(cli, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_two_camera_recordings(tmp_path, [render_site_crops(person, "door", 1)[0] for person in range(12)])
    for arguments, reason in [
        (["door.mp4", "door.txt", "hall.mp4", "hall.txt"], "the longest recording lasts 10 s"),
        (["door.mp4", "door.txt", "--fps=1"], "people who are seen more than once"),
        ([write_site_crops(tmp_path / "found", 2)], "it has 4 tracks"),
    ]:
        assert reason in cli("adapt", *arguments, "--from", source, expect=1).stderr
    assert not list(tmp_path.glob("*.pt"))


def test_invalid_arguments_are_refused_with_cause(cli, stored_model, site_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments, reason in [
        (["--steps=0"], "--steps cannot be 0"),
        (["--fps=5"], "holds saved crops"),
        (["-o", "site.onnx"], "must be a .pt file"),
        (["--from", stored_model], "can be exported, but not trained"),
    ]:
        assert reason in cli("adapt", site_directory, *arguments, expect=2).stderr
