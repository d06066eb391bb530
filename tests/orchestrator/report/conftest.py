import shutil

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True},
}


@pytest.fixture(scope="module")  # Playwright keeps an event loop running, which other files must not inherit
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium (apt install chromium)")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a file. By the end of the test it must not have thrown, loaded anything or grown too wide."""
    opened, faults = [], []

    def visit(file, screen="desktop"):
        page = browser.new_page(**SCREENS[screen], permissions=["clipboard-read", "clipboard-write"])
        opened.append((page, SCREENS[screen]["viewport"]["width"]))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
        page.goto(file.as_uri())
        return page

    yield visit
    for page, width in opened:
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.close()
    assert faults == []
