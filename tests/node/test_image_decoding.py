"""Image files decode to what a viewer shows, within the limits."""

import io
import random
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from tiercel.image_limits import MAX_IMAGE_BYTES
from tiercel.images import ImageError, decode_image, read_image_header

QUADRANT_COLORS = np.array([[(200, 30, 30), (30, 200, 30)], [(30, 30, 200), (128, 128, 128)]])
PICTURE = Image.fromarray(QUADRANT_COLORS.astype(np.uint8)).resize((96, 64), Image.NEAREST)
GREY = PICTURE.convert("L")
GREY_16_BIT = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
PALETTE = PICTURE.quantize(4)


def encode_image(image, format_name, **options):
    image.save(file := io.BytesIO(), format_name, **options)
    return file.getvalue()


def create_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def create_png_chunk(name, data=b""):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def create_png(width, height, *, bit_depth=8, color_type=2, rows=b"", extra_chunks=b""):
    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    chunks = [(b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    start = b"\x89PNG\r\n\x1a\n" + create_png_chunk(b"IHDR", header) + extra_chunks
    return start + b"".join(create_png_chunk(*chunk) for chunk in chunks)


def create_16_bit_png(image, color_type):
    rows = b"".join(
        b"\0" + (row.astype(int) * 257).astype(">u2").tobytes() for row in np.asarray(image)
    )
    return create_png(*image.size, bit_depth=16, color_type=color_type, rows=rows)


def assert_similar(image, expected):
    assert (image.mode, image.size) == ("RGB", expected.size)
    difference = np.asarray(image).astype(int) - np.asarray(expected.convert("RGB"))
    assert np.abs(difference).mean() < 3  # Lossy formats blur the quadrants' edges.


MORE_FRAMES = {"save_all": True, "append_images": [ImageOps.invert(PICTURE)]}
OPAQUE_FILES = {
    "JPEG": (encode_image(PICTURE, "JPEG"), PICTURE),
    "JPEG progressive": (encode_image(PICTURE, "JPEG", progressive=True), PICTURE),
    "JPEG CMYK": (encode_image(PICTURE.convert("CMYK"), "JPEG"), PICTURE),
    "JPEG bad profile": (encode_image(PICTURE.convert("CMYK"), "JPEG", icc_profile=b"x"), PICTURE),
    "JPEG bad EXIF": (encode_image(PICTURE, "JPEG", exif=b"Exif\0\0damaged"), PICTURE),
    "JPEG grey": (encode_image(GREY, "JPEG"), GREY),
    "JPEG with a preview": (encode_image(PICTURE, "MPO", **MORE_FRAMES), PICTURE),
    "JPEG with a video": (
        encode_image(PICTURE, "JPEG") + random.Random(0).randbytes(10**6),
        PICTURE,
    ),
    "PNG 1-bit": (encode_image(GREY.convert("1"), "PNG"), GREY.convert("1")),
    "PNG 16-bit grey": (encode_image(GREY_16_BIT, "PNG"), GREY),
    "PNG 16-bit grey and alpha": (create_16_bit_png(GREY.convert("LA"), 4), GREY),
    "PNG 16-bit RGB": (create_16_bit_png(PICTURE, 2), PICTURE),
    "PNG palette": (encode_image(PALETTE, "PNG"), PICTURE),
    "PNG animated": (encode_image(PICTURE, "PNG", **MORE_FRAMES), PICTURE),
    "WEBP": (encode_image(PICTURE, "WEBP"), PICTURE),
    "WEBP animated": (encode_image(PICTURE, "WEBP", **MORE_FRAMES), PICTURE),
    "GIF animated": (encode_image(PICTURE, "GIF", **MORE_FRAMES), PICTURE),
}


@pytest.mark.parametrize("name", OPAQUE_FILES)
def test_file_decodes_to_its_picture(name):
    data, expected = OPAQUE_FILES[name]
    assert read_image_header(data) == (name.split()[0], *expected.size)
    assert_similar(decode_image(data), expected)


@pytest.mark.parametrize(
    ("image", "format_name"),
    [(PICTURE, "PNG"), (GREY, "PNG"), (GREY_16_BIT, "PNG"), (PALETTE, "PNG"), (PALETTE, "GIF")],
)
def test_transparent_color_becomes_white(image, format_name):
    decoded = decode_image(encode_image(image, format_name, transparency=image.getpixel((0, 0))))
    assert decoded.getpixel((0, 0)) == (255, 255, 255)
    assert decoded.getpixel((95, 63)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("mode", "format_name"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP")]
)
def test_alpha_is_blended_with_white(mode, format_name):
    image = Image.new(mode, (8, 8), "black")
    image.putalpha(64)
    assert_similar(decode_image(encode_image(image, format_name)), Image.new("L", (8, 8), 191))


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation_is_applied(format_name, orientation):
    data = encode_image(PICTURE, format_name, exif=create_exif(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert read_image_header(data)[1:] == expected.size
    assert decode_image(data).tobytes() == expected.tobytes()


def test_cmyk_profile_is_applied():
    # An ICC profile whose 8-bit table maps all colors without black ink to lightness 50.
    identity = bytes(range(256))
    matrix = (np.eye(3) * 2**16).astype(">i4").tobytes()
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix
    table += identity * 4 + bytes([128, 128, 128, 0, 128, 128] * 2**3) + identity * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"scnrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    image = Image.new("CMYK", PICTURE.size, (200, 30, 90, 0))
    data = encode_image(image, "JPEG", icc_profile=profile)
    assert_similar(decode_image(data), Image.new("L", PICTURE.size, 119))


def test_large_jpeg_is_decoded_at_reduced_scale():
    data = encode_image(PICTURE.resize((1600, 800), Image.NEAREST), "JPEG", exif=create_exif(6))
    assert_similar(decode_image(data, (100, 200)), decode_image(data).resize((200, 400)))
    assert decode_image(data, (201, 402)).size == (800, 1600)


def repeat_last_scan(data, count):
    start = data.rindex(b"\xff\xda")
    return data[:start] + data[start:-2] * count + data[-2:]


REJECTED_FILES = {
    "empty": (b"", "unsupported_image_format"),
    "SVG": (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "unsupported_image_format"),
    **{
        name: (encode_image(PICTURE, name), "unsupported_image_format")
        for name in ("BMP", "EPS", "TIFF")
    },
    "header": (b"\x89PNG\r\n\x1a\n" + bytes(50), "invalid_image"),
    "chunks": (create_png(1, 1, extra_chunks=create_png_chunk(b"abCd") * 10**5), "invalid_image"),
    "bytes": (encode_image(PICTURE, "PNG").ljust(MAX_IMAGE_BYTES + 1), "image_too_large"),
    "pixels": (create_png(8192, 8193), "image_too_large"),
    "pixels above Pillow's limit": (create_png(60_000, 60_000), "image_too_large"),
    "side": (create_png(1, 65_536), "image_too_large"),
    "scans": (repeat_last_scan(OPAQUE_FILES["JPEG progressive"][0], 100), "image_too_large"),
}


@pytest.mark.parametrize("function", [read_image_header, decode_image])
@pytest.mark.parametrize("name", REJECTED_FILES)
def test_file_is_rejected_before_decoding(function, name, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    data, code = REJECTED_FILES[name]
    with pytest.raises(ImageError) as error:
        function(data)
    assert error.value.code == code


def test_header_at_the_pixel_limit_is_read_without_decoding(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    assert read_image_header(create_png(8192, 8192)) == ("PNG", 8192, 8192)


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "GIF"])
def test_truncated_file_is_corrupt(format_name):
    data = encode_image(Image.effect_noise((96, 64), 50), format_name)
    with pytest.raises(ImageError, match="is corrupt"):
        decode_image(data[: len(data) * 3 // 4])


@pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")
@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "GIF"])
def test_damaged_file_is_rejected_or_has_the_size_in_its_header(format_name):
    original, generator = encode_image(PICTURE, format_name, exif=create_exif(6)), random.Random(0)
    sizes = []
    for _ in range(100):
        data = bytearray(original)
        data[generator.randrange(len(data))] = generator.randrange(256)
        with suppress(ImageError):
            sizes.append((decode_image(bytes(data)).size, read_image_header(bytes(data))[1:]))
    assert sizes
    assert all(decoded_size == header_size for decoded_size, header_size in sizes)
