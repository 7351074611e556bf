"""Finds a Chromium for the page's tests. It needs only the standard library."""

import shutil

_NAMES = ("chromium", "chromium-browser", "google-chrome")


def installed_chromium() -> str | None:
    """None leaves the choice to Playwright, which then needs its own."""
    return next(filter(None, map(shutil.which, _NAMES)), None)
