"""The console's stored conversations, and the commands that change their turns."""

import json
import re

from tests.support.browser import expect
from tests.support.console import (
    attach_text_file,
    capture_request,
    complete_turn,
    end_mock_reply,
    enter_key,
    expect_messages,
    get_button,
    get_message_box,
    list_contents,
    open_console,
    reload_console,
    send_message,
    start_mock_reply,
    wait_until_connected,
    wait_until_idle,
    write_delta,
)

GREETING, RESULT = "Hello there, friend. Bye.", "The result came back."


def click_list_button(page, title, name):
    item = page.locator("#conversations li", has_text=title)
    item.hover()
    get_button(item, name).click()


def click_message_button(page, message_index, name):
    get_button(page.locator("article").nth(message_index), name).click()


def download_export(page, format_name):
    with page.expect_download() as download_info:
        get_button(page, format_name).click()
    return download_info.value.path().read_text()


def test_work_survives_reload_new_chat_and_key_change(page, keyed_server):
    def expect_work():
        expect_messages(page, ["greet", GREETING])
        expect(get_message_box(page)).to_have_value("a draft")
        expect(page.locator("#attachments li")).to_have_text(["notes.txt"])
        expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
        expect(page.get_by_label("Max tokens")).to_have_value("")
        expect(page.locator("#model")).to_have_value("tiny")

    open_console(page, keyed_server, keyed_server.key)
    complete_turn(page, "greet")
    attach_text_file(page, "notes.txt")
    page.locator("#model").select_option("tiny")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Max tokens").fill("")
    get_message_box(page).fill("a draft")
    reload_console(page)
    expect_work()

    get_button(page, "New chat").click()
    expect(get_message_box(page)).to_have_value("")
    get_message_box(page).fill("unsent")
    expect(page.locator("#conversations a")).to_have_text(["Draft: unsent", "greet"])
    page.get_by_role("link", name="greet").click()
    expect_work()

    get_button(page, "Key").click()
    enter_key(page, keyed_server.create_key())
    expect_work()
    page.locator("#model").select_option("m")
    complete_turn(page, "a draft")  # The new key cannot read the file that the old one uploaded.
    expect(page.locator(".assistant")).to_have_count(2)


def test_reply_continues_in_background_and_partial_reply_survives_reload(page, keyless_server):
    open_console(page, keyless_server)
    start_mock_reply(page)
    write_delta(page, "One")
    get_button(page, "New chat").click()
    expect_messages(page, [])
    write_delta(page, " two")
    page.go_back()
    expect_messages(page, ["Reply.", "One two"])
    reload_console(page)
    expect_messages(page, ["Reply.", "One two"])
    expect(page.locator(".statistics").last).to_contain_text("incomplete")


def test_message_stopped_before_first_token_is_kept(page, keyless_server):
    open_console(page, keyless_server)
    start_mock_reply(page)
    get_message_box(page).fill("typed later")
    get_button(page, "Stop").click()
    expect(get_button(page, "Retry")).to_be_visible()
    reload_console(page)
    expect_messages(page, ["Reply."])
    body = capture_request(page, get_button(page, "Send").click)
    assert list_contents(body) == ["Reply.\n\ntyped later"]


def test_turns_can_be_edited_regenerated_and_removed(page, keyless_server):
    open_console(page, keyless_server)
    complete_turn(page, "greet")
    complete_turn(page, "think")
    click_message_button(page, 0, "Edit prompt")
    page.get_by_label("Edited text").fill("result")
    body = capture_request(page, get_button(page, "Save and regenerate").click)
    assert list_contents(body) == ["result"]
    expect_messages(page, ["result", RESULT, "think", "It is four!!"])
    click_message_button(page, 1, "Previous version")
    expect(page.locator(".answer").first).to_have_text(GREETING)

    click_message_button(page, 1, "Edit reply")
    page.get_by_label("Edited text").fill("Changed.")
    get_button(page, "Save").click()
    body = capture_request(page, lambda: click_message_button(page, 3, "Regenerate"))
    assert list_contents(body) == ["result", "Changed.", "think"]
    expect(page.locator(".version")).to_have_text(["1/2", "2/2"])

    click_message_button(page, 0, "Remove turn")
    expect_messages(page, ["think", "It is four!!"])
    get_button(page, "Undo").click()
    click_message_button(page, 2, "Remove turn")
    reload_console(page)
    expect_messages(page, ["result", "Changed."])


