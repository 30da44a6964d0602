"""The console's Markdown rendering."""

import pytest

from tests.support.browser import expect
from tests.support.console import (
    end_mock_reply,
    get_button,
    open_console,
    read_clipboard,
    start_mock_reply,
    write_delta,
)

CODE = "def f(x):\n    return x < 1 and \"&amp;\" or '</span>'"
DOCUMENT = f"""# Title

Some **bold** text, `a | b` and https://example.com/a.\r
#hashtag

3. three

4. four
   - nested

10. ten

Intro
| Name | Count |
|:--|--:|
| a | 1 |

Heading
---
> quoted

```python
{CODE}

```
    indented

***
End"""

TWO_FRAMES_SCRIPT = "new Promise((end) => requestAnimationFrame(() => requestAnimationFrame(end)))"


@pytest.fixture
def answer(page, keyless_server):
    """The element of a reply that is streaming and has no text yet."""
    open_console(page, keyless_server)
    start_mock_reply(page)
    return page.locator(".answer")


def test_markdown_is_rendered_while_streaming_and_can_be_copied(page, answer):
    write_delta(page, partial_text := DOCUMENT[: DOCUMENT.index(CODE) + len(CODE)])
    expect(answer.locator("strong")).to_have_text("bold")
    expect(answer.locator("ol")).to_have_attribute("start", "3")
    expect(answer.locator("td")).to_have_text(["a", "1"])
    expect(answer.locator("td").last).to_have_css("text-align", "right")
    expect(answer.locator(".hljs-keyword").first).to_have_text("def")
    get_button(answer, "Copy code").click()
    assert read_clipboard(page) == CODE

    write_delta(page, DOCUMENT.removeprefix(partial_text))
    end_mock_reply(page)
    get_button(page.locator(".assistant"), "Copy text").click()
    assert read_clipboard(page) == DOCUMENT


@pytest.mark.usefixtures("answer")
def test_incremental_rendering_equals_full_rendering_at_every_prefix(page):
    mismatches = page.evaluate(
        """async (text) => {
          const { MarkdownView } = await import("./console/markdown_view.js");
          const incrementalView = new MarkdownView("");
          const prefixes = Array.from(text, (_, index) => text.slice(0, index + 1));
          return prefixes.filter((prefix) => {
            const fullView = new MarkdownView("");
            fullView.setText(prefix, false);
            incrementalView.setText(prefix, true);
            return incrementalView.node.innerHTML !== fullView.node.innerHTML;
          });
        }""",
        DOCUMENT,
    )
    assert mismatches == []


@pytest.mark.usefixtures("answer")
def test_parsed_length_is_linear_in_reply_length(page):
    paragraph, paragraph_count = "Some **bold** text.\n\n", 300
    parsed_length = page.evaluate(
        """async ([paragraph, paragraphCount]) => {
          const { MarkdownView } = await import("./console/markdown_view.js");
          const { prototype } = (await import("./console/vendor/libraries.js")).MarkdownIt;
          const [view, parse] = [new MarkdownView(""), prototype.parse];
          let parsedLength = 0;
          prototype.parse = function (source, environment) {
            parsedLength += source.length;
            return parse.call(this, source, environment);
          };
          for (let count = 1; count <= paragraphCount; count++) {
            view.setText(paragraph.repeat(count), true);
          }
          return parsedLength;
        }""",
        [paragraph, paragraph_count],
    )
    # Each update parses the new block and the two open ones.
    assert 1 <= parsed_length / (len(paragraph) * paragraph_count) <= 3


def test_selection_survives_further_deltas(page, answer):
    write_delta(page, "Some **bold** text")
    answer.locator("strong").select_text()
    write_delta(page, " and more.\n\nSecond\n\nThird")
    end_mock_reply(page)
    assert page.evaluate("getSelection().toString()") == "bold"


def test_reply_is_followed_after_resize_unless_scrolled_up(page, answer):
    write_delta(page, "Line\n\n" * 40 + "Middle")
    expect(answer.get_by_text("Middle")).to_be_in_viewport()
    page.set_viewport_size({"width": 844, "height": 390})
    expect(answer.get_by_text("Middle")).to_be_in_viewport()
    write_delta(page, "\n\nLine" * 20 + "\n\nEnd")
    expect(answer.get_by_text("End")).to_be_in_viewport()

    page.locator("#scroller").evaluate("(scroller) => (scroller.scrollTop = 0)")
    page.evaluate(TWO_FRAMES_SCRIPT)
    page.set_viewport_size({"width": 390, "height": 844})
    page.evaluate(TWO_FRAMES_SCRIPT)
    expect(page.get_by_text("Reply.").last).to_be_in_viewport()


def test_html_stays_text_images_are_not_loaded_and_links_are_safe(page, answer, origins):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    html = f"<script>alert(1)</script><b>x</b><img src={origins[1]}/a.png>"
    unsafe_links = "[a](javascript:alert(1)) [b](data:text/html,x) [c](/v1/files) [d](#other)"
    links = f"![cat]({origins[1]}/b.png) [site][1]\n\none\n\ntwo\n\n[1]: {origins[1]}/c"
    write_delta(page, f"{html}\n\n{unsafe_links}\n\n{links}")
    end_mock_reply(page)
    expect(answer.locator("p")).to_have_text(
        [html, unsafe_links, "[Image: cat] site", "one", "two"]
    )
    expect(answer.locator("img, script, b")).to_have_count(0)
    attributes = answer.locator("a").evaluate_all(
        "(links) => links.map((a) => [a.href, a.target, a.rel])"
    )
    assert len(attributes) >= 2  # A URL in the HTML text may also be a link.
    for url, target, relation in attributes:
        assert (url.startswith(origins[1]), target, relation) == (
            True,
            "_blank",
            "noopener noreferrer",
        )
    assert not [url for url in requested_urls if url.startswith(origins[1])]
