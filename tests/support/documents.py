"""Helpers for the tests of text extraction."""

import io

from PIL import Image

from tiercel.documents import get_format_hint
from tiercel.documents.readers import read_document


def extract_text(name, data):
    return read_document(data, get_format_hint(name, ""))


def save_to_bytes(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def make_image_file():
    Image.new("L", (50, 50)).save(file := io.BytesIO(), "PNG")
    file.seek(0)
    return file