def test_open_editor_saves_its_own_version_after_regeneration(page, keyless_server):
    open_console(page, keyless_server)
    complete_turn(page, "greet")
    click_message_button(page, 1, "Edit reply")
    page.get_by_label("Edited text").fill("Changed.")
    click_message_button(page, 0, "Edit prompt")
    page.get_by_label("Edited text").first.fill("result")
    capture_request(page, get_button(page, "Save and regenerate").click)
    wait_until_idle(page)
    get_button(page, "Save").click()
    expect_messages(page, ["result", "Changed."])
    click_message_button(page, 1, "Next version")
    expect_messages(page, ["result", RESULT])


def test_undo_keeps_a_reply_that_replaced_the_removed_one(page, keyless_server):
    open_console(page, keyless_server)
    start_mock_reply(page)
    write_delta(page, "First")
    end_mock_reply(page)
    click_message_button(page, 1, "Remove reply")
    get_button(page, "Retry").click()
    write_delta(page, "Second")
    end_mock_reply(page)
    get_button(page, "Undo").click()
    expect_messages(page, ["Reply.", "First"])
    get_button(page, "Next version").click()
    expect_messages(page, ["Reply.", "Second"])


def test_removing_turn_cancels_its_reply(page, keyless_server):
    open_console(page, keyless_server)
    start_mock_reply(page)
    write_delta(page, "One")
    get_button(page, "Remove turn").click()
    wait_until_idle(page)
    expect_messages(page, [])
    expect(page.locator("#conversations li")).to_have_count(0)


def test_full_context_is_recovered_by_removing_oldest_turn(page, keyless_server):
    open_console(page, keyless_server)
    complete_turn(page, "word " * 2000)
    page.locator("#model").select_option("tiny")
    page.get_by_label("Max tokens").fill("2")
    send_message(page, "Hi")
    expect(page.locator("#error")).to_contain_text("maximum context length")
    body = capture_request(page, get_button(page, "Remove the oldest turn and retry").click)
    assert list_contents(body) == ["Hi"]
    expect(page.locator(".statistics").last).to_contain_text("2 tokens")
    expect(page.locator("#error")).to_be_empty()


def test_expired_files_are_uploaded_again(page, keyless_server):
    open_console(page, keyless_server)
    attach_text_file(page, "a.txt")
    attach_text_file(page, "b.txt")
    *parts, _ = list_contents(complete_turn(page, "Read them."))[0]
    for part in parts:
        keyless_server.http.delete(f"/v1/files/{part['file']['file_id']}").raise_for_status()
    reload_console(page)
    with page.expect_response(
        lambda response: response.ok and "chat/" in response.url
    ) as response_info:
        get_button(page, "Regenerate").click()
    *parts, _ = list_contents(response_info.value.request.post_data_json)[0]
    paths = [f"/v1/files/{part['file']['file_id']}" for part in parts]
    assert [keyless_server.http.get(path).json()["filename"] for path in paths] == [
        "a.txt",
        "b.txt",
    ]


