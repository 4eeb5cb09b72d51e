import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("needs chromium on PATH: `apt-get install chromium`")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def tab(browser):
    """Afterwards there must have been no error, and no request but for the page itself."""
    page = browser.new_page()
    errors = []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on(
        "request",
        lambda request: (
            request.url.startswith("data:") or request.is_navigation_request() or errors.append(request.url)
        ),
    )
    yield page
    page.close()
    assert not errors
