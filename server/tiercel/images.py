"""Checks an image file against the limits, and decodes it to the RGB pixels that a viewer shows."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from tiercel.errors import get_first_line
from tiercel.image_limits import MAX_IMAGE_BYTES

MAX_IMAGE_PIXELS = 2**26
MAX_IMAGE_SIDE = 2**16 - 1  # Resizing holds the original number of rows at the new width.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8")
_MAX_JPEG_SCANS = 100  # A scan of a few bytes takes a pass over the image. Encoders write about 10.
_JPEG_SCAN_MARKER = b"\xff\xda\x00"  # with the high byte of the segment's length
_MAX_HEADER_READS, _MAX_PIXEL_READS = 2**14, 2**17
_MIN_OVERSAMPLING = 2  # of a JPEG decoded at a reduced scale, relative to the size that is needed
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS_ORIENTATION = 5

Size = tuple[int, int]  # width, height


class ImageError(ValueError):
    """An image is rejected. `code` is an API error code."""

    def __init__(self, message: str, code: str = "invalid_image") -> None:
        super().__init__(message)
        self.code = code


class ImageHeader(NamedTuple):
    """The size is that of the upright image."""

    format: str
    width: int
    height: int


def has_image_signature(data: bytes) -> bool:
    """Return whether `data` starts like a file in one of IMAGE_FORMATS."""
    return data.startswith(_SIGNATURES) or (data[:4], data[8:12]) == (b"RIFF", b"WEBP")


def read_image_header(data: bytes) -> ImageHeader:
    """Check the format and the limits without decoding pixels. Raises ImageError."""
    with _open_image(data) as image:
        width, height = _orient_size(image.size, _read_orientation(image))
        # A camera's JPEG with a preview or a gain map opens as MPO.
        return ImageHeader("JPEG" if image.format == "MPO" else str(image.format), width, height)


def decode_image(data: bytes, min_size: Size | None = None) -> Image.Image:
    """Return the first frame as upright RGB on a white background. Raises ImageError.

    A JPEG much larger than `min_size`, the upright size that the caller resizes to, is decoded at
    1/2, 1/4 or 1/8 scale.
    """
    with _open_image(data) as image:
        orientation = _read_orientation(image)
        if min_size:
            width, height = _orient_size(min_size, orientation)
            image.draft(None, (_MIN_OVERSAMPLING * width, _MIN_OVERSAMPLING * height))
        image.load()
        rgb = _convert_to_rgb(image)
    transpose = _ORIENTATION_TRANSPOSES.get(orientation)
    return rgb if transpose is None else rgb.transpose(transpose)


class _ReadLimitedStream(io.BytesIO):
    """Pillow parses chunks in Python, so millions of empty ones would hold the GIL for seconds."""

    remaining_reads = _MAX_HEADER_READS

    def read(self, size: int | None = -1) -> bytes:
        self.remaining_reads -= 1
        if self.remaining_reads < 0:
            raise ImageError("The image is corrupt: it has too many chunks or padding bytes.")
        return super().read(size)


@contextmanager
def _open_image(data: bytes) -> Iterator[Image.Image]:
    """Also convert the errors of decoding in the `with` block to ImageError."""
    if len(data) > MAX_IMAGE_BYTES:
        raise _create_size_error(f"has {len(data):,} bytes", f"{MAX_IMAGE_BYTES >> 20} MiB")
    if not has_image_signature(data):
        message = "The image is not a JPEG, PNG, WebP or GIF file; convert it to one of these."
        raise ImageError(message, "unsupported_image_format")
    try:
        image = Image.open(stream := _ReadLimitedStream(data), formats=IMAGE_FORMATS)
        stream.remaining_reads = _MAX_PIXEL_READS
        _check_decoding_cost(image, data)
        yield image
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise _create_size_error("has too many pixels", f"{MAX_IMAGE_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ImageError("The image is corrupt: its header is not valid.") from None
    except Exception as error:  # Pillow's parsers raise many types for malformed input.
        raise ImageError(f"The image is corrupt: {get_first_line(error)[:200]}.") from None


def _check_decoding_cost(image: Image.Image, data: bytes) -> None:
    if image.width * image.height > MAX_IMAGE_PIXELS or max(image.size) > MAX_IMAGE_SIDE:
        raise _create_size_error(
            f"has {image.width} x {image.height} pixels",
            f"{MAX_IMAGE_PIXELS:,} pixels, and {MAX_IMAGE_SIDE:,} on a side",
        )
    if image.format in ("JPEG", "MPO") and data.count(_JPEG_SCAN_MARKER) > _MAX_JPEG_SCANS:
        raise _create_size_error("has too many JPEG scans", str(_MAX_JPEG_SCANS))


def _create_size_error(description: str, limit: str) -> ImageError:
    return ImageError(f"The image {description}; the limit is {limit}.", "image_too_large")


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if it is absent or malformed, as viewers assume."""
    with suppress(Exception):
        # PngImageFile's override decodes the pixels to find EXIF data after them.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in _ORIENTATION_TRANSPOSES:
            return int(orientation)
    return 1


def _orient_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= _FIRST_SIDEWAYS_ORIENTATION else size


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":
        image = _reduce_to_8_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # Viewers ignore a malformed profile.
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            image = converted or image
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _reduce_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit greyscale, which `convert` would clip at 255."""
    levels = [level >> 8 for level in range(2**16)]
    if (transparent_level := image.info.get("transparency")) is not None:
        levels[transparent_level] = 255
    reduced = image.convert("I").point(levels, "L")
    reduced.info.pop("transparency", None)
    return reduced
