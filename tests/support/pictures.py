"""Pictures whose content a vision model can name, and the content parts that carry them."""

import base64
import io

from PIL import Image, ImageDraw


def draw_circle(color, size=(256, 256)):
    """Return a PNG file with a circle on a white background."""
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] // 2, size[1] // 2), min(size) // 3, color)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def encode_data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def make_image_part(source, **fields):
    """`source` is a file's content or a URL."""
    url = source if isinstance(source, str) else encode_data_url(source)
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def make_text_part(text):
    return {"type": "text", "text": text}
