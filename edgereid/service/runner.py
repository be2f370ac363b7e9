"""Opens the sinks, the models, the gallery and the cameras, and runs the recognizer until a signal arrives."""

import logging
import re
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager

from edgereid.deploy.cached_exports import get_or_export_cached_detector, get_or_export_cached_model
from edgereid.models.catalog import DETECTOR_CATALOG
from edgereid.service.camera_statistics import StatisticsLogger
from edgereid.service.camera_worker import CameraWorker
from edgereid.service.config import WatchConfig
from edgereid.service.frame_buffer import FrameBuffer
from edgereid.service.sinks import MqttSink, print_json_line, serialize_event
from edgereid_runtime.detection.detector import Detector
from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import CheckError, EdgeReidError
from edgereid_runtime.gallery.gallery import Gallery
from edgereid_runtime.recognition.recognizer import Recognizer
from edgereid_runtime.system.extras import translate_import_errors

log = logging.getLogger("edgereid.watch")

_POLL_INTERVAL_S = 0.2
_FRAME_SIZE_TIMEOUT_S = 5.0


def run_service(config: WatchConfig) -> None:
    """Runs until SIGTERM, SIGHUP or SIGINT, then ends all tracks and delivers their events."""
    with ExitStack() as stack:  # it closes the sinks last, since closing the recognizer emits events
        stop_handler = stack.enter_context(closing(_StopHandler()))
        sinks: list[Callable[[bytes], None]] = [print_json_line]
        if config.mqtt:
            with _attribute_errors_to("mqtt"):
                sinks.append(stack.enter_context(closing(MqttSink(config.mqtt))).publish)
        with _attribute_errors_to("model"):
            path = get_or_export_cached_model(config.model)
            embedder = Embedder(path, device=config.device, backend=config.backend, threads=config.threads)
            stack.enter_context(embedder).warm_up()
        with _attribute_errors_to("gallery"):
            gallery = stack.enter_context(Gallery(config.gallery, embedder, keep_crops=config.keep_crops))
        # A file is checked before any camera is opened. A published detector is exported to suit the frames.
        detector = None if config.detector in DETECTOR_CATALOG else stack.enter_context(_open_detector(config))
        buffer = FrameBuffer()
        workers = {
            name: stack.enter_context(closing(CameraWorker(name, source, config.fps, config.timeout, buffer)))
            for name, source in config.cameras.items()
        }
        detector = detector or stack.enter_context(_open_detector(config, _wait_for_frame_size(workers.values())))
        recognizer = Recognizer(
            embedder,
            gallery,
            detector=detector,
            detection_rate=None,  # the decoders already limit the rate
            on_event=lambda event: [sink(serialize_event(event)) for sink in sinks],
            budget=config.budget,
            forget_after=None if config.forget_after == "never" else config.forget_after,
        )
        stop_handler.is_deferred = True
        with recognizer:
            buffer.take_batch(0)  # these frames waited for the detector
            statistics = StatisticsLogger(workers, config.log_interval)
            while not stop_handler.received_signal:
                batch = buffer.take_batch(_POLL_INTERVAL_S)
                for name in batch.disconnected_cameras:
                    recognizer.camera(name).close()
                if batch.frames:
                    frames = {name: frame.pixels for name, frame in batch.frames.items()}
                    # Without `time`, frames would count as at least 1/30 s apart, which is wrong above 30 fps.
                    recognizer.process_frames(frames, color="bgr", time=time.time())
                statistics.record_batch(batch)
            log.info(f"Stopping on {stop_handler.received_signal.name}.")


def _open_detector(config: WatchConfig, frame_size: tuple[int, int] | None = None) -> Detector:
    with _attribute_errors_to("detector"):
        path = get_or_export_cached_detector(config.detector, frame_size)
        detector = Detector(path, device=config.device, backend=config.backend, threads=config.threads)
        detector.warm_up()
        return detector


def _wait_for_frame_size(workers: Collection[CameraWorker]) -> tuple[int, int] | None:
    """Returns the cameras' frame size, or None if their aspect ratios differ.

    It waits for one camera, and then briefly for those that are still connecting.
    """
    while not any(worker.frame_size for worker in workers):
        time.sleep(_POLL_INTERVAL_S)
    deadline = time.monotonic() + _FRAME_SIZE_TIMEOUT_S
    while any(worker.state == "connecting" for worker in workers) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_S)
    sizes = [worker.frame_size for worker in workers if worker.frame_size]
    return sizes[0] if len({height / width for height, width in sizes}) == 1 else None


class _StopHandler:
    """Handles SIGTERM, SIGHUP and SIGINT until `close`.

    During startup, the first signal raises SystemExit. Once `is_deferred` is set, a signal is only recorded, so that it
    interrupts neither a batch nor the shutdown.
    """

    def __init__(self) -> None:
        self.is_deferred = False
        self.received_signal: signal.Signals | None = None
        self._previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal)
            for signal_number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
            if signal.getsignal(signal_number) != signal.SIG_IGN  # as under nohup
        }

    def close(self) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, _: object) -> None:
        self.received_signal = signal.Signals(signal_number)
        if not self.is_deferred:
            self.is_deferred = True
            raise SystemExit(0)


@contextmanager
def _attribute_errors_to(key: str) -> Iterator[None]:
    """Prefixes an error with the setting's key, and unquotes its arguments, which the CLI would turn into flags."""
    try:
        with translate_import_errors():
            yield
    except EdgeReidError as error:
        message = re.sub(r"`([a-z_]+)=([^`]+)`", r"\1 = \2", str(error)).replace(" = ...", "")
        raise (CheckError if isinstance(error, CheckError) else EdgeReidError)(f"{key}: {message}") from error
