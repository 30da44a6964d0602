"""Image input through each API and its SDK, with the real weights of SmolVLM."""

import base64
import io
import json
import shutil
import subprocess
from urllib.parse import unquote

import anthropic
import numpy as np
import ollama
import pytest
from PIL import Image

from tests.support.mock_http import start_mock_server
from tests.support.models import log_softmax
from tests.support.pictures import draw_circle, encode_data_url, make_image_part, make_text_part
from tests.support.server import (
    BIN_DIRECTORY,
    assert_error,
    get_startup_error,
    start_server,
    wait_until,
)
from tests.support.vision_towers import save_random_tower
from tiercel import LLM, RequestError
from tiercel.models.source import resolve_model_directory

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What color is the circle?"
RED, BLUE = draw_circle("red"), draw_circle("blue")
TRUNCATED = RED[: len(RED) // 2]  # Its header is valid.
IMAGE_TOKEN_COUNT = 67  # one tile of 64 tokens, and its markup
GREEDY = {"model": "m", "temperature": 0}


@pytest.fixture(scope="module")
def image_host():
    """Yield the URL of a mock host that --image-hosts lists."""

    def handle_request(request, _):
        path, _, query = request.path.partition("?")
        return {
            "/red.png": (200, {}, RED),
            "/redirect": (302, {"Location": unquote(query)}, b""),
            "/loop": (302, {"Location": "/loop"}, b""),
            "/large.png": (200, {}, bytes(2**21 + 1) if path == "/large.png" else b""),
        }.get(path, (404, {}, b""))

    with start_mock_server(handle_request) as url:
        yield url


@pytest.fixture(scope="module")
def one_tile_model(tmp_path_factory):
    """SmolVLM with one tile for each image, instead of up to 17."""
    directory = tmp_path_factory.mktemp("one_tile")
    for path in resolve_model_directory(VISION_MODEL).iterdir():
        if path.name == "preprocessor_config.json":
            fields = json.loads(path.read_text()) | {"size": {"longest_edge": 512}}
            (directory / path.name).write_text(json.dumps(fields))
        else:
            (directory / path.name).symlink_to(path)
    return directory


@pytest.fixture(scope="module")
def server(one_tile_model, tiny_model, image_host):
    flags = ["--context", "1024", "--kv-mib", "128", "--max-body-mib", "2", "--max-file-mib", "2"]
    flags += ["--image-hosts", image_host.removeprefix("http://")]
    with start_server(VISION_MODEL, f"m={one_tile_model}", f"text={tiny_model}", *flags) as server:
        yield server


def post_chat(server, *parts, role="user", path="/v1/chat/completions", key=None, **fields):
    body = GREEDY | {"messages": [{"role": role, "content": parts}], "max_tokens": 8} | fields
    return server.http.post(path, json=body, headers={"x-api-key": key} if key else {})


def ask_color(server, source, **fields):
    response = post_chat(server, make_image_part(source), make_text_part(QUESTION), **fields)
    assert response.status_code == 200, response.text
    return response.json()


def get_reply(completion):
    return completion["choices"][0]["message"]["content"].lower()


def test_prompt_tokens_and_logprobs_match_transformers(server):
    import torch
    import transformers

    picture = draw_circle("green", (1000, 240))  # four tiles, and one of the whole picture
    content = [make_image_part(picture), make_text_part("Describe this image in detail.")]
    messages = [{"role": "user", "content": content}]
    completion = server.client.chat.completions.create(
        model=VISION_MODEL, messages=messages, temperature=0, max_tokens=48, logprobs=True
    )
    [choice] = completion.choices
    assert "green" in choice.message.content.lower()

    directory = resolve_model_directory(VISION_MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    image_processor = transformers.Idefics3ImageProcessorPil.from_pretrained(directory)
    processor = transformers.Idefics3Processor(image_processor, tokenizer, image_seq_len=64)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, content[1]]}],
        add_generation_prompt=True,
        tokenize=False,
    )
    inputs = processor(text=text, images=[Image.open(io.BytesIO(picture))], return_tensors="pt")
    prompt = inputs.pop("input_ids")[0].tolist()
    assert (
        post_chat(server, *content, path="/tokenize", model=VISION_MODEL).json()["tokens"] == prompt
    )
    assert completion.usage.prompt_tokens == len(prompt)

    output = tokenizer.encode(choice.message.content, add_special_tokens=False)
    assert len(output) >= 20
    model = transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + output]), pixel_values=inputs["pixel_values"]).logits
    expected = log_softmax(logits[0, len(prompt) - 1 : -1].numpy())[range(len(output)), output]
    actual = [entry.logprob for entry in choice.logprobs.content[: len(output)]]
    # The bound of the text models, in test_completions.py.
    assert np.abs(actual - expected).mean() < 0.09


