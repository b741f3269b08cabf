"""Fixtures that write a page with the real command, and open it in Chromium."""

import pytest
from commands import run_command
from playwright.sync_api import sync_playwright
from records import saved
from system_programs import require


def pytest_itemcollected(item):
    if "browser" in item.fixturenames:
        item.add_marker("browser")


@pytest.fixture(scope="session")
def allure_program():
    return require("Allure")


@pytest.fixture(scope="session")
def browser():
    path = require("Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def tab(browser):
    """Whatever a page asks for besides files is refused before it leaves the browser."""
    context = browser.new_context(viewport={"width": 1280, "height": 720})
    context.set_default_timeout(20_000)
    context.route(lambda url: not url.startswith(("file:", "data:", "blob:")), lambda route: route.abort())
    yield context.new_page()
    context.close()


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: run_command("report", *arguments)


@pytest.fixture
def show(tab, report, tmp_path):
    """Opens the page of these runs. No page may ask for anything but itself, or draw a complaint from the browser."""
    address, asked, complaints = (tmp_path / "report.html").as_uri(), [], []
    tab.on("request", lambda request: asked.append(request.url))
    tab.on("console", lambda message: complaints.append(message.text))

    def open_page(*runs):
        result = report(*saved(tmp_path, runs))
        assert result.exit_code == 0, result.output
        tab.goto(address)
        return tab

    yield open_page
    assert (asked, complaints) == ([address], [])
