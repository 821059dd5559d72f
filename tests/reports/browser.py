"""Open a report in headless Chromium and say what a reader, and the network, would see."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@dataclass(frozen=True)
class OpenedPage:
    text: str
    console_errors: list[str]
    requests: list[str]  # other than file: and data:
    first_screen: str  # the header's text, if all of it shows without scrolling
    broken_images: int
    scrolls_sideways: bool
    printed: str  # the text that printing shows
    cut_off_in_print: int


def open_in_chromium(path: Path, width: int = 1200, screenshot: Path | None = None) -> OpenedPage:
    """Skips the calling test where there is no Chromium."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    errors, requests = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.resolve().as_uri())
        if screenshot:
            page.screenshot(path=screenshot, full_page=True)
        page.emulate_media(media="print")
        printed = page.evaluate(
            """() => ({
                printed: document.body.innerText,
                cut_off_in_print: [...document.querySelectorAll(".scroll")]
                    .filter(box => box.scrollWidth > box.clientWidth).length,
            })"""
        )
        page.emulate_media(media="screen")
        seen = page.evaluate(
            """() => {
                const header = document.querySelector("header");
                const fits = header.getBoundingClientRect().bottom <= innerHeight;
                document.querySelectorAll("details").forEach(folded => folded.open = true);
                return {
                    text: document.body.innerText,
                    first_screen: fits ? header.innerText : "",
                    broken_images: [...document.images].filter(one => !one.naturalWidth).length,
                    scrolls_sideways: document.documentElement.scrollWidth > innerWidth,
                };
            }"""
        )
        browser.close()
    network = [url for url in requests if not url.startswith(("file:", "data:"))]
    return OpenedPage(console_errors=errors, requests=network, **seen, **printed)
