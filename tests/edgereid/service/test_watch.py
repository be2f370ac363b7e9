"""`edgereid watch` as a process, on real footage that mediamtx streams, with a real mosquitto. Both are on loopback."""

import json
import signal
import socket
import sys
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil
import pytest
from support.stream_servers import (
    LOGIN,
    PASSWORD,
    USER,
    MqttBroker,
    MqttSubscriber,
    RtspServer,
    WatchProcess,
    wait_until,
)
from support.videos import run_ffmpeg

from edgereid import Gallery, export
from edgereid.models import catalog

# The start, duration and filter of clips from one-by-one.mp4, whose first seconds show the empty room. Two people take
# turns on opposite sides of the door camera, one in gray and one in black. The second is also in the hall.
CLIPS_BY_CAMERA = {
    "door": [(9, 5, "null"), (0, 3, "null"), (26, 5, "hflip"), (0, 3, "hflip")],
    "hall": [(34, 5, "null"), (0, 4, "null")],
}
# The people stand still, and a box that never moves creates no identity, so the crop pans.
COMMON_FILTER = "fps=4,scale=384:216,crop=288:216:12*t:0"
PERSON_COUNT_BY_CAMERA = {"door": 2, "hall": 1}
WITHOUT_TORCH_OR_ONNX = "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'onnx_ir']))"


@pytest.fixture(scope="module")
def files(get_real_data, tmp_path_factory):
    directory, models = tmp_path_factory.mktemp("watch"), get_real_data("models")
    source = get_real_data("videos") / "one-by-one.mp4"
    videos = {name: directory / f"{name}.mp4" for name in CLIPS_BY_CAMERA}
    for name, clips in CLIPS_BY_CAMERA.items():
        inputs = [item for start, duration, _ in clips for item in ("-ss", start, "-t", duration, "-i", source)]
        graph = "".join(f"[{index}:v]{COMMON_FILTER},{clip[2]}[c{index}];" for index, clip in enumerate(clips))
        graph += "".join(f"[c{index}]" for index in range(len(clips))) + f"concat={len(clips)}"
        run_ffmpeg(*inputs, "-filter_complex", graph, "-an", "-r", 4, "-g", 4, "-bf", 0, videos[name])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(catalog, "user_cache_path", lambda *_, **__: models)
        model = export("intel-0287", directory / "model.onnx", target="cpu").path
    source = models / "yolox_nano_416x416.onnx"
    detector = export(source, directory / "detector.onnx", task="detection", target="cpu", frame_size=(216, 288)).path
    return SimpleNamespace(model=model, detector=detector, videos=videos)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def get_ids_by_camera(event_lines):
    """Returns the ids that arrived or returned at each camera."""
    events = [event for event in map(json.loads, event_lines) if event["kind"] not in ("departure", "merge")]
    return {
        name: {event["person"]["id"] for event in events if event["camera"] == name and event["person"]}
        for name in PERSON_COUNT_BY_CAMERA
    }


def count_people_by_camera(ids_by_camera):
    return {name: len(ids) for name, ids in ids_by_camera.items()}


