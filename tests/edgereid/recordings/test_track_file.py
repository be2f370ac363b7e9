"""Parsing and validation of track files."""

import logging

import pytest

from edgereid import EdgeReidError
from edgereid.recordings import tables
from edgereid.recordings.track_file import read_track_file
from edgereid.recordings.ultralytics_labels import read_label_files

CLEAN = "1,7,10.5,20,30,60\n1,9,100,25,32,64.25\n3,7,12,21,30,60\n"
HEADER = "frame,id,left,top,width,height\n"


def build_track_text_with_extra_columns(*suffixes):
    return "".join(f"{line},{suffix}\n" for line, suffix in zip(CLEAN.splitlines(), suffixes * 3, strict=False))


FORMATS = {
    "commas": CLEAN,
    "commas and spaces": CLEAN.replace(",", ", "),
    "spaces": CLEAN.replace(",", " "),
    "aligned": "  1   7   10.5  20  30  60\n  1   9  100    25  32  64.25 \n  3\t 7   12    21  30  60",
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons with decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "header": HEADER + CLEAN,
    "title, header and blank rows": "Tracks, door\n\n" + HEADER + ",,,,,\n" + CLEAN + "\n\n",
    "numpy's header": "# " + (HEADER + CLEAN).replace(",", " ") + "# the end\n",
    "a header in another language": "Bild,Spur,links,oben,Breite,Höhe\n" + CLEAN,
    "pandas' unnamed columns": "0,1,2,3,4,5\n" + CLEAN,
    "pandas' index": "," + HEADER + "".join(f"{n},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "other order": "Track ID,class,Frame,x,y,w,h\n7,0,1,10.5,20,30,60\n9,1,1,100,25,32,64.25\n7,0,3,12,21,30,60",
    "corners": "frame,id,x1,y1,x2,y2\n1,7,10.5,20,40.5,80\n1,9,100,25,132,89.25\n3,7,12,21,42,81",
    "centers": "frame,id,cx,cy,w,h\n1,7,25.5,50,30,60\n1,9,116,57.125,32,64.25\n3,7,27,51,30,60",
    "supervision": "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id,class_name,frame_index\n"
    "10.5,20,40.5,80,0,0.9,7,person,1\n100,25,132,89.25,0,0.8,9,person,1\n5,5,9,9,0,0.2,,person,2\n"
    "12,21,42,81,0,0.9,7,person,3",
    "repeated id": CLEAN + "1,7,200,20,30,60\n",
    "floats": "1.0,7.0,10.5,20,30,60\n1e0,9.000e+00,100,25,32,64.25\n3.00,7,12,21,30,60",
    "unsorted": "".join(reversed(CLEAN.splitlines(keepends=True))),
    "confidences": build_track_text_with_extra_columns("0.9,-1,-1,-1", "0,-1,-1,-1", "1,-1,-1,-1"),
    "no confidences": build_track_text_with_extra_columns("0,-1,-1,-1"),
    "classes": build_track_text_with_extra_columns("0", "1"),
    "words": build_track_text_with_extra_columns("person,a,b"),
    "from 0": "0,7,10.5,20,30,60\n0,9,100,25,32,64.25\n2,7,12,21,30,60\n",
    "detections": CLEAN + "2,-1,5,5,30,60\n2,-1,50,5,30,60\n",
    "no area": CLEAN + "2,7,5,5,-1,60\n",
    "ground truth": build_track_text_with_extra_columns("1,1,0.8") + "2,11,5,5,30,60,0,7,1\n",
    "Windows": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(),
    "UTF-16": (HEADER + CLEAN).replace("\n", "\r\n").encode("utf-16"),
}


def parse_track_file(tmp_path, content):
    (tmp_path / "t.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_track_file(tmp_path / "t.txt")


@pytest.mark.parametrize("format_name", FORMATS)
def test_track_file_formats_parse_to_same_boxes(format_name, tmp_path):
    boxes = parse_track_file(tmp_path, FORMATS[format_name])
    assert (boxes.frames.tolist(), boxes.tracks.tolist()) == ([0, 0, 2], [7, 9, 7])
    assert boxes.corners.tolist() == [[10.5, 20, 40.5, 80], [100, 25, 132, 89.25], [12, 21, 42, 81]]
    assert boxes.first_frame == (format_name != "from 0")
    assert [boxes.get_frame_rows(frame) for frame in range(3)] == [slice(0, 2), slice(2, 2), slice(2, 3)]


def test_dropped_boxes_are_counted_in_log(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("edgereid"), "propagate", True)
    with caplog.at_level("INFO", "edgereid"):
        parse_track_file(tmp_path, FORMATS["ground truth"])
    assert "Dropped 1 of the 4 boxes" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no boxes"),
        (HEADER, "has no boxes"),
        (CLEAN + "\n4,7,12,21", "line 5: expected numbers"),
        (CLEAN + "4,seven,12,21,30,60", "line 4: expected numbers"),
        ("one,7,1,2,30,60\n" + CLEAN, "line 1: 'one' is not a frame"),
        (CLEAN + HEADER + CLEAN, "line 4: expected numbers"),
        (CLEAN + "4,7,nan,21,30,60", "line 4: .* not finite"),
        (CLEAN + "1e300,7,1,21,30,60", "line 4: .* too large"),
        (CLEAN + "4.5,7,12,21,30,60", "line 4: the frame must be an integer"),
        (CLEAN + "-1,7,12,21,30,60", "line 4: the frame must be an integer"),
        (CLEAN + "4,0.93,12,21,30,60", "line 4: the id must be an integer.* got 4, 0.93"),
        (CLEAN + CLEAN, "line 4: track 7 already has a box in frame 1, on line 1"),
        (CLEAN + "#N/A,7,12,21,30,60", "line 4: expected numbers"),
        ("".join(f"{n},1,5,5,30,60\n" for n in [*range(1, 200), 1, 2, 3]), "line 200: track 1 already has a box"),
        ("x_min,y_min,x_max,y_max,class_id,confidence,tracker_id\n1,2,3,4,0,0.9,7", "no column for frame"),
        ("id,time,x,y,w,h\n" + CLEAN, "line 1: the header does not identify"),
        ("1,-1,5,5,30,60\n2,-1,5,5,30,60", "no usable tracks: its boxes have the id -1"),
        ("".join(f"1,{track},5,5,30,60\n" for track in range(2049)), "line 2049: frame 1 has over 2048 boxes"),
        (b"RIFF\0\0\0\0AVI ", "is not text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_track_file_error_names_file_and_line(content, message, tmp_path):
    with pytest.raises(EdgeReidError, match=rf"t\.txt.*{message}"):
        parse_track_file(tmp_path, content)


def test_oversized_track_file_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_FILE_SIZE_MB", 1e-5)
    with pytest.raises(EdgeReidError, match="the limit for a track file"):
        parse_track_file(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CLEAN, [1, 1, 1]),
        (build_track_text_with_extra_columns("0.9", "0.25", "1"), [0.9, 0.25, 1]),
        (build_track_text_with_extra_columns("0.9,-1,-1,-1", "-1,-1,-1,-1", "nan,-1,-1,-1"), [0.9, 1, 1]),
        (build_track_text_with_extra_columns("0.5", "87.5"), [1, 1, 1]),
        (FORMATS["classes"], [1, 1, 1]),
        (FORMATS["no confidences"], [1, 1, 1]),
        (FORMATS["supervision"], [0.9, 0.8, 0.9]),
        ("score,frame,id,x,y,w,h\n0.3,2,7,1,1,30,60\n0.6,1,7,1,1,30,60\n", [0.6, 0.3]),
    ],
)
def test_scores_come_from_confidence_column_and_default_to_one(text, expected, tmp_path):
    (tmp_path / "tracks.txt").write_text(text)
    assert read_track_file(tmp_path / "tracks.txt").scores.tolist() == expected


@pytest.mark.parametrize(("confidence", "expected"), [("", 1), ("0.87 ", 0.87)])
def test_scores_come_from_ultralytics_confidence(confidence, expected, tmp_path):
    (tmp_path / "door_1.txt").write_text(f"0 0.5 0.5 0.1 0.5 {confidence}7\n")
    assert read_label_files(tmp_path, {1: tmp_path / "door_1.txt"}).scores.tolist() == [expected]
