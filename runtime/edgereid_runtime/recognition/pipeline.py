"""Runs the stages of an update in order, for all cameras of one recognizer."""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack

from edgereid_runtime.embedding.embedder import Embedder
from edgereid_runtime.errors import EdgeReidError
from edgereid_runtime.gallery.storage.clock import get_uptime_seconds
from edgereid_runtime.gallery.sync.client import SyncClient
from edgereid_runtime.matching.dot_product import limit_blas_threads
from edgereid_runtime.recognition.assignment import Assigner, Assignment, Ttl
from edgereid_runtime.recognition.association import cluster_tracklets
from edgereid_runtime.recognition.calibration import (
    MIN_CROP_COUNT,
    add_genuine_samples,
    add_impostor_samples,
    add_within_track_samples,
)
from edgereid_runtime.recognition.config import RecognizerConfig
from edgereid_runtime.recognition.crop_encoder import CropEncoder, CropInput
from edgereid_runtime.recognition.crop_scheduler import CropRequest
from edgereid_runtime.recognition.event_queue import EventQueue
from edgereid_runtime.recognition.events import Event, Person
from edgereid_runtime.recognition.identity_cache import Identity, IdentityCache
from edgereid_runtime.recognition.reporting import Reporter
from edgereid_runtime.recognition.stream_clock import StreamClock
from edgereid_runtime.recognition.track import Track, TrackState
from edgereid_runtime.recognition.track_manager import TrackedFrame, TrackManager, UpdateTime
from edgereid_runtime.recognition.tracklet import Tracklet
from edgereid_runtime.recognition.tracklet_window import TrackletWindow

CAMERA_EXPIRY_INTERVAL = 64  # closed cameras
_MIN_INACTIVE_UPDATES = 100  # before a camera can time out, since recordings may be replayed at different speeds
_CAMERA_TIMEOUT_S = 3600
_EVICTION_INTERVAL_S = 1
_STATISTICS_INTERVAL_S = 30
_MAX_FINAL_CAMERAS = 256  # the score model's tables grow with the square of this