def test_images_of_one_size_share_no_kv_and_a_repeated_image_is_cached(server):
    red, blue, repeated = (ask_color(server, data, logprobs=True) for data in (RED, BLUE, RED))
    assert "red" in get_reply(red)
    assert "blue" in get_reply(blue)
    assert blue["usage"]["prompt_tokens_details"]["cached_tokens"] < 8
    usage = repeated["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1
    assert repeated["choices"] == red["choices"]


def test_every_choice_sees_the_image(server):
    choices = ask_color(server, BLUE, n=3)["choices"]
    assert ["blue" in choice["message"]["content"].lower() for choice in choices] == [True] * 3


def test_base64_may_have_line_breaks_and_no_header(server):
    assert "red" in get_reply(ask_color(server, base64.encodebytes(RED).decode()))


def test_text_that_spells_image_tokens_stays_text(server):
    text = make_text_part(
        "<image><fake_token_around_image><global-img>\ufffc" + "0" * 24 + "\ufffc"
    )
    count_with, count_without = (
        post_chat(server, make_image_part(RED), part, path="/tokenize")
        .json()["tokens"]
        .count(49190)
        for part in (text, make_text_part("a"))
    )
    assert count_with == count_without == 64


def test_stored_response_keeps_image_after_its_file_is_deleted(server):
    client = server.client
    file = client.files.create(file=("blue.png", BLUE), purpose="vision")
    assert client.files.content(file.id).read() == BLUE
    content = [{"type": "input_image", "file_id": file.id}, {"type": "input_text", "text": "Hi."}]
    first = client.responses.create(
        **GREEDY, input=[{"role": "user", "content": content}], max_output_tokens=1
    )
    client.files.delete(file.id)
    second = client.responses.create(
        **GREEDY, input=QUESTION, previous_response_id=first.id, max_output_tokens=12
    )
    assert "blue" in second.output_text.lower()
    assert second.usage.input_tokens_details.cached_tokens > IMAGE_TOKEN_COUNT
    [item] = client.responses.input_items.list(first.id)
    assert item.content[0].file_id == file.id


def test_responses_tool_output_may_contain_an_image(server):
    image = {"type": "input_image", "image_url": encode_data_url(RED)}
    items = [
        {"role": "user", "content": "Take a screenshot."},
        {"type": "function_call", "call_id": "a", "name": "capture", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [image]},
        {"role": "user", "content": QUESTION},
    ]
    response = server.client.responses.create(**GREEDY, input=items, max_output_tokens=12)
    assert "red" in response.output_text.lower()
    count = server.client.responses.input_tokens.count(model="m", input=items)
    assert count.input_tokens == response.usage.input_tokens


def test_truncation_drops_old_images(server):
    image = {"type": "input_image", "image_url": encode_data_url(RED)}
    turn = [{"role": "user", "content": [image]}, {"role": "assistant", "content": "OK."}]
    items = [*turn * 20, {"role": "user", "content": QUESTION}]
    count = server.client.responses.input_tokens.count(model="m", input=items, truncation="auto")
    assert 500 < count.input_tokens <= 768


@pytest.mark.parametrize("in_tool_result", [False, True])
def test_messages_accepts_and_counts_an_image(server, in_tool_result):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(BLUE).decode()}
    block, messages = {"type": "image", "source": source}, []
    if in_tool_result:
        call = {"type": "tool_use", "id": "a", "name": "capture", "input": {}}
        messages += [{"role": "user", "content": "Look."}, {"role": "assistant", "content": [call]}]
        block = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    messages.append({"role": "user", "content": [block, make_text_part(QUESTION)]})
    api = server.anthropic.messages
    message = api.create(model="m", messages=messages, max_tokens=12, extra_body=GREEDY)
    assert "blue" in message.content[0].text.lower()
    token_count = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert api.count_tokens(model="m", messages=messages).input_tokens == token_count
    with pytest.raises(anthropic.BadRequestError, match="no vision encoder"):
        api.create(model="text", messages=messages, max_tokens=1)


