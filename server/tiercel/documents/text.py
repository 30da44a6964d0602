"""Decodes a text file."""

from tiercel.documents.errors import DocumentError, create_unsupported_error

# chardet's confidence is 0.05 or more for prose, and much lower in every encoding for names and
# prices. A near tie at low confidence resolves to the encoding that Excel writes in most locales.
_DEFAULT_ENCODING, _LOW_CONFIDENCE, _MIN_CONFIDENCE = "Windows-1252", 0.03, 0.01


def decode_text(data: bytes) -> str:
    import chardet

    # DOS, Mac and rare ISO code pages are excluded: they outscore Windows-1252 on its own files.
    candidates = chardet.detect_all(
        data,
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO,
        exclude_encodings=[f"iso8859-{part}" for part in (3, 4, 10, 14, 16)],
        max_bytes=len(data) or 1,
        prefer_superset=True,
    )
    confidences = {candidate["encoding"]: candidate["confidence"] for candidate in candidates}
    encoding, confidence = candidates[0]["encoding"], candidates[0]["confidence"]
    if encoding is None:
        media_type = candidates[0]["mime_type"]
        is_known = media_type not in (None, "application/octet-stream", "text/plain")
        raise create_unsupported_error(
            f"of the type {media_type}" if is_known else "not text in a known encoding"
        )
    if not encoding.lower().startswith("utf") and _is_damaged_utf8(data):
        encoding = "utf-8"
    elif confidence < _LOW_CONFIDENCE:
        if confidences.get(_DEFAULT_ENCODING, 0) >= confidence / 2:
            encoding = _DEFAULT_ENCODING
        elif confidence < _MIN_CONFIDENCE:
            raise DocumentError(
                "file_corrupt", "The text's encoding is ambiguous. Save it as UTF-8."
            )
    return data.decode(encoding, "replace")


def _is_damaged_utf8(data: bytes) -> bool:
    """Return whether `data` is UTF-8 except for a few invalid bytes.

    chardet excludes UTF-8 after one invalid byte, and any other encoding would corrupt the rest.
    """
    valid_text = data.decode(errors="ignore")
    multibyte_count = len(valid_text) - len(valid_text.encode("ascii", "ignore"))
    return multibyte_count > len(data) - len(valid_text.encode())
