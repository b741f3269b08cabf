"""Profiles on the page: made-up ones, and those that release 0.1.0 wrote on a CPU."""

import csv
import json
import math
from dataclasses import asdict
from pathlib import Path

import pytest
from records import MARKUP, checked, gpu, run, saved

from gpuconform.report.html.profiles import read_profiles

RELEASED = Path(__file__).parents[1] / "golden" / "0.1.0" / "profiles"
ODD = MARKUP + r"$\undefined{$"
NO_TIME = {"projection": "", "m": 1, "k": 1, "n": 1, "median_us": {"auto-fp16": 0, "read-floor": 0}}


def profile(folder, values=(1.5, 0, None), **fields):
    panel = {"title": ODD, "note": ODD, "lines": [{"name": ODD, "values": values, "group": ODD}]}
    plot = {"title": ODD, "x_label": ODD, "ticks": ["1", "2", ODD], "panels": [panel], "note": ODD}
    exhibit = {"title": ODD, "statements": [{"heading": ODD, "text": ODD}], "plots": [plot]}
    exhibit["tables"] = [{"title": ODD, "headings": [ODD], "rows": [[ODD]] * 201}]
    document = {"format_version": 1, "device": asdict(gpu(model=ODD)), "stack": {ODD: ODD}, "exhibit": exhibit}
    (folder / "profile.json").write_text(json.dumps(document | fields))
    return f"--profile={folder}"


def test_the_plots_are_in_the_page_and_text_stays_text(report, tab, tmp_path):
    complaints = []
    tab.on("console", lambda message: complaints.append(message.text))
    assert report(*saved(tmp_path, [run([checked()])]), profile(tmp_path), "--profile=profile.json").exit_code == 0
    tab.goto((tmp_path / "report.html").as_uri())
    image = tab.locator("img")
    assert image.get_attribute("src").startswith("data:image/png")
    assert image.evaluate("image => image.naturalWidth") > 1000
    assert image.get_attribute("alt") == tab.locator("#profiles dd").text_content() == ODD
    assert set(tab.locator("#profiles summary, #profiles th, #profiles td").all_text_contents()) == {ODD}
    assert "1 further row left out" in tab.locator("#profiles").text_content()
    assert (tab.locator("#live, script").count(), complaints) == (0, [])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ({"values": [1, 2]}, "one value for each tick"),
        ({"values": [1, 2, -3]}, "lines > 0 > values > 2"),
        ({"values": [1, 2, math.nan]}, "lines > 0 > values > 2"),
        ({"exhibit": None}, "nothing for the page"),
        ({"exhibit": None, "rows": [{"m": 1}]}, "rows > 0 > projection"),
        ({"exhibit": None, "rows": [NO_TIME]}, "rows cannot be shown"),
        ({"format_version": 99}, "upgrade"),
    ],
)
def test_a_bad_profile_is_named_and_no_page_is_written(report, tmp_path, damage, words):
    result = report(*saved(tmp_path, [run([checked()])]), profile(tmp_path, **damage))
    assert (result.exit_code, "profile.json: " in result.output, words in result.output) == (4, True, True)
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("name", ["conv", "spiking", "vram"])
def test_a_released_section_is_read_whole(name):
    (read,) = read_profiles([RELEASED / name]).values()
    assert asdict(read.exhibit) == json.loads((RELEASED / name / "profile.json").read_bytes())["exhibit"] | {
        "tables": []
    }


@pytest.mark.parametrize(("name", "stems"), [("qgemm", ["qgemm"]), ("decode", ["tokens", "switches"])])
def test_a_released_profile_without_a_section_gives_the_tables_of_its_day(name, stems):
    (read,) = read_profiles([RELEASED / name]).values()
    for table, stem in zip(read.exhibit.tables, stems, strict=False):
        saved_rows = csv.DictReader((RELEASED / name / f"{stem}.csv").read_text("utf-8").splitlines())
        assert [dict(zip(table.headings, row, strict=True)) for row in table.rows] == list(saved_rows)
    assert len(read.exhibit.tables) > len(stems)


def test_one_page_shows_every_released_profile(report, tmp_path):
    result = report(*saved(tmp_path, [run([checked()])]), *(f"--profile={folder}" for folder in RELEASED.iterdir()))
    page = (tmp_path / "report.html").read_text("utf-8")
    assert (result.exit_code, page.count("<h2>Profile: "), page.count("data:image/png;base64,iVBOR")) == (0, 5, 7)
    assert "without graph: a CPU has no graphs" in page
