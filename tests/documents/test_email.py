"""Email messages and their attachments."""

from email.message import EmailMessage

import pytest

from bench.document_samples import REPORT_GENERATORS, SENTENCE
from tests.support.documents import extract_text, make_image_file


def create_message(subject, text, **options):
    message = EmailMessage()
    message["From"], message["Subject"] = "Zoë <z@example.org>", subject
    message.set_content(text, **options)
    return message


@pytest.mark.parametrize("name", ["a.eml", "no-suffix"])
@pytest.mark.parametrize("transfer_encoding", ["base64", "quoted-printable", "8bit"])
@pytest.mark.parametrize("charset", ["utf-8", "iso-8859-15"])
def test_headers_and_body_are_decoded(name, transfer_encoding, charset):
    message = create_message("Prüfung", "Grüße, 250 €.", cte=transfer_encoding, charset=charset)
    expected = "From: Zoë <z@example.org>\nSubject: Prüfung\n\nGrüße, 250 €."
    assert extract_text(name, message.as_bytes()) == expected


def test_raw_utf8_is_decoded_despite_missing_or_wrong_charset():
    data = "Subject: Prüfung\nContent-Type: text/plain; charset=us-ascii\n\nGrüße".encode()
    assert extract_text("a.eml", data) == "Subject: Prüfung\n\nGrüße"


def test_one_alternative_and_every_attachment_is_read_or_marked():
    message = create_message("Report", "plain")
    message.add_alternative("<p>10<sup>6</sup>", subtype="html")
    message.add_attachment(make_image_file().read(), "image", "png", filename="a.png")
    message.add_attachment(b"%PDF-1.4", "application", "pdf", filename="cut.pdf")
    message.add_attachment(create_message("Earlier", "inner"))
    message.add_attachment(REPORT_GENERATORS["docx"](1), "application", "zip", filename="b.docx")
    parts = extract_text("a.eml", message.as_bytes()).split("\n\n")
    assert parts[1:3] == ["10^6", "[Image, not read: a.png]"]
    assert parts[3].startswith("[Attachment cut.pdf, not read: The PDF is corrupt")
    assert parts[4:8] == [
        *("[Attached message]", "From: Zoë <z@example.org>\nSubject: Earlier", "inner"),
        "[Attachment b.docx]",
    ]
    assert parts[8].startswith(SENTENCE)


def test_header_that_starts_with_a_file_signature_is_text():
    data = b"Subject: %PDF-1.4 is rejected\n\nWhy?"
    assert extract_text("a.eml", data) == data.decode()


def test_style_sheets_and_fonts_of_a_saved_page_are_omitted():
    message = create_message("Page", "<p>Text", subtype="html")
    message.add_related("p { color: red }", "css")
    message.add_related(b"wOF2\0\1\0\0", "font", "woff2")
    message.add_attachment("b { }", "css", filename="a.css")
    parts = extract_text("a.mhtml", message.as_bytes()).split("\n\n")
    assert parts[1:] == ["Text", "[Attachment a.css]", "b { }"]