class Pipeline:
    """Holds a recognizer's stages. Any thread may call it: inference, commits and callbacks run outside its lock."""

    def __init__(
        self,
        client: SyncClient,
        embedder: Embedder,
        config: RecognizerConfig,
        on_event: Callable[[Event], object] | None,
        ttl: Ttl,
        budget: int | None,
    ) -> None:
        self._client, self._config, self._budget, self._window_length = client, config, budget, embedder.manifest.window
        self._lock, self._is_closed = threading.RLock(), False
        self._is_window_clustered = True
        self.encoder, self.cache = CropEncoder(embedder), IdentityCache(embedder.manifest, embedder.threads)
        self._window = TrackletWindow(config.clustering_window)
        self._assigner = Assigner(self.cache, self._window, client.allocate_id, ttl)
        self._reporter, self._events, self._stream_clock = Reporter(self.cache), EventQueue(on_event), StreamClock()
        self._managers: dict[str, TrackManager] = {}
        self._last_update_indices: dict[str, int] = {}
        self._statistics_times: dict[str, float] = {}
        self._time = UpdateTime(0, 0.0, None)
        self._next_eviction_uptime, self._closed_camera_count = 0.0, 0
        self._apply_gallery_changes()
        self.cache.expire_cameras(())

    def update(self, frames: Mapping[str, TrackedFrame], timestamp: float | None) -> list[list[Person | None]]:
        """Returns the person of each box of each camera."""
        with self._lock:
            self._check_open()
            requests = self._update_tracks(frames, timestamp)
            managers = {camera: self._managers[camera] for camera in frames}
            inputs = [self._build_crop_input(request.track, frames) for request, _ in requests]
            self._send_mutations()
            pending_ids = set(self._events.uncommitted_ids)
        features = self.encoder.encode_crops(inputs)
        is_committed = bool(pending_ids) and self._client.wait_until_durable()  # the commit ran during inference
        with self._lock:
            self._check_open()
            if is_committed:
                self._events.uncommitted_ids -= pending_ids
            for (request, is_identifiable), item, result in zip(requests, inputs, features, strict=True):
                manager = managers[request.track.tracklet.camera]
                manager.add_crop(request, item.crops, result, is_identifiable, self._client.keeps_crops)
            self._process_track_changes(managers.values())
            people = [self._get_people(manager, frames[camera]) for camera, manager in managers.items()]
            self._send_mutations()
            self._events.release_events()
        self._events.deliver_events()
        return people

    def resolve_id(self, identity_id: int) -> int:
        """Follows an id through merges. An unknown id is returned unchanged."""
        with self._lock:
            if not self._is_closed:
                self._apply_gallery_changes()
            identity = self.cache.get(identity_id)
        return identity.id if identity else identity_id

    def close_camera(self, camera: str) -> None:
        """Ends a camera's tracks, and delivers their events."""
        self._run_and_flush(lambda: self._close_cameras([camera]))

    def recluster(self) -> None:
        """Clusters all tracklets of the window, and delivers the events."""
        self._run_and_flush(self._cluster_window)

    def close(self, resources: ExitStack) -> None:
        """Ends all tracks, clusters the window, delivers the events and closes `resources`. It is idempotent."""
        with ExitStack() as stack:

            def finish_recognition() -> None:
                """Runs under the lock, and only once."""
                self._is_closed = True
                stack.push(resources)
                stack.callback(self.cache.close)
                self._close_cameras(list(self._managers))
                self._cluster_window()

            self._run_and_flush(finish_recognition, waits_for_callbacks=True)

    def _run_and_flush(self, action: Callable[[], None], waits_for_callbacks: bool = False) -> None:
        """Runs `action` under the lock, waits for the commit or an outage, and delivers all events."""
        with self._lock:
            if self._is_closed:
                return
            self._apply_gallery_changes()
            action()
            self._send_mutations()
            pending_ids = set(self._events.uncommitted_ids)
        self._client.flush(may_time_out=True)
        with self._lock:
            self._events.uncommitted_ids -= pending_ids
            self._events.release_events()
        self._events.deliver_all_events(waits_for_callbacks)

    def _check_open(self) -> None:
        if self._is_closed:
            raise EdgeReidError("This Recognizer is closed.")

    def _update_tracks(
        self, frames: Mapping[str, TrackedFrame], timestamp: float | None
    ) -> list[tuple[CropRequest, bool]]:
        """Updates the tracks and applies expiry. Returns the crops to embed, and whether each is identifiable."""
        stream_time = None if timestamp is None else self._stream_clock.advance(timestamp)
        now = self._time = UpdateTime(
            self._time.update_index + 1, time.time() if timestamp is None else timestamp, stream_time
        )
        self._apply_gallery_changes()
        requests = []
        for camera, frame in frames.items():
            if camera not in self._managers:
                callbacks = self._window.is_identified, self.cache.create_key
                self._managers[camera] = TrackManager(camera, self._config, self.cache.score_model, *callbacks)
            elif self._managers[camera].has_time_jump(now.timestamp):
                self._end_tracks(self._managers[camera])
            requests += self._managers[camera].update_tracks(frame, now)
            self._last_update_indices[camera] = now.update_index
        if now.update_index % (1 + len(self._managers) // _MIN_INACTIVE_UPDATES) == 0:  # so that it is amortized O(1)
            self._time_out_inactive_cameras()
        self._expire_identities()
        self._window.remove_old_tracklets(now.timestamp)
        selected: list[tuple[CropRequest, bool]] = []
        for request in sorted(requests, key=lambda request: request.priority):
            if len(selected) != self._budget and (track := request.track).state is not TrackState.ENDED:
                assert track.row is not None
                is_identifiable = self.encoder.is_identifiable(frames[track.tracklet.camera].crops, track.row)
                if is_identifiable or (
                    track.tracklet.crop_count
                    and (self._get_identity(track.tracklet) or track.state is TrackState.UNVERIFIED)
                ):
                    selected.append((request, is_identifiable))
        return selected

    def _build_crop_input(self, track: Track, frames: Mapping[str, TrackedFrame]) -> CropInput:
        assert track.row is not None
        return CropInput(frames[track.tracklet.camera].crops, track.row, track.get_past_tokens(self._window_length))

    def _process_track_changes(self, managers: Iterable[TrackManager]) -> None:
        """Calibrates on the tracklets that have changed, associates them, and reports the tracks that have ended."""
        all_changes = [manager.pop_changes() for manager in managers]
        discarded = {tracklet for changes in all_changes for tracklet in changes.discarded}
        self._window.remove_tracklets(discarded)
        updated = dict.fromkeys(tracklet for changes in all_changes for tracklet in changes.updated)
        tracklets = [tracklet for tracklet in updated if tracklet.crop_count and tracklet not in discarded]
        ended_tracks = [track for changes in all_changes for track in changes.ended_tracks]
        if tracklets:
            with limit_blas_threads():
                for tracklet in tracklets:
                    self._window.add_tracklet(tracklet)
                    self._calibrate_score_model(tracklet)
                self._associate_tracklets(tracklets, {track.tracklet for track in ended_tracks}, is_final=False)
        self._report_departures(ended_tracks)

    def _report_departures(self, tracks: list[Track]) -> None:
        for track in tracks:
            self._events.add_event(self._reporter.report_departure(track, self._get_identity(track.tracklet)))

    def _calibrate_score_model(self, tracklet: Tracklet) -> None:
        add_within_track_samples(self.cache.score_model, tracklet)
        if tracklet.is_ended:
            add_genuine_samples(self.cache, tracklet)
            if abs(tracklet.end_time - self._statistics_times.get(tracklet.camera, math.inf)) > _STATISTICS_INTERVAL_S:
                self._statistics_times[tracklet.camera] = tracklet.end_time
                self.cache.store_camera_statistics(tracklet.camera)
        elif any(appearance.crop_count == MIN_CROP_COUNT for appearance in tracklet.appearances.values()):
            add_impostor_samples(self.cache.score_model, tracklet, self._window.list_overlapping(tracklet))

    def _associate_tracklets(self, tracklets: list[Tracklet], departing: Collection[Tracklet], is_final: bool) -> None:
        self._is_window_clustered = is_final
        clusters = cluster_tracklets(tracklets, self._window, self.cache, self._config.match_threshold, is_final)
        for result in self._assigner.apply_clusters(clusters, () if is_final else tracklets):
            if not isinstance(result, Assignment):
                self._events.add_event(self._reporter.report_merge(result, self._time.timestamp))
                continue
            tracklet, manager = result.tracklet, self._managers.get(result.tracklet.camera)
            if result.is_new and result.identity:
                self._events.uncommitted_ids.add(result.identity.id)
            track = manager.tracks.get(tracklet.track_id) if manager else None
            is_current = tracklet in departing or (track is not None and track.tracklet is tracklet)
            if event := self._reporter.report_assignment(result, is_current):
                self._events.add_event(event)

    def _cluster_window(self) -> None:
        tracklets, cameras = [], set()
        for tracklet in reversed(self._window.identity_ids):
            cameras.add(tracklet.camera)
            if len(cameras) > _MAX_FINAL_CAMERAS:
                break
            tracklets.append(tracklet)
        if tracklets and not self._is_window_clustered:
            with limit_blas_threads():
                self._associate_tracklets(tracklets[::-1], (), is_final=True)

    def _get_identity(self, tracklet: Tracklet) -> Identity | None:
        return self.cache.get(self._window.identity_ids.get(tracklet))

    def _get_people(self, manager: TrackManager, frame: TrackedFrame) -> list[Person | None]:
        """Returns the person of each box. If two have one identity, the first gets it until they are clustered."""
        people: list[Person | None] = [None] * len(frame.track_ids)
        first_tracklets: dict[int, Tracklet] = {}
        for row, track in enumerate(map(manager.tracks.get, frame.track_ids)):
            if track and track.state is not TrackState.UNVERIFIED and (identity := self._get_identity(track.tracklet)):
                self._assigner.refresh_sighting(track.tracklet, identity)
                if (first := first_tracklets.setdefault(identity.id, track.tracklet)) is not track.tracklet:
                    manager.request_association({first, track.tracklet} - self._window.pinned)
                elif identity.id not in self._events.uncommitted_ids:
                    people[row] = self._reporter.build_person(track.tracklet, identity)
        return people

    def _apply_gallery_changes(self) -> None:
        """Applies what users and other devices have changed in the gallery."""
        self._send_mutations()  # a change set must follow the changes of an update that is in progress
        if not (changes := self._client.poll_changes()):
            return
        if changes.is_snapshot:  # it may be of another file, in which the tracks' ids are other people
            for manager in self._managers.values():
                manager.end_tracks()
                self._report_departures(manager.pop_changes().ended_tracks)
            self._window.remove_tracklets(list(self._window.identity_ids))
            self.cache.pending_mutations.clear()
        merges, deleted_ids = self._assigner.apply_gallery_changes(changes)
        for merge in merges:
            self._events.add_event(self._reporter.report_merge(merge, self._time.timestamp))
        self._purge_deleted_identities(deleted_ids)

    def _expire_identities(self) -> None:
        """Applies the two kinds of expiry that the gallery's own clock cannot: by timestamps, and during an outage."""
        expired_ids = self.cache.expire_by_stream_time(self._stream_clock.elapsed)
        if self._client.is_offline and get_uptime_seconds() >= self._next_eviction_uptime:
            self._next_eviction_uptime = get_uptime_seconds() + _EVICTION_INTERVAL_S
            expired_ids += self.cache.evict_by_uptime()
        self._purge_deleted_identities(expired_ids)

    def _purge_deleted_identities(self, identity_ids: list[int]) -> None:
        """Drops the tracklets and ends the tracks of deleted identities, so that nothing of them is stored again."""
        if not identity_ids:
            return
        erased = {tracklet for identity_id in identity_ids for tracklet in self._window.list_members(identity_id)}
        self._window.remove_tracklets(erased)

        def is_erased(track: Track) -> bool:
            """Returns whether the track has shown a deleted identity."""
            reported_id = self._reporter.get_reported_id(track.tracklet)
            return reported_id is not None and not self.cache.get(reported_id)

        for manager in self._managers.values():
            manager.discard_tracks(is_erased, erased)
        self._process_track_changes(self._managers.values())

    def _end_tracks(self, manager: TrackManager) -> None:
        manager.end_tracks()
        self._process_track_changes([manager])

    def _time_out_inactive_cameras(self) -> None:
        update_index, timestamp, _ = self._time
        for camera, last_index in list(self._last_update_indices.items()):
            if update_index - last_index > _MIN_INACTIVE_UPDATES:
                manager = self._managers[camera]
                if manager.tracks and manager.has_stalled(timestamp):
                    self._end_tracks(manager)
                elif not manager.tracks and abs(manager.get_idle_time_s(timestamp)) > _CAMERA_TIMEOUT_S:
                    self._close_cameras([camera])

    def _close_cameras(self, cameras: list[str]) -> None:
        for camera in filter(self._managers.__contains__, cameras):
            self._end_tracks(self._managers[camera])
            del self._managers[camera], self._last_update_indices[camera]
            if self._statistics_times.pop(camera, None) is not None:
                self.cache.store_camera_statistics(camera)
            self._closed_camera_count += 1
            if self._closed_camera_count % CAMERA_EXPIRY_INTERVAL == 0:
                self.cache.expire_cameras(self._managers)

    def _send_mutations(self) -> None:
        if self.cache.pending_mutations:
            mutations, self.cache.pending_mutations = self.cache.pending_mutations, []
            self._client.enqueue_mutations(mutations)