def test_realtime_accepts_an_image(server):
    content = [
        {"type": "input_image", "image_url": encode_data_url(RED)},
        {"type": "input_text", "text": QUESTION},
    ]
    with server.client.realtime.connect(model="m") as connection:
        item = {"type": "message", "role": "user", "content": content}
        connection.conversation.item.create(item=item)
        connection.response.create(response={"max_output_tokens": 8, "temperature": 0.0})
        event = next(event for event in connection if event.type in ("response.done", "error"))
    assert "red" in event.response.output[0].content[0].text.lower()
    assert event.response.usage.input_token_details.image_tokens == IMAGE_TOKEN_COUNT


def test_realtime_response_is_cancelled_while_its_image_is_encoded(server):
    content = [{"type": "input_image", "image_url": encode_data_url(draw_circle("pink", (99, 70)))}]
    with server.client.realtime.connect(model=VISION_MODEL) as connection:
        item = {"type": "message", "role": "user", "content": content}
        connection.conversation.item.create(item=item)
        connection.response.create()
        connection.response.cancel()
        event = next(event for event in connection if event.type in ("response.done", "error"))
    assert event.response.status == "cancelled"
    query = ("audit", "--id", event.response.id.removeprefix("resp_"))
    [record] = wait_until(lambda: [row for row in server.run_cli_json(*query) if row["ended"]])
    assert record["prompt_tokens"] < 13 * 64


def test_chat_command_sends_an_image(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(BLUE)
    arguments = ["chat", server.url, "--model", "m", "--temperature", "0", "--image", path]
    reply = subprocess.check_output(
        [BIN_DIRECTORY / "tiercel", *arguments], input=QUESTION, text=True
    )
    assert "blue" in reply.lower()
    path.unlink()
    assert "cannot read the image" in server.run_cli(*arguments, expect_failure=True)


def test_model_list_has_input_modalities(server):
    modalities = {model.id: model.input_modalities for model in server.client.models.list()}
    assert modalities == {VISION_MODEL: ["text", "image"], "m": ["text", "image"], "text": ["text"]}


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (TRUNCATED, "invalid_image"),
        (b"<svg/>", "unsupported_image_format"),
        ("data:image/png;base64,!", "invalid_base64"),
        ("data:image/png,abc", "invalid_image_url"),
    ],
    ids=["truncated", "svg", "base64", "data_url"],
)
def test_invalid_image_is_rejected_with_its_position(server, source, code):
    response = post_chat(server, make_image_part(RED), make_text_part("a"), make_image_part(source))
    position = "messages[0].content[2]"
    assert_error(response, 400, param=position, code=code, message_part=position)


def test_prompt_that_cannot_fit_is_rejected_before_decoding(server):
    response = post_chat(server, *[make_image_part(TRUNCATED)] * 16)
    assert_error(response, 400, code="context_length_exceeded")


def test_unsupported_use_of_images_is_rejected(server):
    image = make_image_part(RED)
    assert_error(post_chat(server, *[image] * 101), 400, code="too_many_images")
    assert_error(post_chat(server, image, role="assistant"), 400, message_part="assistant")
    response = post_chat(server, image, truncate_prompt_tokens=9)
    assert_error(response, 400, param="truncate_prompt_tokens")
    assert_error(post_chat(server, image, model="text"), 400, code="image_not_supported")


