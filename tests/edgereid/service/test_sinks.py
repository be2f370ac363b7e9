"""Event serialization, and publication to a real mosquitto on loopback."""

import dataclasses
import json
import logging
import subprocess
from contextlib import closing

import numpy as np
import pytest
from support.stream_servers import LOGIN, PASSWORD, MqttBroker, MqttSubscriber, find_program, wait_until

from edgereid import Event, Person
from edgereid.service import sinks
from edgereid.service.config import MqttConfig
from edgereid.service.sinks import MqttSink, serialize_event


@pytest.fixture
def log(caplog, monkeypatch):
    """Captures the service's log, which the CLI of an earlier test may have detached from the root logger."""
    monkeypatch.setattr(sinks.log, "handlers", [caplog.handler])
    monkeypatch.setattr(sinks.log, "propagate", False)
    caplog.set_level(logging.INFO, sinks.log.name)
    return caplog


@pytest.fixture
def broker(tmp_path):
    with closing(MqttBroker(tmp_path)) as broker:
        yield broker


def test_event_is_one_line_with_every_field():
    event = Event("return", np.float64(12.5), "door", np.int64(3), Person(7, "Zoë\n", True))
    payload = serialize_event(event)
    assert b"\n" not in payload
    assert json.loads(payload) == dataclasses.asdict(event)


@pytest.mark.slow
def test_outage_queues_events_in_order_up_to_limit(broker, log, monkeypatch):
    monkeypatch.setattr(sinks, "_MAX_QUEUED_MESSAGES", 100)
    MqttSubscriber(broker).close()  # leaves its session on the broker
    broker.process.terminate()
    broker.process.wait()
    with closing(MqttSink(MqttConfig(f"mqtt://{LOGIN}@127.0.0.1:{broker.port}", "site/a"))) as sink:
        for index in range(103):
            sink.publish(b"%d" % index)
        wait_until(lambda: "Connection refused" in log.text)
        broker.start()
        wait_until(lambda: "MQTT: connected" in log.text)
    with closing(MqttSubscriber(broker)) as subscriber:
        wait_until(lambda: "offline" in subscriber.get_payloads("site/a/status"))
        assert subscriber.get_payloads("site/a/events") == [str(index) for index in range(100)]
    assert "undelivered messages: 3." in log.text


def test_refused_login_is_logged_without_credentials(broker, log):
    with closing(MqttSink(MqttConfig(f"mqtt://{LOGIN}-wrong@127.0.0.1:{broker.port}"))):
        wait_until(lambda: "The broker refused the connection: Not authorized" in log.text)
    assert PASSWORD not in log.text


@pytest.mark.slow
def test_tls_verifies_broker_and_login_is_percent_decoded(tmp_path, log):
    certificate, key = tmp_path / "broker.crt", tmp_path / "broker.key"
    command = [find_program("openssl"), "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "group:P-256"]
    command += ["-subj", "/CN=broker", "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    with closing(MqttBroker(tmp_path, (certificate, key))) as broker:
        url = f"mqtts://{LOGIN.replace('-', '%2D')}@127.0.0.1:{broker.port}"
        with closing(MqttSink(MqttConfig(url))):
            wait_until(lambda: "certificate cannot be verified" in log.text)
        assert "MQTT: connected" not in log.text
        with closing(MqttSink(MqttConfig(url, ca_file=str(certificate)))):
            wait_until(lambda: "MQTT: connected" in log.text)
