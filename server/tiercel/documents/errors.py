"""The errors with which a document is rejected."""

SUPPORTED_FORMATS = "Tiercel reads PDF, DOCX, XLSX, PPTX, ODT, RTF, EML, HTML and plain text."


class DocumentError(Exception):
    """A document cannot be read. The arguments are an API error code and a message."""


class ScannedPdfError(DocumentError):
    """A PDF has only scanned pages. `text` has their markers, for a model that takes images."""

    def __init__(self, text: str) -> None:
        super().__init__(*create_scanned_error("PDF").args)
        self.text = text


def create_corrupt_error(format_name: str, cause: object) -> DocumentError:
    description = str(cause)[:200].rstrip(".")
    return DocumentError("file_corrupt", f"The {format_name} is corrupt: {description}.")


def create_encrypted_error(format_name: str) -> DocumentError:
    return DocumentError("file_encrypted", f"The {format_name} is encrypted; remove its password.")


def create_scanned_error(format_name: str) -> DocumentError:
    return DocumentError(
        "file_scanned", f"The {format_name} is scanned: it has images and no text. Run OCR on it."
    )


def create_unsupported_error(description: str) -> DocumentError:
    return DocumentError("unsupported_file", f"The file is {description}. {SUPPORTED_FORMATS}")
