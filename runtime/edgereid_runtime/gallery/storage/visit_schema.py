"""Defines the tables that schema version 4 adds: tracklets, visits, archived counts and processed recordings."""

from edgereid_runtime.gallery.counts import CountKey
from edgereid_runtime.gallery.visits import VisitRow

LONG_VISIT_S = 600
IS_LONG_VISIT = f"end_time - start_time > {LONG_VISIT_S}"
_INTERVAL_COLUMNS = "camera TEXT, start_time DOUBLE PRECISION, end_time DOUBLE PRECISION"
_VISIT_COLUMNS = f"person {{integer}}, {_INTERVAL_COLUMNS}, utc_offset {{integer}}, is_counted {{integer}}"
TABLES = {
    # `id` is the recognizer's key. `recording` is NULL for a live camera.
    "tracklets": f"id {{integer}} PRIMARY KEY, {_VISIT_COLUMNS}, recording {{integer}}",
    # Derived from `tracklets`, in the same transaction.
    "visits": f"{_VISIT_COLUMNS}, PRIMARY KEY (person, camera, end_time)",
    # The counts of deleted people only.
    "counts": """day {integer}, metric TEXT, camera TEXT, next_camera TEXT, bin {integer}, total {integer},
        PRIMARY KEY (day, metric, camera, next_camera, bin)""",
    # `run` orders the rows by their latest run, whose tracklets get `is_counted`. `is_archived` means that `counts`
    # includes one of its visits.
    "recordings": f"""id {{integer}} PRIMARY KEY, {_INTERVAL_COLUMNS}, run {{integer}}, is_counted {{integer}},
        is_archived {{integer}}""",
}
INDEXES = (
    "CREATE INDEX tracklets_by_person ON tracklets (person, camera, end_time)",
    "CREATE INDEX tracklets_by_recording ON tracklets (recording) WHERE recording IS NOT NULL",
    # A visit that overlaps a period starts at most LONG_VISIT_S before it, or is in the small index of long visits.
    "CREATE INDEX visits_by_start ON visits (start_time)",
    f"CREATE INDEX long_visits_by_end ON visits (end_time, start_time) WHERE {IS_LONG_VISIT}",
    "CREATE INDEX recordings_by_camera ON recordings (camera, end_time)",
)
VISIT_COLUMNS, COUNT_KEY_COLUMNS = ", ".join(VisitRow._fields), ", ".join(CountKey._fields)
TRACKLET_COLUMNS = f"id, {VISIT_COLUMNS}, recording"
RECORDING_COLUMNS = "id, camera, start_time, end_time, run, is_counted, is_archived"
