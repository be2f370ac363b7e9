"""`gallery visits`, and `gallery report` as real headless Chromium renders it."""

import csv
import io
import json
import shutil
import sys
from contextlib import closing
from datetime import datetime

import numpy as np
import pytest
from support.browser import Browser
from support.visits import commit_mutations, create_people, use_time_zone

from edgereid import Embedder, Gallery
from edgereid_runtime.gallery.sync.mutations import PutVisit

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs time.tzset")
NINE = datetime.fromisoformat("2026-05-17T09:00+05:30").timestamp()
MARKUP_NAME, MARKUP_CAMERA = '=<img src="x" onerror="document.title = 1">', "<b>till</b>"
VISITS = [
    (1, "door", 0, 20),
    (1, MARKUP_CAMERA, 25, 125),
    (2, "door", 3590, 3630),
    (2, MARKUP_CAMERA, 3590, 3620),
    (3, "door", 3700, 3712),
    (3, MARKUP_CAMERA, 3720, 3728),
    (4, "door", 86400, 86407),
]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with closing(Browser(program)) as browser:
        yield browser


@pytest.fixture
def path(tmp_path, stored_model):
    """A gallery with `VISITS`, in which person 1 is named and has a crop."""
    path = tmp_path / "people.db"
    with use_time_zone("IST-5:30"):
        with Embedder(stored_model) as embedder, Gallery(path, embedder, keep_crops=True) as gallery:
            gallery.add(MARKUP_NAME, np.ones(embedder.manifest.embedding_width), [[np.zeros((384, 192, 3), np.uint8)]])
        create_people(path, [2, 3, 4])
        visits = [(person, key, camera, NINE + a, NINE + b) for key, (person, camera, a, b) in enumerate(VISITS)]
        commit_mutations(path, map(PutVisit._make, visits))
        yield path


def read_bars(browser, section):
    pairs = zip(browser.get_texts(f"#{section} .label"), browser.get_texts(f"#{section} b"), strict=True)
    return {label: int(count) for label, count in pairs if count != "0"}


def read_figures(browser):
    bars = [read_bars(browser, section) for section in ("hours", "dwell", "flow")]
    return [
        browser.get_texts("#totals dd"),
        *bars,
        browser.get_texts("#cameras tbody tr"),
        browser.get_texts("#days b"),
    ]


def test_visits_command_prints_local_times_as_table_csv_and_json(path, cli):
    table = cli("gallery", "visits", path, "--person", "id:2", "--camera", "door").stdout.splitlines()
    assert table[1:] == ["id:2  (unnamed)  door    2026-05-17 09:59:50+05:30  2026-05-17 10:00:30+05:30     40.0"]
    expected = {
        "person_id": 1,
        "name": MARKUP_NAME,
        "camera": "door",
        "start": "2026-05-17T09:00:00.000+05:30",
        "end": "2026-05-17T09:00:20.000+05:30",
        "duration": 20.0,
    }
    assert json.loads(cli("gallery", "visits", path, "--until", "2026-05-17T03:30:10Z", "--json").stdout) == [expected]
    rows = list(csv.DictReader(io.StringIO(cli("gallery", "visits", path, "--until", "2026-05-17", "--csv").stdout)))
    assert (len(rows), rows[0]) == (
        6,
        {key: str(value) for key, value in expected.items()} | {"name": f"'{MARKUP_NAME}"},
    )
    assert len(json.loads(cli("gallery", "visits", path, "--since", "2026-05-18", "--json").stdout)) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["visits", "--person", "2"], "write id:2"),
        (["visits", "--since", "noon"], "--since cannot be 'noon'"),
        (["visits", "--until", "9999-12-31"], "--until cannot be"),
        (["visits", "--since", "today", "--until", "2020-01-01"], "must not be after"),
        (["visits", "--csv", "--json"], "only one"),
        (["report", "--exclude", "nobody"], "no person named nobody"),
        (["report", "--since", "2026-05-17T09:00"], "--since cannot be"),
        (["report", "-o", "people.db"], "is not a visit report"),
    ],
)
def test_invalid_option_gives_one_message_and_writes_nothing(path, cli, monkeypatch, arguments, message):
    monkeypatch.chdir(path.parent)
    original = path.read_bytes()
    assert message in cli("gallery", arguments[0], path, *arguments[1:], expect=2).stderr
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], original)


