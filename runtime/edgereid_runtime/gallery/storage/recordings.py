"""Registers the recordings that a recognizer is about to process, so that a repeated run replaces the earlier one."""

from collections.abc import Collection
from typing import NamedTuple

from edgereid_runtime.gallery.storage.schema import build_insert_or_upsert_sql, format_sql_list
from edgereid_runtime.gallery.storage.store import Sql
from edgereid_runtime.gallery.storage.visit_schema import RECORDING_COLUMNS
from edgereid_runtime.gallery.storage.visit_writer import delete_tracklets, move_tracklets

_UPSERT_RECORDING = build_insert_or_upsert_sql("recordings", RECORDING_COLUMNS, RECORDING_COLUMNS.split(", ")[1:])


class RecordingRow(NamedTuple):
    """Identifies a video file by a hash below 2**63, and gives its camera and the Unix times of its frames."""

    id: int
    camera: str
    start_time: float
    end_time: float


def load_start_times(sql: Sql, recording_ids: Collection[int]) -> dict[int, float]:
    """Returns the start time of each of these recordings that is registered, by id."""
    return dict(sql.execute(f"SELECT id, start_time FROM recordings WHERE id IN {format_sql_list(recording_ids)}"))


def register_recording(sql: Sql, recording: RecordingRow) -> None:
    """Makes the tracklets that later start within `recording` belong to it, and deletes those of an earlier run.

    Archived counts cannot be subtracted. If they include the earlier run, its remaining tracklets are kept, at the new
    date, and the new tracklets are not counted.
    """
    rows = sql.execute("SELECT start_time, is_archived FROM recordings WHERE id = ?", [recording.id])
    [(previous_start_time, is_archived)] = list(rows) or [(recording.start_time, 0)]
    condition = f"recording = {recording.id}"
    delete_tracklets(sql, f"{condition} AND is_counted = 0" if is_archived else condition)
    move_tracklets(sql, condition, recording.camera, recording.start_time - previous_start_time)
    [(last_run,)] = sql.execute("SELECT coalesce(max(run), 0) FROM recordings")
    sql.execute(_UPSERT_RECORDING, [*recording, last_run + 1, 1 - is_archived, is_archived])
