"""Serializes events as JSON, and writes them to stdout or an MQTT broker."""

import logging
import ssl
import sys
import threading
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

import msgspec

from edgereid.service.camera_worker import MAX_BACKOFF_S, MIN_BACKOFF_S
from edgereid.service.config import MqttConfig

if TYPE_CHECKING:
    from paho.mqtt.reasoncodes import ReasonCode

    from edgereid import Event

log = logging.getLogger("edgereid.watch")

_MAX_QUEUED_MESSAGES = 10_000
_KEEPALIVE_S = 15
_FLUSH_TIMEOUT_S = 5.0


def serialize_event(event: "Event") -> bytes:
    """Returns all fields of an event as one line of UTF-8 JSON."""
    return msgspec.json.encode(event, enc_hook=lambda numpy_value: numpy_value.tolist())


def print_json_line(payload: bytes) -> None:
    """Writes a line to stdout, unbuffered."""
    sys.stdout.buffer.write(payload + b"\n")
    sys.stdout.buffer.flush()


class MqttSink:
    """Publishes to TOPIC/events at QoS 1, and keeps "online" or "offline" retained in TOPIC/status.

    A background thread connects and reconnects. During an outage, messages are queued in memory.
    """

    def __init__(self, config: MqttConfig) -> None:
        from paho.mqtt.client import Client
        from paho.mqtt.enums import CallbackAPIVersion

        self._events_topic, self._status_topic = f"{config.topic}/events", f"{config.topic}/status"
        self._condition = threading.Condition()
        self._unacknowledged_count = self._dropped_count = 0
        self._is_outage_logged = False
        url = urlsplit(config.url)
        self._client = client = Client(CallbackAPIVersion.VERSION2)
        if url.username:
            client.username_pw_set(unquote(url.username), url.password and unquote(url.password))
        if url.scheme == "mqtts":
            client.tls_set_context(ssl.create_default_context(cafile=config.ca_file))
        client.will_set(self._status_topic, "offline", qos=1, retain=True)
        client.reconnect_delay_set(MIN_BACKOFF_S, MAX_BACKOFF_S)
        client.on_connect, client.on_connect_fail = self._handle_connect, self._handle_connect_failure
        client.on_disconnect, client.on_publish = self._handle_disconnect, self._handle_acknowledgement
        client.connect_async(url.hostname or "", url.port or (8883 if url.scheme == "mqtts" else 1883), _KEEPALIVE_S)
        client.loop_start()

    def publish(self, payload: bytes) -> None:
        """Queues an event without blocking, or drops it if the queue is full."""
        if self._unacknowledged_count < _MAX_QUEUED_MESSAGES:
            self._enqueue_message(self._events_topic, payload)
            return
        if not self._dropped_count:
            log.warning(f"MQTT: {_MAX_QUEUED_MESSAGES:,} messages are queued, so further events go only to stdout.")
        self._dropped_count += 1

    def close(self) -> None:
        """Waits briefly for a connected broker to acknowledge the queue, and disconnects."""
        if self._client.is_connected():
            self._enqueue_message(self._status_topic, b"offline", retain=True)
            with self._condition:
                self._condition.wait_for(lambda: not self._unacknowledged_count, _FLUSH_TIMEOUT_S)
        self._is_outage_logged = True  # this disconnection is not an outage
        self._client.disconnect()
        self._client.loop_stop()
        if lost_count := self._unacknowledged_count + self._dropped_count:
            log.warning(f"MQTT: undelivered messages: {lost_count:,}. All events were written to stdout.")

    def _enqueue_message(self, topic: str, payload: bytes, retain: bool = False) -> None:
        with self._condition:
            self._unacknowledged_count += 1
        self._client.publish(topic, payload, qos=1, retain=retain)

    def _handle_acknowledgement(self, *_: Any) -> None:
        with self._condition:
            self._unacknowledged_count -= 1
            self._condition.notify()

    def _handle_connect(
        self, _client: Any, _userdata: Any, _flags: Any, reason: "ReasonCode", _properties: Any
    ) -> None:
        if reason.is_failure:
            self._log_outage(f"The broker refused the connection: {reason}")
            return
        log.info("MQTT: connected.")
        self._is_outage_logged = False
        self._enqueue_message(self._status_topic, b"online", retain=True)

    def _handle_connect_failure(self, *_: Any) -> None:
        error = sys.exc_info()[1]  # paho calls this from its `except OSError` block
        if isinstance(error, ssl.SSLCertVerificationError):
            self._log_outage(
                "The broker's certificate cannot be verified. Check the host in mqtt.url, and mqtt.ca_file"
            )
        else:
            self._log_outage(getattr(error, "strerror", None) or "The broker does not reply")

    def _handle_disconnect(self, *_: Any) -> None:
        self._log_outage("The connection was lost")

    def _log_outage(self, reason: str) -> None:
        if not self._is_outage_logged:
            log.warning(f"MQTT: disconnected. {reason}. Events are queued until it reconnects.")
        self._is_outage_logged = True