@pytest.mark.parametrize("width", [1280, 360])
def test_report_shows_gallery_figures_offline_within_viewport(path, cli, browser, width):
    cli("gallery", "report", path, "-o", page := path.with_name("report.html"), "--until", "2026-05-17")
    browser.open_page(page, width)
    assert read_figures(browser) == [
        ["3", "1 min", "09:00\N{EN DASH}10:00", "6"],
        {"09:00": 2, "10:00": 2},
        {"20 s to 30 s": 1, "30 s to 1 min": 1, "2 min to 5 min": 1},
        {f"door → {MARKUP_CAMERA}": 2},
        [f"{MARKUP_CAMERA}\t3\t3\t46 s\t09:00", "door\t3\t3\t24 s\t09:00"],
        [],
    ]
    assert browser.get_texts(".profile b") == [MARKUP_NAME, "Person 2", "Person 3"]
    assert browser.get_texts(".profile span:last-child") == ["2 min in view", "40 s in view", "20 s in view"]
    bar_widths = (
        "[...document.querySelector('.person').querySelectorAll('i')].map(i => i.getBoundingClientRect().width)"
    )
    till_width, door_width = browser.evaluate_script(bar_widths)
    assert till_width / door_width == pytest.approx(100 / 20, rel=0.02)
    image_heights = "Promise.all([...document.images].map(i => i.decode().then(() => i.naturalHeight)))"
    assert browser.evaluate_script(image_heights) == [96]
    assert browser.evaluate_script("document.documentElement.scrollWidth") <= width
    assert [url for url in browser.requested_urls if not url.startswith("data:")] == [page.as_uri()]
    assert page.stat().st_mode & 0o777 == 0o600


def test_report_keeps_figures_and_drops_timelines_of_erased_people(path, cli, browser):
    cli("gallery", "report", path, "-o", page := path.with_name("report.html"))
    browser.open_page(page, 1280)
    expected = read_figures(browser)
    assert expected[-1] == ["3", "1"]
    for person in (MARKUP_NAME, "id:2", "id:4"):
        cli("gallery", "remove", path, person)
    cli("gallery", "report", path, "-o", page)
    browser.open_page(page, 1280)
    assert (read_figures(browser), browser.get_texts(".profile b")) == (expected, ["Person 3"])


def test_report_omits_excluded_people_from_counts_and_timelines(path, cli, browser):
    page = path.with_name("report.html")
    cli("gallery", "report", path, "-o", page, "--exclude", MARKUP_NAME, "--exclude", "id:4")
    browser.open_page(page, 1280)
    assert read_bars(browser, "hours") == {"09:00": 1, "10:00": 2}
    assert browser.get_texts(".profile b") == ["Person 2", "Person 3"]
    cli("gallery", "report", path, "-o", page, "--since", "2026-06-01")
    browser.open_page(page, 1280)
    assert browser.get_texts("h2") == ["No visits were counted in this period."]


@pytest.mark.parametrize(("max_crops", "image_count"), [(1, 0), (2, 1)])
def test_report_limits_crops_to_first_timelines(path, cli, monkeypatch, max_crops, image_count):
    monkeypatch.setattr("edgereid.reports.timelines.MAX_PAGE_CROPS", max_crops)
    cli("gallery", "report", path, "-o", page := path.with_name("report.html"))
    assert page.read_text("utf-8").count("<img") == image_count  # the only crop is in the second timeline


def test_report_omits_timelines_of_earlier_days_above_limit(path, cli, monkeypatch):
    monkeypatch.setattr("edgereid.reports.visit_report._MAX_TIMELINES", 2)
    cli("gallery", "report", path, "-o", page := path.with_name("report.html"))
    text = page.read_text("utf-8")
    assert (text.count('class="person"'), "Person 4" in text, "Earlier days are omitted" in text) == (1, True, True)
