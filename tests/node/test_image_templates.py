"""Images under the chat templates of real vision models."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.templates import read_template, save_tokenizer
from tiercel.errors import StartError
from tiercel.node.chat_renderer import ChatRenderer
from tiercel.node.chat_template import ChatTemplate
from tiercel.node.image_template import ImageTemplate
from tiercel.node.tokenizer import Tokenizer
from tiercel.rpc.generation import (
    ChatMessage,
    Conversation,
    ImageInput,
    ToolCall,
    create_image_marker,
)

PLACEHOLDERS = {
    "smolvlm": "<image>",
    "gemma3": "<start_of_image>",
    "gemma4_v5": "<|image|>",
    "gemma4_v10": "<|image|>",
    "qwen3_vl": "<|image_pad|>",
    "qwen3_5_think": "<|image_pad|>",
}


@pytest.fixture(scope="module", params=PLACEHOLDERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def renderer(name, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    save_tokenizer(directory, [PLACEHOLDERS[name]])
    template = ChatTemplate(read_template(name), {})
    tokenizer = Tokenizer(directory, template.collect_markup())
    return ChatRenderer(template, tokenizer, ImageTemplate(template, PLACEHOLDERS[name]))


def make_message(role, text, **fields):
    """Each {} in `text` is an image, whose `param` is the text."""
    images = [ImageInput(create_image_marker(), b"", text) for _ in range(text.count("{}"))]
    content = text.format(*(image.marker for image in images))
    return ChatMessage(role, content, images=images, **fields)


@pytest.mark.parametrize("text", ["{}", "{}Before{}{}between{}", "Before {} after"])
def test_user_message_is_rendered_as_transformers_renders_it(name, renderer, text):
    parts = [
        {"type": "image"} if piece == "{}" else {"type": "text", "text": piece}
        for piece in filter(None, text.replace("{}", "|{}|").split("|"))
    ]
    [expected], _ = render_jinja_template(
        [[{"role": "user", "content": parts}]],
        chat_template=read_template(name),
        add_generation_prompt=True,
    )
    message = make_message("user", text)
    prompt = renderer.render(Conversation([message]))
    assert (prompt.text, prompt.images) == (expected, message.images)


def test_images_of_every_role_keep_the_order_of_their_placeholders(name, renderer):
    calls = [ToolCall(call_id, "capture", "{}") for call_id in "ab"]
    messages = [
        make_message("system", "text0{}"),
        make_message("user", f"text1{{}} spells {PLACEHOLDERS[name]}"),
        ChatMessage("assistant", "", tool_calls=calls),
        make_message("tool", "text2{}", tool_call_id="b"),
        make_message("tool", "text3{}", tool_call_id="a"),
        make_message("user", "text4{}"),
    ]
    prompt = renderer.render(Conversation(messages))
    *texts, _ = prompt.text.split(PLACEHOLDERS[name])
    assert len(prompt.images) == 5
    assert all(image.param[:5] in text for image, text in zip(prompt.images, texts, strict=True))


def test_template_without_images_is_rejected():
    with pytest.raises(StartError, match="does not write <image>"):
        ImageTemplate(ChatTemplate(read_template("qwen2_5"), {}), "<image>")
