"""The configuration file of `watch`."""

import re
from pathlib import Path

import cv2
import pytest
from support.stream_servers import LOGIN, PASSWORD, USER

from edgereid.service.config import CameraTable, MqttConfig, WatchConfig, load_config
from edgereid_runtime.video.streams import StreamSource

URL = f"rtsp://{LOGIN}@127.0.0.1:1/door"
CAMERA = f'[cameras.door]\nurl = "{URL}"\n'
MQTT = f'{CAMERA}[mqtt]\nurl = "mqtt://{LOGIN}@127.0.0.1:1"\n'
MANUAL = (Path(__file__).parents[3] / "docs" / "cameras.md").read_text("utf-8")


def test_variables_are_expanded_and_paths_are_relative_to_file(tmp_path, monkeypatch):
    monkeypatch.setenv("DOOR_LOGIN", "admin:pa$${word}")
    (tmp_path / "model.onnx").touch()
    (tmp_path / "site.toml").write_text(
        'model = "model.onnx"\ngallery = "people.db"\n'
        '[cameras.door]\nurl = "RTSP://${DOOR_LOGIN}@127.0.0.1/$1"\n[cameras.desk]\nusb = "/dev/video0"\n'
    )
    config = load_config(tmp_path / "site.toml")
    assert (config.model, config.gallery) == (str(tmp_path / "model.onnx"), str(tmp_path / "people.db"))
    assert config.cameras == {
        "door": StreamSource("url", "rtsp://admin:pa$${word}@127.0.0.1/$1"),
        "desk": StreamSource("usb", "/dev/video0"),
    }


def test_gallery_url_is_not_resolved_as_path(tmp_path):
    (tmp_path / "site.toml").write_text(f'gallery = "postgresql://127.0.0.1/people"\n{CAMERA}')
    assert load_config(tmp_path / "site.toml").gallery == "postgresql://127.0.0.1/people"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "cameras must have a table for each camera"),
        (f'[cameras]\nurl = "{URL}"', "cameras must have a table for each camera"),
        (f'[cameras]\ndoor = "{URL}"', "cameras.door must be a table"),
        (f"[cameras.door]\nurl = {URL}", "is not valid TOML: Invalid value (at line 2"),
        (f'[camera.door]\nurl = "{URL}"', "camera is not a setting. The nearest is cameras."),
        (f'[cameras.door]\nuri = "{URL}"', "cameras.door.uri is not a setting. The nearest is cameras.door.url."),
        (f'{CAMERA}password = "{PASSWORD}"', "cameras.door.password is not a setting"),
        (f'{CAMERA}gallery = "people.db"', "cameras.door.gallery is not a setting. gallery applies to all cameras"),
        (f'{CAMERA}usb = "/dev/video0"', "cameras.door must have exactly one of"),
        (f'[cameras.""]\nurl = "{URL}"', "cameras.'': A name must be"),
        (f'[cameras.door]\nurl = ["{URL}"]', "cameras.door.url is not valid: Expected `str`, got `array`."),
        (f'[cameras.door]\nurl = "{LOGIN}@127.0.0.1"', "cameras.door.url must start with one of: rtsp://"),
        (f'[cameras.door]\nurl = "rtsp://{LOGIN}/x@127.0.0.1"', "cameras.door.url is not a valid URL"),
        (f'[cameras.door]\nurl = "rtsp://{USER}:12#{PASSWORD}@127.0.0.1"', "cameras.door.url is not a valid URL"),
        (f'[cameras.door]\nurl = "rtsp://{LOGIN}"', "cameras.door.url is not a valid URL"),
        ('[cameras.door]\nurl = "rtsp://${UNSET_LOGIN}@127.0.0.1"', "cameras.door.url uses the environment variable"),
        (f'[cameras.door]\nusb = "{URL}"', "cameras.door.usb must be a device path"),
        (f'[cameras.door]\ngstreamer = "rtspsrc location={URL}"', "cameras.door.gstreamer must end in"),
        (f'[cameras.door]\ngstreamer = "rtspsrc location={URL} ! appsink"', "gstreamer needs an OpenCV built with"),
        (f"fps = 0\n{CAMERA}", "fps = 0 is not valid: Expected `float` >= 1.0."),
        (f"timeout = nan\n{CAMERA}", "timeout = nan is not valid"),
        (f"threads = 1.5\n{CAMERA}", "threads = 1.5 is not valid: Expected `int`, got `float`."),
        (f'forget_after = "1h"\n{CAMERA}', "The valid strings are: auto, never."),
        (f'backend = "torch"\n{CAMERA}', "backend is not valid"),
        (f'model = "absent.onnx"\n{CAMERA}', "model: there is no file at"),
        (f'model = "{URL}"\n{CAMERA}', "model: it cannot be a URL."),
        (f'detector = "intel-0287"\n{CAMERA}', "detector: there is no file at"),
        (f"{CAMERA}[mqtt]", "mqtt.url is required."),
        (f'{CAMERA}[mqtt]\nurl = "{URL}"', "mqtt.url must start with one of: mqtt://, mqtts://."),
        (f'{CAMERA}[mqtt]\nurl = "mqtt://127.0.0.1/{PASSWORD}"', "mqtt.url must end with the host or the port."),
        (f'{MQTT}topic = "site/#"', "mqtt.topic = 'site/#' must not"),
        (f'{MQTT}ca_file = "site.toml"', "mqtt.ca_file needs TLS."),
        (f'{MQTT.replace("mqtt://", "mqtts://")}ca_file = "site.toml"', "is not a readable certificate"),
    ],
    ids=lambda value: "" if "\n" in value else value[:40],
)
def test_invalid_setting_is_refused_by_key_without_credentials(text, expected_message, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(cv2.videoio_registry, "hasBackend", lambda _: False)
    monkeypatch.setattr("edgereid.cli.watch.run_service", lambda _: pytest.fail("the configuration was accepted"))
    (tmp_path / "site.toml").write_text(text)
    output = cli("watch", tmp_path / "site.toml", expect=2).output
    assert expected_message in output
    assert len(output.splitlines()) == 1
    assert USER not in output
    assert PASSWORD not in output


def test_manual_documents_every_setting():
    keys = [*WatchConfig.__struct_fields__, *CameraTable.__struct_fields__, *MqttConfig.__struct_fields__]
    assert [key for key in keys if not re.search(rf"[`.[]{key}[`.\]]", MANUAL)] == []


def test_manual_example_is_valid(tmp_path, monkeypatch):
    monkeypatch.setenv("DOOR_LOGIN", LOGIN)
    for name in ("model.plan", "detector.plan"):
        (tmp_path / name).touch()
    (tmp_path / "site.toml").write_text(re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1])
    assert list(load_config(tmp_path / "site.toml").cameras) == ["door"]
