"""Real RTSP and MQTT servers on loopback, their clients, and a running `edgereid watch`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest

USER, PASSWORD = "viewer4711", "hunter2-x9"
LOGIN = f"{USER}:{PASSWORD}"


def wait_until(predicate, timeout=120):
    """Polls `predicate` and returns its first truthy result. The timeout only ends a test that would hang."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"{predicate} was still false after {timeout} s"
        time.sleep(0.05)
    return result


def find_program(name):
    """Returns a program's path, or skips the test. Debian keeps mosquitto in /usr/sbin."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin") or pytest.skip(f"needs the {name} program")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        return probe_socket.getsockname()[1]


def kill_process(process):
    process.kill()
    process.wait()


class LoopbackServer:
    """A server program that can be killed, and restarted on the same port."""

    def __init__(self, command, directory, port):
        self._command, self._directory, self.port = command, directory, port
        self.start()

    def start(self):
        log_path = self._directory / f"server-{self.port}.log"
        with log_path.open("ab") as log:
            self.process = subprocess.Popen(self._command, cwd=self._directory, stdout=log, stderr=log)

        def is_listening():
            assert self.process.poll() is None, log_path.read_text()
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", self.port)):
                return True

        wait_until(is_listening)

    def close(self):
        kill_process(self.process)


class RtspServer(LoopbackServer):
    """mediamtx, which requires LOGIN."""

    def __init__(self, directory):
        port, self._publishers = find_free_port(), []
        settings = {
            **dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False),
            "rtspAddress": f"127.0.0.1:{port}",
            "rtspTransports": ["tcp"],
            "readTimeout": "120s",
            "authInternalUsers": [
                {"user": USER, "pass": PASSWORD, "permissions": [{"action": "publish"}, {"action": "read"}]}
            ],
            "paths": {"all_others": {}},
        }
        (config_path := directory / f"mediamtx-{port}.yml").write_text(json.dumps(settings))  # JSON is YAML
        super().__init__([find_program("mediamtx"), config_path], directory, port)

    def get_url(self, name, login=LOGIN):
        return f"rtsp://{login}@127.0.0.1:{self.port}/{name}"

    def publish_video(self, name, path):
        """Streams an H.264 file in real time, in a loop, and returns the ffmpeg process once the stream is readable."""
        log_path, ready_text = self._directory / f"server-{self.port}.log", f"is publishing to path '{name}'"
        previous_count = log_path.read_text().count(ready_text)
        command = [find_program("ffmpeg"), "-nostdin", "-v", "quiet", "-re", "-stream_loop", "-1", "-i", path]
        command += ["-c", "copy", "-f", "rtsp", "-rtsp_transport", "tcp", self.get_url(name)]
        self._publishers.append(subprocess.Popen(command))
        wait_until(lambda: log_path.read_text().count(ready_text) > previous_count)
        return self._publishers[-1]

    def close(self):
        super().close()
        for process in self._publishers:
            kill_process(process)


class MqttBroker(LoopbackServer):
    """mosquitto, which requires LOGIN. It saves each change to disk, so a subscription survives SIGKILL."""

    def __init__(self, directory, tls_files=()):
        pytest.importorskip("paho.mqtt", reason="needs the mqtt extra")
        port, password_path = find_free_port(), directory / "passwords"
        subprocess.run([find_program("mosquitto_passwd"), "-b", "-c", password_path, USER, PASSWORD], check=True)
        lines = [f"listener {port} 127.0.0.1", f"password_file {password_path}"]
        lines += ["persistence true", "autosave_on_changes true", "autosave_interval 1"]
        lines += [f"{key} {path}" for key, path in zip(("certfile", "keyfile"), tls_files, strict=False)]
        lines += ["user root"] if os.geteuid() == 0 else []  # another user could not read the test's directory
        (config_path := directory / "mosquitto.conf").write_text("\n".join(lines) + "\n")
        super().__init__([find_program("mosquitto"), "-c", config_path], directory, port)


class MqttSubscriber:
    """Collects every message of a broker, in a persistent session."""

    def __init__(self, broker):
        from paho.mqtt.client import CallbackAPIVersion, Client

        self._messages, subscriptions = [], []
        self._client = client = Client(CallbackAPIVersion.VERSION2, "subscriber", clean_session=False)
        client.username_pw_set(USER, PASSWORD)
        client.reconnect_delay_set(1, 1)
        client.on_connect = lambda *_: client.subscribe("#", qos=1)
        client.on_subscribe = lambda *_: subscriptions.append(True)
        client.on_message = lambda _client, _userdata, message: self._messages.append(message)
        client.connect("127.0.0.1", broker.port)
        client.loop_start()
        wait_until(lambda: subscriptions)

    def get_payloads(self, topic):
        return [message.payload.decode() for message in self._messages if message.topic == topic]

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()


class WatchProcess:
    """`edgereid watch`, with its output in files beside the configuration."""

    def __init__(self, config_path, environment=(), prelude=""):
        self._stdout_path, self._stderr_path = config_path.with_suffix(".out"), config_path.with_suffix(".err")
        code = f"{prelude}\nfrom edgereid.__main__ import run\nrun()"
        with self._stdout_path.open("wb") as stdout, self._stderr_path.open("wb") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-c", code, "watch", config_path],
                stdout=stdout,
                stderr=stderr,
                env=os.environ | dict(environment),
            )

    def read_event_lines(self):
        return self._stdout_path.read_text().split("\n")[:-1]

    def read_log(self):
        return self._stderr_path.read_text()

    def wait_until(self, predicate):
        """Waits for `predicate`, and fails with the log if the process exits or the wait times out."""
        try:
            wait_until(lambda: predicate() or self.process.poll() is not None)
        finally:
            assert predicate(), self.read_log()

    def wait_for_log(self, text, count=1):
        self.wait_until(lambda: self.read_log().count(text) >= count)

    def close(self):
        kill_process(self.process)
