"""Profiles on the page. No figure here was measured."""

import json
import math
from dataclasses import asdict

import pytest
from records import MARKUP, checked, gpu, run, saved

ODD = MARKUP + r"$\undefined{$"


def profile(folder, values=(1.5, 0, None), **fields):
    panel = {"title": ODD, "note": ODD, "lines": [{"name": ODD, "values": values, "group": ODD}]}
    plot = {"title": ODD, "x_label": ODD, "ticks": ["1", "2", ODD], "panels": [panel], "note": ODD}
    exhibit = {"title": ODD, "statements": [{"heading": ODD, "text": ODD}], "plots": [plot]}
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
    assert (tab.locator("#live, script").count(), complaints) == (0, [])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ({"values": [1, 2]}, "one value for each tick"),
        ({"values": [1, 2, -3]}, "lines > 0 > values > 2"),
        ({"values": [1, 2, math.nan]}, "lines > 0 > values > 2"),
        ({"exhibit": None}, "nothing for the page"),
        ({"format_version": 99}, "upgrade"),
    ],
)
def test_a_bad_profile_is_named_and_no_page_is_written(report, tmp_path, damage, words):
    result = report(*saved(tmp_path, [run([checked()])]), profile(tmp_path, **damage))
    assert (result.exit_code, "profile.json: " in result.output, words in result.output) == (4, True, True)
    assert not (tmp_path / "report.html").exists()