@pytest.mark.slow
def test_watch_survives_server_restarts_and_finds_same_people_as_recognize(files, stack, cli, tmp_path):
    server = stack.enter_context(closing(RtspServer(tmp_path)))
    broker = stack.enter_context(closing(MqttBroker(tmp_path)))
    subscriber = stack.enter_context(closing(MqttSubscriber(broker)))
    silent_port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    (tmp_path / "site.toml").write_text(
        f"""
        model = "{files.model}"
        detector = "{files.detector}"
        gallery = "people.db"
        threads = 1
        timeout = 60
        log_interval = 2
        cameras.silent.url = "rtsp://${{LOGIN}}@127.0.0.1:{silent_port}/"
        cameras.refused.url = "{server.get_url("door", "${LOGIN}-wrong")}"
        cameras.door.url = "{server.get_url("door", "${LOGIN}")}"
        cameras.hall.url = "{server.get_url("hall", "${LOGIN}")}"
        mqtt.url = "mqtt://${{LOGIN}}@127.0.0.1:{broker.port}"
        """
    )

    def publish_videos():
        for name, path in files.videos.items():
            server.publish_video(name, path)

    def wait_for_every_person(first_event_index):
        def has_every_person():
            counts = count_people_by_camera(get_ids_by_camera(watch.read_event_lines()[first_event_index:]))
            return all(counts[name] >= count for name, count in PERSON_COUNT_BY_CAMERA.items())

        watch.wait_until(has_every_person)

    def has_delivered_every_event():  # QoS 1 may repeat a message
        return list(dict.fromkeys(subscriber.get_payloads("edgereid/events"))) == watch.read_event_lines()

    publish_videos()
    watch = stack.enter_context(closing(WatchProcess(tmp_path / "site.toml", {"LOGIN": LOGIN}, WITHOUT_TORCH_OR_ONNX)))
    wait_for_every_person(0)
    watch.wait_until(has_delivered_every_event)

    broker.close()
    watch.wait_for_log("MQTT: disconnected")
    event_count = len(watch.read_event_lines())
    watch.wait_until(lambda: len(watch.read_event_lines()) > event_count)
    broker.start()

    server.close()
    for name in files.videos:
        watch.wait_for_log(f"Camera {name}: disconnected, 0.0 fps")
    event_count = len(watch.read_event_lines())
    server.start()
    publish_videos()
    wait_for_every_person(event_count)
    watch.wait_for_log("MQTT: connected", count=2)
    watch.wait_for_log("Camera refused: disconnected. The server replied 401 Unauthorized.")

    decoders = psutil.Process(watch.process.pid).children()
    watch.process.terminate()
    assert watch.process.wait(60) == 0
    assert not any(decoder.is_running() for decoder in decoders)
    wait_until(lambda: subscriber.get_payloads("edgereid/status")[-1] == "offline" and has_delivered_every_event())
    last_kind_by_track = {
        (event["camera"], event["track"]): event["kind"]
        for event in map(json.loads, watch.read_event_lines())
        if event["kind"] not in ("merge", "reassignment")
    }
    assert set(last_kind_by_track.values()) == {"departure"}
    output = watch.read_log() + "".join(watch.read_event_lines())
    assert USER not in output
    assert PASSWORD not in output

    with Gallery(tmp_path / "people.db") as gallery:
        watched_ids = get_ids_by_camera(watch.read_event_lines())
        watched_ids = {name: set(map(gallery.resolve, ids)) for name, ids in watched_ids.items()}
    assert count_people_by_camera(watched_ids) == PERSON_COUNT_BY_CAMERA
    assert watched_ids["hall"] < watched_ids["door"]

    def recognize_ids_by_camera(*flags):
        arguments = files.model, *files.videos.values(), "--detector", files.detector, "-o", tmp_path / "people.csv"
        people = json.loads(cli("recognize", *arguments, "--json", "--threads", 1, *flags).stdout)["people"]
        return {name: {person["id"] for person in people if name in person["tracks"]} for name in files.videos}

    recognized_ids = recognize_ids_by_camera()
    assert count_people_by_camera(recognized_ids) == PERSON_COUNT_BY_CAMERA
    assert recognized_ids["hall"] < recognized_ids["door"]
    assert recognize_ids_by_camera("--gallery", tmp_path / "people.db") == watched_ids


@pytest.mark.slow
def test_cameras_alone_select_default_models_for_their_frame_size(files, stack, tmp_path):
    server = stack.enter_context(closing(RtspServer(tmp_path)))
    server.publish_video("hall", files.videos["hall"])
    (tmp_path / "site.toml").write_text(f'cameras.hall.url = "{server.get_url("hall")}"')
    fake_cache = f"""
import signal, edgereid.deploy.cached_exports as cache
cache.get_or_export_cached_model = {{"intel-0287": "{files.model}"}}.__getitem__
cache.get_or_export_cached_detector = lambda *key: {{("yolox-nano", (216, 288)): "{files.detector}"}}[key]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
"""
    watch = stack.enter_context(closing(WatchProcess(tmp_path / "site.toml", prelude=fake_cache)))
    watch.wait_until(watch.read_event_lines)
    watch.process.send_signal(signal.SIGINT)
    assert watch.process.wait(60) == 0
    assert json.loads(watch.read_event_lines()[-1])["kind"] == "departure"


@pytest.mark.slow
def test_sigterm_while_waiting_for_first_frame_exits_cleanly(stored_model, stack, tmp_path):
    port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    (tmp_path / "site.toml").write_text(f'model = "{stored_model}"\ncameras.door.url = "rtsp://127.0.0.1:{port}/"')
    watch = stack.enter_context(closing(WatchProcess(tmp_path / "site.toml")))
    watch.wait_until(psutil.Process(watch.process.pid).children)
    watch.process.terminate()
    assert watch.process.wait(60) == 0
    assert "Traceback" not in watch.read_log()


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ('model = "site.toml"', "Error: model: "),
        ('device = "npu"', "Error: model: Unknown device 'npu'"),
        ('gallery = "site.toml"', "Error: gallery: "),
        (f'gallery = "postgres:/{LOGIN}@127.0.0.1/people"', "Error: gallery: "),
        ('detector = "site.toml"', "Error: detector: "),
        ('mqtt.url = "mqtt://127.0.0.1:1"', 'Error: mqtt: paho is not installed. Run: pip install "edgereid[mqtt]"'),
    ],
)
def test_unusable_setting_is_refused_before_cameras_open(
    setting, expected_message, stored_model, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("edgereid.service.runner.CameraWorker", lambda *_: pytest.fail("a camera was opened"))
    monkeypatch.setitem(sys.modules, "paho.mqtt.client", None)
    model = "" if setting.startswith("model") else f'model = "{stored_model}"'
    (tmp_path / "site.toml").write_text(f'{model}\n{setting}\ncameras.door.url = "rtsp://127.0.0.1:1/"')
    output = cli("watch", tmp_path / "site.toml", expect=2).output
    assert output.startswith(expected_message)
    assert PASSWORD not in output
