"""Headless Chromium, offline, that notes every complaint and request of a page."""

import shutil
from contextlib import contextmanager

import pytest

NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, NAMES)), None)
    if path is None:
        pytest.skip(
            f"report.html is not tested in a browser: none of {', '.join(NAMES)} is on PATH."
        )
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def opened(browser, path, width=1280, height=900, **options):
    """The page. Leaving fails if it logged anything, opened a dialog or asked for another file."""
    context = browser.new_context(
        offline=True, viewport={"width": width, "height": height}, **options
    )
    page, events = context.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: events.append(str(what)))
    page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
    page.goto(path.as_uri())
    yield page
    context.close()
    assert events == []