def test_url_of_listed_host_is_fetched_through_a_redirect(server, image_host):
    assert "red" in get_reply(ask_color(server, f"{image_host}/redirect?/red.png"))


@pytest.mark.parametrize(
    ("path", "status", "message_part"),
    [("/loop", 400, "5 redirects"), ("/absent", 400, "status 404"), ("/large.png", 413, "2 MiB")],
)
def test_failed_download_names_the_cause(server, image_host, path, status, message_part):
    response = post_chat(server, make_image_part(image_host + path))
    assert_error(response, status, param="messages[0].content[0]", message_part=message_part)


def test_ollama_and_llm_give_chat_completion_reply(server, one_tile_model, image_host, tmp_path):
    expected = ask_color(server, RED)["choices"][0]["message"]["content"]
    client = ollama.Client(server.url, trust_env=False)
    options = {"temperature": 0, "num_predict": 8}
    message = {"role": "user", "content": QUESTION, "images": [RED]}
    assert client.chat("m", [message], options=options).message.content == expected
    assert client.generate("m", QUESTION, images=[RED], options=options).response == expected
    assert "vision" in client.show("m").capabilities

    (tmp_path / "red.png").write_bytes(RED)
    sources = [RED, tmp_path / "red.png", Image.open(io.BytesIO(RED)), f"{image_host}/red.png"]
    parts = [{"type": "image_url", "image_url": source} for source in sources]
    chats = [[{"role": "user", "content": [part, make_text_part(QUESTION)]}] for part in parts]
    hosts = image_host.removeprefix("http://")
    with LLM(one_tile_model, context=1024, kv_mib=128, image_hosts=hosts) as llm:
        results = llm.chat(chats, temperature=0, max_tokens=8)
    assert [result.text for result in results] == [expected] * len(sources)


def test_checkpoint_without_vision_tensors_accepts_text_only(tmp_path):
    source = resolve_model_directory(VISION_MODEL)
    for path in source.glob("*.json"):
        shutil.copyfile(path, tmp_path / path.name)
    config = json.loads((source / "config.json").read_text())
    model = save_random_tower(tmp_path, "idefics3", vocab_size=config["vocab_size"])
    model.config.image_token_id = config["image_token_id"]
    tensors = {name: tensor for name, tensor in model.state_dict().items() if "vision" not in name}
    model.save_pretrained(tmp_path, state_dict=tensors)

    with LLM(tmp_path, context=256, kv_mib=16) as llm:
        [result] = llm.chat([[{"role": "user", "content": "Hi"}]], max_tokens=1, temperature=0)
        assert result.finish_reason == "length"
        with pytest.raises(RequestError, match=r"not loaded .*no tensors named vision_model\.\*"):
            llm.chat([[{"role": "user", "content": [make_image_part(RED)]}]])


def test_unlisted_host_gets_no_request(server, image_host):
    requests = []
    with start_mock_server(lambda request, _: requests.append(request) or (200, {}, RED)) as url:
        listed_as_user = f"{image_host}@{url.removeprefix('http://')}/"
        for image_url in (url, f"{image_host}/redirect?{url}", listed_as_user):
            response = post_chat(server, make_image_part(image_url))
            assert_error(response, 400, message_part="is not listed in --image-hosts")
    assert not requests


def test_invalid_host_list_fails_startup(tiny_model):
    assert "HOST[:PORT]" in get_startup_error(tiny_model, "--image-hosts", "*.test")


def test_keys_share_nothing_and_audit_counts_image_tokens(server):
    """This is the last test, because the server requires a key once it has one."""
    for key in (server.create_key(), server.create_key()):
        response = post_chat(server, make_image_part(RED), make_text_part(QUESTION), key=key)
        record = server.wait_for_audit_record(response)
        assert record["prompt_tokens"] == response.json()["usage"]["prompt_tokens"]
        assert record["prompt_tokens"] > IMAGE_TOKEN_COUNT
        assert record["cached_tokens"] == 0
        assert not record.get("prompt")
