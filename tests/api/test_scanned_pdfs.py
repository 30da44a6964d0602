"""A scanned page reaches a vision model as an image, and a text model as a marker."""

import base64
import io
import json

import pytest
from PIL import Image, ImageDraw
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from bench.cases import VISION_MODEL
from tests.support.server import assert_error, start_server
from tiercel.models.source import resolve_model_directory

IMAGE_TOKEN_COUNT = 67  # one tile of 64 tokens, and its markup


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_model):
    """The model `vision` is SmolVLM with one tile for each image."""
    directory = tmp_path_factory.mktemp("unsplit")
    for path in resolve_model_directory(VISION_MODEL).iterdir():
        if path.name == "preprocessor_config.json":
            fields = json.loads(path.read_text()) | {"do_image_splitting": False}
            (directory / path.name).write_text(json.dumps(fields))
        else:
            (directory / path.name).symlink_to(path)
    models = [f"vision={directory}", f"text={tiny_model}"]
    with start_server(*models, "--context", "1024", "--kv-mib", "128") as server:
        yield server


def make_pdf(*pages):
    """Each page is its text, or None for a scan of the word INVOICE."""
    scan = Image.new("L", (600, 600), "white")
    ImageDraw.Draw(scan).text((300, 300), "INVOICE", anchor="mm", font_size=110)
    canvas = Canvas(io.BytesIO(), pagesize=(600, 600))
    for text in pages:
        if text is None:
            canvas.drawImage(ImageReader(scan), 0, 0)
        else:
            canvas.drawString(50, 500, text)
        canvas.showPage()
    return canvas.getpdfdata()


def encode_inline(data):
    return {"file_data": base64.b64encode(data).decode()}


def post_chat(server, model, file):
    content = [{"type": "file", "file": file}, {"type": "text", "text": "Which word is shown?"}]
    body = {"model": model, "messages": [{"role": "user", "content": content}]}
    return server.http.post(
        "/v1/chat/completions", json=body | {"temperature": 0, "max_tokens": 12}
    )


@pytest.mark.parametrize("is_uploaded", [False, True])
def test_only_a_vision_model_reads_a_scanned_pdf(server, is_uploaded):
    data = make_pdf(None)
    file = encode_inline(data)
    if is_uploaded:
        file = {"file_id": server.client.files.create(file=("a.pdf", data), purpose="user_data").id}
    completion = post_chat(server, "vision", file).json()
    assert "invoice" in completion["choices"][0]["message"]["content"].lower()
    assert_error(post_chat(server, "text", file), 400, code="file_scanned")


def test_pdf_with_text_gives_each_model_what_it_can_read(server):
    pdf = encode_inline(make_pdf("One", None, "Three"))
    text = encode_inline(b"One\n\n[Page 2 is an image, and was not read.]\n\nThree")

    def count_tokens(model, file):
        return post_chat(server, model, file).json()["usage"]["prompt_tokens"]

    assert count_tokens("text", pdf) == count_tokens("text", text)
    assert count_tokens("vision", text) < IMAGE_TOKEN_COUNT < count_tokens("vision", pdf)


def test_too_many_scanned_pages_are_rejected(server):
    response = post_chat(server, "vision", encode_inline(make_pdf(*[None] * 101)))
    assert_error(response, 400, code="too_many_images", message_part="101 scanned pages")
