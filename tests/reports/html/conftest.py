import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.page import OFFLINE
from pepo_launch.cli import main


# Playwright keeps an event loop running in this thread, which later modules should not meet.
@pytest.fixture(scope="module")
def chromium():
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def show(chromium):
    """Makes a folder's page and opens it. Any console message, dialog or request fails the test."""
    tab, faults, opened = chromium.new_page(), [], set()
    for event in ("console", "pageerror", "dialog"):
        tab.on(event, lambda fault: faults.append(fault))
    tab.on(
        "request",
        lambda request: request.url in opened or request.url == "about:blank" or faults.append(request.url),
    )

    def open_page(path):
        assert main(["report", str(path), "--format", "html"]) == 0
        opened.add(address := (path / "report.html").as_uri().replace("%3D", "="))
        tab.goto(address)
        expect(tab.locator("#sampled")).not_to_be_empty()
        expect(tab.locator("[aria-busy=true]")).to_have_count(0)
        return tab

    yield open_page
    tab.close()
    assert not faults
