import pytest

from tests.support.browser import launch_chromium
from tests.support.mock_http import start_mock_server
from tests.support.server import start_server


def _serve_blank_page(request, body):
    return 200, {"Content-Type": "text/html"}, b"<!doctype html><title>Another site</title>"


@pytest.fixture(scope="package")
def origins():
    """Two other origins. The servers in this package allow only the first."""
    with (
        start_mock_server(_serve_blank_page) as allowed,
        start_mock_server(_serve_blank_page) as disallowed,
    ):
        yield allowed, disallowed


@pytest.fixture(scope="package")
def keyless_server(scripted_model, tiny_model, origins):
    with start_server(
        f"m={scripted_model}", f"tiny={tiny_model}", "--cors-origins", origins[0]
    ) as server:
        yield server


@pytest.fixture(scope="package")
def keyed_server(scripted_model, tiny_model, origins):
    """A server with TLS that requires an API key."""
    with start_server(
        f"m={scripted_model}", f"tiny={tiny_model}", "--tls", "--cors-origins", origins[0]
    ) as server:
        server.key = server.create_key()
        yield server


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, because Playwright runs an event loop in this thread until it is closed."""
    with launch_chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """A page on which an uncaught error or a Content Security Policy violation fails the test."""
    with browser.new_context(ignore_https_errors=True) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.on("console", lambda log: "Security Policy" in log.text and errors.append(log.text))
        yield page
        assert not errors
