"""Drives the console in a Playwright page."""

import base64

from tests.support.browser import expect

# Replaces the body of each chat response with a stream that `writeDelta` and `endStream` control.
_MOCK_STREAM_SCRIPT = """() => {
  const fetchFromServer = window.fetch;
  window.fetch = async (path, options) => {
    if (!path.endsWith("chat/completions")) return fetchFromServer(path, options);
    const start = (controller) => {
      const encoder = new TextEncoder();
      const writeEvent = (data) => controller.enqueue(encoder.encode(`data: ${data}\\n\\n`));
      window.writeDelta = (content) =>
        writeEvent(JSON.stringify({ choices: [{ delta: { content } }] }));
      window.endStream = () => writeEvent("[DONE]");
      options.signal.onabort = () => controller.error(options.signal.reason);
    };
    return new Response(new ReadableStream({ start }));
  };
}"""
_TRANSFER_SCRIPT = """(target, [eventType, name, type, content]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.fromBase64(content)], name, { type }));
  const options = { clipboardData: transfer, dataTransfer: transfer, bubbles: true };
  const EventClass = eventType === "paste" ? ClipboardEvent : DragEvent;
  target.dispatchEvent(new EventClass(eventType, options));
}"""


def get_button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def get_message_box(page):
    return page.get_by_label("Message", exact=True)


def wait_until_connected(page):
    expect(page.locator("#status")).to_have_text("Connected")


def enter_key(page, key):
    page.get_by_label("API key", exact=True).fill(key)
    page.keyboard.press("Enter")
    wait_until_connected(page)


def open_console(page, server, key=None):
    page.goto(server.url)
    if key:
        enter_key(page, key)
    wait_until_connected(page)


def reload_console(page):
    page.reload()
    wait_until_connected(page)


def capture_request(page, action):
    """Call `action`, and return the body of the chat request that it causes."""
    with page.expect_request("**/chat/completions") as request_info:
        action()
    return request_info.value.post_data_json


def send_message(page, text):
    """Send `text` and return the request's body."""
    get_message_box(page).fill(text)
    return capture_request(page, get_button(page, "Send").click)


def wait_until_idle(page):
    expect(get_button(page, "Stop")).to_be_hidden()


def complete_turn(page, text):
    """Send `text`, wait for the end of the reply, and return the request's body."""
    body = send_message(page, text)
    wait_until_idle(page)
    return body


def list_contents(body):
    return [message["content"] for message in body["messages"]]


def expect_messages(page, texts):
    expect(page.locator(".user .text, .answer")).to_have_text(texts)


def attach_text_file(page, name, content=b"Notes"):
    page.set_input_files("#file", {"name": name, "mimeType": "text/plain", "buffer": content})
    expect(page.get_by_label(f"Remove {name}")).to_be_visible()


def transfer_image(page, event_type, name, content):
    """Dispatch a "paste" or "drop" event with a PNG file."""
    arguments = [event_type, name, "image/png", base64.b64encode(content).decode()]
    get_message_box(page).evaluate(_TRANSFER_SCRIPT, arguments)
    expect(page.get_by_label(f"Remove {name}")).to_be_visible()


def start_mock_reply(page):
    """Send a message whose reply the test then writes with `write_delta`."""
    page.evaluate(_MOCK_STREAM_SCRIPT)
    get_message_box(page).fill("Reply.")
    get_button(page, "Send").click()
    expect(page.locator("footer").last).to_have_text("Waiting for the first token")


def write_delta(page, text):
    page.evaluate("(text) => writeDelta(text)", text)


def end_mock_reply(page):
    page.evaluate("endStream()")
    wait_until_idle(page)


def read_clipboard(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    return page.evaluate("navigator.clipboard.readText()")
