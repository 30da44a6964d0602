"""Reads a PDF: pdfium supplies each character with its position, and `pdf_layout` orders them."""

import ctypes
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pypdfium2
from pypdfium2 import raw

from tiercel.documents import markdown
from tiercel.documents.errors import (
    ScannedPdfError,
    create_corrupt_error,
    create_encrypted_error,
)
from tiercel.documents.pdf_layout import LINE_END_HYPHEN, Segment, format_segments
from tiercel.image_limits import MAX_IMAGE_COUNT

_Box = tuple[float, float, float, float]  # left, bottom, right, top
# Lengths are fractions of a line's height.
_MAX_WORD_GAP, _MIN_WORD_GAP, _MIN_SUPERSCRIPT_RISE, _MIN_SUBSCRIPT_DROP = 0.75, 0.15, 0.15, 0.06
_MIN_IMAGE_COVERAGE = 0.02  # of the page. Smaller images are icons or logos.
_MAX_BLANK_PAGE_PATHS = 4  # for a background or a border
_SAMPLED_CHARACTERS = 50
# A scanner's app may stamp a line of text on the page.
_MIN_SCAN_COVERAGE, _MAX_STAMP_CHARACTERS = 0.5, 200
_RENDERED_SIDE_PIXELS = 1600  # the longer side; 137 dpi for A4
_RENDERED_JPEG_QUALITY = 85
_UNMAPPED_CHARACTER = re.compile("[\0\1\3-\x08\x0e-\x1f\ufffe\uffff]")


def read_pdf(data: bytes) -> str:
    parts, has_text, has_image = [], False, False
    try:
        document = pypdfium2.PdfDocument(data)
        has_xfa = document.get_formtype() == raw.FORMTYPE_XFA_FULL
        document.init_forms()  # This build of pdfium has no JavaScript.
        for number, page in enumerate(document, 1):
            reader = _PageReader(page)
            text = reader.read_text()
            has_text = has_text or bool(text)
            parts.append(text)
            if not text and _has_graphics(page):
                parts.append(f"[Page {number} is an image, and was not read.]")
                has_image = True
            elif _measure_image_coverage(page) >= _MIN_IMAGE_COVERAGE:
                parts.append(f"[Page {number} has an image, which was not read.]")
            if reader.has_unmapped_font():
                parts.append(
                    f"[Page {number} has a font without an encoding. Its text may be wrong.]"
                )
            page.close()
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise create_encrypted_error("PDF") from None
        raise create_corrupt_error("PDF", error) from None
    if has_image and not has_text:
        raise ScannedPdfError("\n\n".join(filter(None, parts)))
    parts += [markdown.format_unread("XFA form")] * has_xfa
    for index in range(document.count_attachments()):
        parts.append(
            markdown.format_unread("Attachment", document.get_attachment(index).get_name())
        )
    return markdown.finish_text("\n\n".join(filter(None, parts)))


def render_scanned_pages(data: bytes, page_numbers: Iterable[int]) -> dict[int, bytes]:
    """Return a JPEG file for each of these pages that is scanned, or none if `data` is no PDF."""
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError:  # Page markers also occur in the text of an email's attachment.
        return {}
    document.init_forms()
    files: dict[int, bytes] = {}
    for number in page_numbers:
        if len(files) == MAX_IMAGE_COUNT:
            break
        if not 1 <= number <= len(document):
            continue
        page = document[number - 1]
        if _is_scanned(page):
            bitmap = page.render(_RENDERED_SIDE_PIXELS / max(page.get_size()))
            bitmap.to_pil().save(file := io.BytesIO(), "JPEG", quality=_RENDERED_JPEG_QUALITY)
            files[number] = file.getvalue()
        page.close()
    return files


def _is_scanned(page: Any) -> bool:
    if text := _PageReader(page).read_text():
        is_stamp = len(text) <= _MAX_STAMP_CHARACTERS
        return is_stamp and _measure_image_coverage(page) >= _MIN_SCAN_COVERAGE
    return _has_graphics(page)


