"""Headless Chromium, which reaches for nothing by itself."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def open_browser():
    program = shutil.which("chromium")
    assert program, "`make test-deploy` installs chromium"
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


def say(page, text):
    """Sends a message, and returns the answer's element once it has ended."""
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")
    page.locator(".assistant").last.locator(".note:not(:empty)").wait_for(timeout=200_000)
    return page.locator(".assistant").last
