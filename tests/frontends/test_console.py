"""The console, in a browser."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.browser import expect
from tests.support.console import (
    attach_text_file,
    complete_turn,
    enter_key,
    expect_messages,
    get_button,
    get_message_box,
    list_contents,
    open_console,
    read_clipboard,
    reload_console,
    send_message,
    transfer_image,
    wait_until_connected,
    wait_until_idle,
)
from tests.support.pictures import draw_circle
from tests.support.pulled_models import block_load, create_environment
from tests.support.server import assert_error, run_cli, start_server, wait_until

MARKUP = "<img src=x onerror=alert(1)>"


def get_legend_value(page, chart_title):
    return page.locator("figure", has_text=chart_title).locator("b").first


def test_chat_sends_settings_and_shows_statistics(page, keyless_server):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    open_console(page, keyless_server)
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    send_message(page, "think")
    expect(page.locator(".answer")).to_have_text("It is four!!")
    page.locator("article summary").click()
    expect(page.locator(".reasoning")).to_have_text("Let me ponder.")
    expect(page.locator(".statistics").last).to_have_text(re.compile(r"[\d.,]+ tok/s · 5 tokens"))

    body = send_message(page, "greet")
    assert list_contents(body) == ["Be brief.", "think", "It is four!!", "greet"]
    assert (body["temperature"], "top_p" in body) == (0, False)
    expect(page.locator("figure", has_text="Throughput").locator("b").last).not_to_have_text(
        "0 tok/s"
    )
    expect(page.locator("figure svg")).to_have_count(4)

    get_button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)
    assert len(send_message(page, "greet")["messages"]) == 2
    assert all(url.startswith(keyless_server.url) for url in requested_urls)


def test_throughput_is_shown_during_reply_and_stop_cancels_it(page, keyless_server):
    open_console(page, keyless_server)
    page.get_by_label("Max tokens").fill("")
    get_message_box(page).fill("forever")
    with page.expect_response("**/chat/completions") as response_info:
        get_button(page, "Send").dblclick(delay=50)
    expect(page.locator(".answer")).to_contain_text("on and on")
    expect(get_legend_value(page, "Throughput")).to_have_text(re.compile(r"^[1-9]"))
    get_button(page, "Stop").click()
    expect(page.locator(".statistics").last).to_contain_text("stopped")
    assert keyless_server.wait_for_audit_record(response_info.value)["outcome"] == "cancelled"


def test_responses_and_file_names_are_not_parsed_as_html(page, keyless_server):
    open_console(page, keyless_server)
    send_message(page, "json")
    expect(page.locator(".answer")).to_have_text('{"city": "<tool_call> Bergen"}')
    attach_text_file(page, MARKUP)
    file, _ = send_message(page, MARKUP)["messages"][-1]["content"]
    assert keyless_server.http.get(f"/v1/files/{file['file']['file_id']}/text").text == "Notes"
    expect(page.locator(".user .body").last).to_have_text(MARKUP * 2)
    expect(page.locator("main img")).to_have_count(0)
    assert "TrustedHTML" in page.evaluate(
        "try { document.body.innerHTML = 'x' } catch (e) { e.message }"
    )


def test_invalid_setting_is_reported_and_keeps_draft(page, keyless_server):
    open_console(page, keyless_server)
    page.get_by_label("Temperature").fill("7")
    get_message_box(page).fill("greet")
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_contain_text("Temperature: ")
    expect(get_message_box(page)).to_have_value("greet")
    expect(page.locator("article")).to_have_count(0)


def test_rejected_file_is_reported_and_removed(page, keyless_server):
    open_console(page, keyless_server)
    page.set_input_files("#file", {"name": "a.pdf", "mimeType": "", "buffer": b"%PDF-1.7 no"})
    expect(page.locator("#error")).to_contain_text("a.pdf: ")
    expect(page.locator("#attachments li")).to_have_count(0)


def test_upload_can_be_cancelled(page, keyless_server):
    open_console(page, keyless_server)
    page.route("**/v1/files", lambda route: None)  # The request never completes.
    page.set_input_files("#file", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"Notes"})
    expect(get_button(page, "Send")).to_be_disabled()
    with page.expect_event("requestfailed"):
        get_button(page, "Cancel the upload of a.txt").click()
    expect(page.locator("#error")).to_be_empty()
    assert list_contents(send_message(page, "greet")) == ["greet"]


def test_pasted_and_dropped_images_are_attached(page, keyless_server):
    images = {"paste": draw_circle("red"), "drop": draw_circle("blue")}
    open_console(page, keyless_server)
    for event_type, content in images.items():
        transfer_image(page, event_type, f"{event_type}.png", content)
    expect(page.locator("#warning")).to_contain_text("m does not accept images")
    *parts, _ = list_contents(complete_turn(page, "greet"))[0]
    paths = [f"/v1/files/{part['file']['file_id']}/content" for part in parts]
    assert [keyless_server.http.get(path).content for path in paths] == list(images.values())

    reload_console(page)
    page.wait_for_function(
        """() => {
          const canvas = document.querySelector(".user canvas");
          const [x, y] = [canvas.width / 2, canvas.height / 2];
          const pixel = canvas.getContext("2d").getImageData(x, y, 1, 1);
          return pixel.data.join() === "255,0,0,255";
        }"""
    )
    get_button(page, "Edit prompt").click()
    for event_type in images:
        get_button(page, f"Remove {event_type}.png").click()
    get_button(page, "Save and regenerate").click()
    expect_messages(page, ["greet", "Hello there, friend. Bye."])


@pytest.mark.parametrize(
    ("language", "program"), [("curl", "sh"), ("Python", sys.executable)], ids=["curl", "Python"]
)
def test_copied_code_trusts_generated_certificate_and_contains_no_key(
    page, keyed_server, language, program
):
    open_console(page, keyed_server, keyed_server.key)
    page.get_by_label("System prompt").fill('It\'s "$(exit)" \\n `x` &lt;\n🦅')
    get_message_box(page).fill("greet")
    get_button(page, "Copy as code").click()
    page.get_by_label("Language").select_option(language)
    expect(page.locator("#code-note")).to_contain_text("TIERCEL_API_KEY")
    get_button(page, "Copy").click()
    expect(page.locator("#copy")).to_have_text("Copied")
    code = read_clipboard(page)
    assert keyed_server.key not in code
    env = {"TIERCEL_API_KEY": keyed_server.key, "PATH": os.environ["PATH"]}
    assert b"Hello there, friend." in subprocess.check_output([program, "-c", code], env=env)


def test_console_respects_key_permissions(page, keyed_server):
    page.goto(keyed_server.url)
    page.get_by_label("API key", exact=True).fill("tk_wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#key-error")).to_contain_text("not valid")

    enter_key(page, key := keyed_server.create_key("--model", "tiny"))
    expect(page.locator("#model option")).to_have_text(["tiny"])
    expect(page.locator("#models li")).to_have_text(["tinyLoaded"])
    expect(page.locator(".restricted")).to_have_count(2)
    keyed_server.run_cli("keys", "revoke", key)
    expect(page.locator("#key-error")).to_contain_text("revoked")

    enter_key(page, keyed_server.create_key("--metrics"))
    expect(page.locator("figure svg")).to_have_count(4)
    expect(page.locator("#warning")).to_contain_text("cannot chat")


def test_restart_keeps_selected_model_and_clears_stale_state(page, scripted_model, tiny_model):
    first_model, second_model = f"first={tiny_model}", f"second={scripted_model}"
    with start_server(first_model, second_model) as server:
        open_console(page, server)
        page.get_by_label("Model", exact=True).select_option("second")
        page.get_by_label("Max tokens").fill("")
        send_message(page, "forever")
        expect(get_legend_value(page, "Queue")).to_have_text("1")
        for process in server.list_processes():
            process.kill()
    expect(page.locator("#status")).to_have_text("The server is not responding")
    expect(get_legend_value(page, "Queue")).not_to_have_text(re.compile(r"\d"))
    complete_turn(page, "greet")
    expect(page.locator("#error")).to_have_text("The connection to the server failed.")

    with start_server(first_model, "--port", server.port) as server:
        wait_until_connected(page)
        expect(page.locator("#error")).to_be_empty()
        expect(page.locator("#warning")).to_contain_text("second is not available")
        expect(get_button(page, "Send")).to_be_disabled()
        server.run_cli("deploy", second_model)
        expect(page.locator("#warning")).to_be_empty()
        get_button(page, "Retry").click()
        expect(page.locator(".answer").last).to_have_text("Hello there, friend. Bye.")


def test_first_message_loads_on_demand_model(page, scripted_model, tmp_path):
    env = create_environment(tmp_path)
    run_cli(env, "pull", f"m={scripted_model}")
    with start_server("--on-demand", env=env) as server:
        open_console(page, server)
        expect(page.locator("#models small")).to_have_text("Not loaded")
        with block_load(env, "m"):
            send_message(page, "greet")
            expect(page.locator(".assistant progress")).to_be_visible()
        expect_messages(page, ["greet", "Hello there, friend. Bye."])
        expect(page.locator("#models small")).to_have_text("Loaded")


def test_load_percentage_and_load_error_are_shown(page, keyless_server):
    load_fields = {"state": "unloaded"}

    def replace_load_state(route):
        activity = keyless_server.http.get("/console/activity").json()
        activity["models"][0] |= load_fields
        route.fulfill(json=activity)

    page.route("**/console/activity", replace_load_state)
    page.route("**/chat/completions", lambda route: None)  # A request waits for the load.
    open_console(page, keyless_server)
    expect(page.locator("#models li")).to_have_text(["mNot loaded", "tinyLoaded"])
    expect(page.locator("#model")).to_have_value("tiny")
    page.locator("#model").select_option("m")
    send_message(page, "greet")
    load_fields |= {"state": "loading", "load_stage": "packing", "load_progress": 0.4}
    expect(page.locator(".assistant footer")).to_have_text("m: Packing weights, 40%")
    expect(page.locator("#models progress")).to_have_attribute("value", "0.4")
    load_fields = {"state": "failed", "load_error": "out of memory"}
    expect(page.locator("#models .error")).to_have_text("out of memory")


@pytest.mark.parametrize(("width", "height"), [(320, 600), (844, 390), (1000, 390), (1280, 400)])
def test_buttons_are_not_covered_on_small_screens(page, keyless_server, width, height):
    page.set_viewport_size({"width": width, "height": height})
    open_console(page, keyless_server)
    complete_turn(page, "x" * 300)
    get_message_box(page).fill("line\n" * 50)
    page_size = page.evaluate("[document.body.scrollWidth, document.body.scrollHeight]")
    assert page_size == [width, height]
    for name in ("Send", "Attach a file"):
        expect(get_button(page, name)).to_be_in_viewport(ratio=1)
        get_button(page, name).click(trial=True)  # fails if another element covers the button
    for toggle_name, name in [
        ("Settings and activity", "Copy as code"),
        ("Conversations", "New chat"),
    ]:
        if not get_button(page, name).is_visible():
            get_button(page, toggle_name).click()
        get_button(page, name).click(trial=True)
        page.keyboard.press("Escape")


def test_chat_works_by_keyboard(page, keyed_server):
    open_console(page, keyed_server, keyed_server.key)
    expect(get_message_box(page)).to_be_focused()
    page.keyboard.type("a")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("b\n")
    expect(page.locator(".assistant")).to_have_attribute("aria-busy", "false")
    assert page.locator(".user .text").text_content() == "a\nb"

    for _ in range(6):  # the reply's four buttons, then Remove and Edit of the prompt
        page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    page.keyboard.press("Control+A")
    page.keyboard.type("greet\n")
    expect_messages(page, ["greet", "Hello there, friend. Bye."])
    wait_until_idle(page)

    page.get_by_label("Max tokens").fill("")
    get_button(page, "New chat").press("Enter")
    expect(get_message_box(page)).to_be_focused()
    page.keyboard.type("forever\n")
    expect(page.locator(".answer")).to_contain_text("on and on")
    page.keyboard.press("Escape")
    expect(page.locator(".statistics").last).to_contain_text("stopped")
    reload_console(page)
    expect(get_message_box(page)).to_be_focused()


def test_activity_is_isolated_between_keys(keyed_server):
    def get_activity(key):
        response = keyed_server.http.get("/console/activity", headers={"x-api-key": key})
        return [interval for interval in response.json()["intervals"] if interval]

    busy_key, idle_key, metrics_key = (
        keyed_server.create_key(),
        keyed_server.create_key("--rpm", "1"),
        keyed_server.create_key("--metrics"),
    )
    body = {"model": "m", "messages": [{"role": "user", "content": "forever"}], "stream": True}
    with keyed_server.http.stream(
        "POST", "/v1/chat/completions", json=body, headers={"x-api-key": busy_key}
    ):
        wait_until(
            lambda: any(
                interval.get("running") and interval["kv_used"]
                for interval in get_activity(metrics_key)
            )
        )
    wait_until(lambda: get_activity(busy_key))
    assert not {"running", "waiting", "kv_used"} & set().union(*get_activity(busy_key))
    assert get_activity(idle_key) == get_activity(idle_key) == []

    # The polls did not count against its limit of one request a minute.
    assert keyed_server.post_request(idle_key, max_tokens=7, ignore_eos=True).status_code == 200
    own_intervals = wait_until(lambda: get_activity(idle_key))
    assert sum(interval.get("output_tokens", 0) for interval in own_intervals) == pytest.approx(7)
    assert "/console" not in json.dumps(keyed_server.run_cli_json("audit", "--outcome", "ok"))


def test_only_static_files_are_public(keyed_server, keyless_server):
    assert "default-src 'none'" in keyed_server.http.get("/").headers["content-security-policy"]
    for path in ("/console/activity", "/console/absent.js", "/console/%2e%2e/app.py"):
        assert_error(keyed_server.http.get(path), 401)
    assert_error(keyed_server.http.post("/"), 401)
    assert_error(
        keyless_server.http.get("/console/activity", headers={"Host": "rebound.example"}), 403
    )


def test_unchanged_static_file_is_not_sent_again(keyed_server):
    path = "/console/vendor/libraries.js"
    headers = {"If-None-Match": keyed_server.http.get(path).headers["etag"]}
    assert keyed_server.http.get(path, headers=headers).status_code == 304
    assert keyed_server.http.get("/console/main.js", headers=headers).status_code == 200


def test_bundled_libraries_match_lock_file(keyed_server):
    lock_path = Path(__file__).parents[2] / "tools/console_libraries/package-lock.json"
    packages = json.loads(lock_path.read_text())["packages"]
    notices = keyed_server.http.get("/console/vendor/LICENSES.txt").text
    bundled_versions = dict(re.findall(r"^==== (\S+) (\S+):", notices, re.MULTILINE))
    assert bundled_versions.keys() >= packages[""]["dependencies"].keys()
    for name, version in bundled_versions.items():
        assert packages[f"node_modules/{name}"]["version"] == version