@dataclass
class _OpenSegment:
    """A segment to which characters are being added. Its box excludes scripts."""

    segment: Segment
    baseline: float
    is_rotated: bool  # relative to most of the page's text
    last_box: _Box
    parts: list[str] = field(default_factory=list)
    script: tuple[str, str] = markdown.BASELINE


class _PageReader:
    """Coordinates are rotated so that most of the page's text runs from left to right."""

    def __init__(self, page: Any) -> None:
        self._page, self._text_page = page, page.get_textpage()
        self._handle, self._character_count = self._text_page.raw, self._text_page.count_chars()
        step = self._character_count // _SAMPLED_CHARACTERS + 1
        self._sample = [
            index
            for index in range(0, self._character_count, step)
            if not raw.FPDFText_IsGenerated(self._handle, index)
        ]
        turns = Counter(round(self._get_quarter_turns(index)) % 4 for index in self._sample)
        self._quarter_turns = turns.most_common(1)[0][0] if turns else 0

    def has_unmapped_font(self) -> bool:
        count = sum(raw.FPDFText_HasUnicodeMapError(self._handle, item) for item in self._sample)
        return bool(count > len(self._sample) / 4)

    def read_text(self) -> str:
        segments, trailing_lines = [], []
        for item in self._iter_segments():
            # pdfium returns a character outside the Basic Multilingual Plane as two surrogates.
            data = "".join(item.parts).encode("utf-16", "surrogatepass")
            item.segment.text = _UNMAPPED_CHARACTER.sub("\ufffd", data.decode("utf-16", "replace"))
            if item.is_rotated:
                trailing_lines.append(item.segment.text)
            else:
                segments.append(item.segment)
        for index in range(raw.FPDFPage_GetAnnotCount(self._page)):
            annotation = raw.FPDFPage_GetAnnot(self._page, index)
            if not raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN:
                if segment := self._read_placed_annotation(annotation):
                    segments.append(segment)
                else:
                    trailing_lines.append(_read_comment(annotation))
            raw.FPDFPage_CloseAnnot(annotation)
        text = "\n".join(filter(None, [format_segments(segments), *trailing_lines]))
        return text.replace(LINE_END_HYPHEN + "\n", "").replace(LINE_END_HYPHEN, "-")

    def _get_quarter_turns(self, index: int) -> float:
        """Return the clockwise angle of a character, in units of 90 degrees."""
        return float(raw.FPDFText_GetCharAngle(self._handle, index)) / (math.pi / 2)

    def _rotate_box(self, box: _Box) -> _Box:
        left, bottom, right, top = box
        for _ in range(self._quarter_turns):
            left, bottom, right, top = -top, left, -bottom, right
        return left, bottom, right, top

    def _get_baseline(self, index: int) -> float:
        x, y = ctypes.c_double(), ctypes.c_double()
        raw.FPDFText_GetCharOrigin(self._handle, index, x, y)
        return self._rotate_box((x.value, y.value, x.value, y.value))[1]

    def _iter_segments(self) -> Iterator[_OpenSegment]:
        """Split the characters, in pdfium's order, wherever a line ends or has a wide gap."""
        handle, rectangle = self._handle, raw.FS_RECTF()
        page_left, page_bottom, page_right, page_top = self._page.get_bbox()
        current, separator = None, ""
        for index in range(self._character_count):
            character = chr(min(raw.FPDFText_GetUnicode(handle, index), 0x10FFFF))
            if character.isspace():
                separator = character
                continue
            raw.FPDFText_GetLooseCharBox(handle, index, rectangle)
            box = left, bottom, right, top = (
                rectangle.left,
                rectangle.bottom,
                rectangle.right,
                rectangle.top,
            )
            if right < page_left or left > page_right or top < page_bottom or bottom > page_top:
                continue
            if self._quarter_turns:
                box = self._rotate_box(box)
            if not (current and self._extend_segment(current, index, box, separator)):
                if current:
                    yield current
                angle = (self._get_quarter_turns(index) - self._quarter_turns + 2) % 4 - 2
                is_rotated = abs(angle) > 0.25  # Slanted text has an angle of up to 20 degrees.
                current = _OpenSegment(Segment(*box), self._get_baseline(index), is_rotated, box)
            current.last_box, separator = box, ""
            current.parts.append(current.script[0] + character + current.script[1])
        if current:
            yield current

    def _extend_segment(self, current: _OpenSegment, index: int, box: _Box, separator: str) -> bool:
        """Prepare `current` for the character `index`, and return whether that belongs to it."""
        left, bottom, right, top = box
        segment, (last_left, last_bottom, last_right, last_top) = current.segment, current.last_box
        height = segment.top - segment.bottom
        gap = max(left - last_right, last_left - right)  # Right-to-left text runs backwards.
        if current.is_rotated:
            if max(gap, bottom - last_top, last_bottom - top) > max(height, right - left):
                return False
        elif gap > _MAX_WORD_GAP * height and not segment.left <= left < segment.right:
            return False
        elif (bottom, top) != (last_bottom, last_top):
            baseline = self._get_baseline(index)
            rise, size = (
                (baseline - current.baseline) / (height or 1),
                (top - bottom) / (height or 1),
            )
            if abs(rise) > 0.55 or not 0.4 < size < 2.5:
                return False
            current.script = markdown.BASELINE
            if size > 1.1:  # The segment may have started with a footnote's number.
                segment.bottom, segment.top, current.baseline = bottom, top, baseline
            elif rise > _MIN_SUPERSCRIPT_RISE:
                current.script = markdown.SUPERSCRIPT
            elif rise < -_MIN_SUBSCRIPT_DROP and size < 0.9:
                current.script = markdown.SUBSCRIPT
        # pdfium takes the start or the end of a script for a line break.
        if separator not in ("", "\n") or (separator and gap > _MIN_WORD_GAP * height):
            current.parts.append(" ")
        segment.left, segment.right = min(segment.left, left), max(segment.right, right)
        return True

    def _read_placed_annotation(self, annotation: Any) -> Segment | None:
        """Return a form field's value or a text box, which are part of the page's layout."""
        subtype, form, text = raw.FPDFAnnot_GetSubtype(annotation), self._page.formenv, ""
        if subtype == raw.FPDF_ANNOT_FREETEXT:
            text = _read_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        elif subtype == raw.FPDF_ANNOT_WIDGET and not form:  # The document's form is missing.
            text = _read_string(raw.FPDFAnnot_GetStringValue, annotation, b"V")
        elif subtype == raw.FPDF_ANNOT_WIDGET:
            field_type = raw.FPDFAnnot_GetFormFieldType(form, annotation)
            if field_type in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
                text = markdown.format_checkbox(bool(raw.FPDFAnnot_IsChecked(form, annotation)))
            else:
                text = _read_string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)
        if not text.strip():
            return None
        raw.FPDFAnnot_GetRect(annotation, rectangle := raw.FS_RECTF())
        left, right = sorted((rectangle.left, rectangle.right))
        bottom, top = sorted((rectangle.bottom, rectangle.top))
        return Segment(*self._rotate_box((left, bottom, right, top)), " ".join(text.split()), True)


def _read_comment(annotation: Any) -> str:
    if raw.FPDFAnnot_GetSubtype(annotation) in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
        return ""
    author, text = (
        _read_string(raw.FPDFAnnot_GetStringValue, annotation, key) for key in (b"T", b"Contents")
    )
    return markdown.format_comment(author, text)


def _read_string(function: Callable[..., int], *arguments: Any) -> str:
    """Call a pdfium function that fills a buffer with UTF-16 and returns the size that it needs."""
    size = function(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    function(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0")


def _has_graphics(page: Any) -> bool:
    path_count = sum(1 for _ in page.get_objects([raw.FPDF_PAGEOBJ_PATH]))
    return path_count > _MAX_BLANK_PAGE_PATHS or any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))


def _measure_image_coverage(page: Any) -> float:
    """Return the total area of the images on `page`, as a fraction of its area."""
    area = 0.0
    for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        scale = 1.0
        while image is not None:  # An image is a unit square, which each enclosing form transforms.
            a, b, c, d, _, _ = image.get_matrix().get()
            scale, image = scale * abs(a * d - b * c), image.container
        area += scale
    return float(area / (page.get_width() * page.get_height() or 1))
