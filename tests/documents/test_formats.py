"""What holds for every document format."""

import pytest

from bench.document_samples import REPORT_GENERATORS, SENTENCE, list_rows, make_zip
from tests.support.documents import extract_text
from tiercel.documents.errors import DocumentError

COMPOUND_FILE = b"\xd0\xcf\x11\xe0"


@pytest.mark.parametrize("suffix", REPORT_GENERATORS)
def test_report_is_read_with_or_without_a_file_name(suffix):
    data = REPORT_GENERATORS[suffix](2)
    text = extract_text(f"report.{suffix}", data)
    assert text.count(SENTENCE) == 50
    rows = [line for line in text.split("\n") if line.startswith(("| Rent", "| Salary"))]
    assert rows == [f"| {' | '.join(row)} |" for index in range(2) for row in list_rows(index)]
    assert extract_text("", data) == text


@pytest.mark.parametrize("suffix", ["pdf", "docx", "xlsx", "pptx", "odt", "rtf"])
def test_truncated_file_is_rejected_by_name(suffix):
    data = REPORT_GENERATORS[suffix](1)
    with pytest.raises(DocumentError, match=f"file_corrupt.*The {suffix.upper()} is corrupt"):
        extract_text(f"report.{suffix}", data[: len(data) // 2])


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (COMPOUND_FILE + "WordDocument".encode("utf-16-le"), "DOC"),
        (COMPOUND_FILE + "Workbook".encode("utf-16-le"), "XLS"),
        (COMPOUND_FILE + "__substg1.0_".encode("utf-16-le"), "MSG"),
        (make_zip({"mimetype": "application/vnd.oasis.opendocument.spreadsheet"}), "ODS"),
        (make_zip({"a.txt": "a"}), "ZIP"),
        (b"\x89PNG\r\n\x1a\n" + bytes(100), "image/png"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_format_is_rejected_by_name(data, name):
    with pytest.raises(DocumentError, match=rf"unsupported_file.*The file is [^.]*\b{name}\b"):
        extract_text("upload", data)


def test_external_entity_is_not_loaded(tmp_path):
    (path := tmp_path / "other.txt").write_text("content of another file")
    document = (
        f'<!DOCTYPE document [<!ENTITY other SYSTEM "{path.as_uri()}">]>'
        '<document xmlns="http://schemas.openxmlformats.org/wordprocessingml/2006/main">'
        "<body><p><r><t>Own text&other;</t></r></p></body></document>"
    )
    text = extract_text("a.docx", make_zip({"word/document.xml": document}))
    assert text.startswith("Own text")
    assert "another file" not in text
