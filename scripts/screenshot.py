"""Photographs a page, for the README: `python scripts/screenshot.py PAGE.html PICTURE.png [dark]`."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    scheme = sys.argv[3] if len(sys.argv) > 3 else "light"
    page = browser.new_page(viewport={"width": 1140, "height": 1130}, color_scheme=scheme, offline=True)
    page.goto(Path(sys.argv[1]).resolve().as_uri())
    page.screenshot(path=sys.argv[2])