def test_conversations_can_be_renamed_searched_exported_and_deleted(page, keyless_server):
    open_console(page, keyless_server)
    complete_turn(page, "result")
    get_button(page, "New chat").click()
    expect_messages(page, [])
    complete_turn(page, "greet")
    attach_text_file(page, "notes.txt")
    file_part, _ = list_contents(complete_turn(page, "Read it."))[-1]
    prompt_token_count = re.search(
        r"(\d+) in the prompt", page.locator(".statistics").last.inner_text()
    )[1]
    click_list_button(page, "greet", "Rename")
    page.get_by_label("Title", exact=True).fill("Notes 🦅")
    page.keyboard.press("Enter")
    page.get_by_label("Search titles").fill("NOTES")
    expect(page.locator("#conversations a")).to_have_text(["Notes 🦅"])

    click_list_button(page, "Notes", "Export")
    markdown = download_export(page, "Markdown")
    assert markdown.startswith("# Notes 🦅\n\n## User\n\ngreet\n\n## Assistant (m)\n\nHello")
    assert "## User\n\nAttachment: notes.txt\n\nRead it.\n" in markdown
    get_button(page, "Export all").click()
    newer, older = map(json.loads, download_export(page, "JSON").splitlines())
    assert list_contents(older) == ["result", RESULT]

    click_list_button(page, "Notes", "Delete")
    with page.expect_response(re.compile(file_part["file"]["file_id"])) as response_info:
        get_button(page.locator("#delete-dialog"), "Delete").click()
    assert response_info.value.json()["deleted"]
    reload_console(page)
    expect(page.locator("#conversations a")).to_have_text(["result"])
    # The export gives the same prompt, although the uploaded file is gone.
    completion = keyless_server.client.chat.completions.create(
        model="m", messages=newer["messages"]
    )
    assert completion.usage.prompt_tokens == int(prompt_token_count)


def test_two_tabs_do_not_overwrite_each_other(page, keyless_server):
    open_console(page, keyless_server)
    start_mock_reply(page)
    write_delta(page, "One")
    other_page = page.context.new_page()
    other_page.goto(page.url)
    wait_until_connected(other_page)
    complete_turn(other_page, "greet")
    write_delta(page, " two")
    end_mock_reply(page)
    tabs = {"1": page, "2": other_page}
    for value, tab in tabs.items():
        expect_messages(tab, ["Reply.", "One two", "greet", GREETING])
        get_message_box(tab).fill(value)
        tab.get_by_label("Seed").fill(value)
    other_page.get_by_label("Top k").fill("5")
    for value, tab in tabs.items():
        reload_console(tab)
        expect_messages(tab, ["Reply.", "One two", "greet", GREETING])
        expect(get_message_box(tab)).to_have_value(value)
        expect(tab.get_by_label("Seed")).to_have_value(value)
    expect(page.get_by_label("Top k")).to_have_value("")

    click_list_button(other_page, "Reply.", "Delete")
    get_button(other_page.locator("#delete-dialog"), "Delete").click()
    expect_messages(page, [])
    expect(get_message_box(page)).to_have_value("1")


def test_full_storage_is_reported_and_writes_resume_after_delete(page, keyless_server):
    quota = {"origin": keyless_server.url, "quotaSize": 1_000_000}
    page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
    page.route("**/v1/files", lambda route: route.fulfill(json={"id": "file-0"}))
    open_console(page, keyless_server)
    attach_text_file(page, "large.txt", bytes(2_000_000))
    expect(page.locator("#storage-error")).to_contain_text("storage is full")

    get_button(page, "New chat").click()
    expect(page.locator("#attachments li")).to_have_count(0)
    complete_turn(page, "greet")
    expect(page.locator("#storage-error")).to_be_visible()
    click_list_button(page, "large.txt", "Delete")
    get_button(page.locator("#delete-dialog"), "Delete").click()
    expect(page.locator("#storage-error")).to_be_empty()
    reload_console(page)
    expect_messages(page, ["greet", GREETING])


def test_long_conversation_renders_one_page_and_sends_every_message(page, keyless_server):
    open_console(page, keyless_server)
    page.evaluate(
        """async () => {
          const { loadConversation } = await import("./console/conversation.js");
          const conversation = await loadConversation("long");
          const messages = Array.from({ length: 250 }, (_, index) => ({
            ...conversation.createRecord(),
            role: index % 2 ? "assistant" : "user",
            versions: [{ text: `${index}`, attachments: [], reasoning: "" }],
            versionIndex: 0,
          }));
          await conversation.saveRecords("messages", messages);
          location.hash = "long";
        }"""
    )
    reload_console(page)
    expect_messages(page, list(map(str, range(150, 250))))
    expect(page.locator("article").last).to_be_in_viewport()
    get_button(page, "Show earlier messages").click()
    expect(page.locator("article")).to_have_count(200)
    assert list_contents(send_message(page, "greet")) == [*map(str, range(250)), "greet"]
