"""Generates a report in each document format. Each of its sections has prose and a table."""

import io
import zipfile
from collections.abc import Callable
from email.message import EmailMessage

SENTENCE = "The café in Köln sold more than it did in the year before."
HEADER = ["Item", "Debit", "Credit"]
_PROSE = " ".join([SENTENCE] * 25)
_ROW_COUNT = 20
_ODF_NAMESPACES = " ".join(
    f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
    for prefix, name in {
        **{name: name for name in ("office", "style", "text", "table", "form")},
        "draw": "drawing",
    }.items()
)


def list_rows(section: int) -> list[list[str]]:
    """Return the rows of one section's table. Each has either a debit or a credit."""
    amounts = (str(1000 + section * _ROW_COUNT + index) for index in range(_ROW_COUNT))
    return [
        ["Rent", amount, ""] if index % 2 else ["Salary", "", amount]
        for index, amount in enumerate(amounts)
    ]


def make_zip(parts: dict[str, str]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in parts.items():
            archive.writestr(path, content)
    return file.getvalue()


def package_odt(body: str, styles: str = "") -> bytes:
    """Return an ODT file. `styles` is the content of its part styles.xml."""
    content = f"<office:body><office:text>{body}</office:text></office:body>"
    template = f"<office:document-{{0}} {_ODF_NAMESPACES}>{{1}}</office:document-{{0}}>"
    return make_zip(
        {
            "mimetype": "application/vnd.oasis.opendocument.text",
            "content.xml": template.format("content", content),
            "styles.xml": template.format("styles", styles),
        }
    )


def _format_sections(section_count: int, section: str, row: str, cell: str) -> str:
    """Fill in templates: `section` takes prose and rows, `row` takes cells, and `cell` text."""
    tables = (
        "".join(
            row % "".join(cell % text for text in cells) for cells in [HEADER, *list_rows(index)]
        )
        for index in range(section_count)
    )
    return "".join(section % (_PROSE, table) for table in tables)


def _make_html(section_count: int) -> bytes:
    body = _format_sections(section_count, "<p>%s<table>%s</table>\n", "<tr>%s\n", "<td>%s")
    return f"<!doctype html>\n{body}".encode()


def _make_docx(section_count: int) -> bytes:
    paragraph = "<w:p><w:r><w:t>%s</w:t></w:r></w:p>"
    section, cell = paragraph + "<w:tbl>%s</w:tbl>", f"<w:tc>{paragraph}</w:tc>"
    body = _format_sections(section_count, section, "<w:tr>%s</w:tr>", cell)
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    document = f'<w:document xmlns:w="{namespace}"><w:body>{body}</w:body></w:document>'
    return make_zip({"word/document.xml": document})


def _make_odt(section_count: int) -> bytes:
    section = "<text:p>%s</text:p><table:table>%s</table:table>"
    row = "<table:table-row>%s</table:table-row>"
    cell = "<table:table-cell><text:p>%s</text:p></table:table-cell>"
    return package_odt(_format_sections(section_count, section, row, cell))


def _make_rtf(section_count: int) -> bytes:
    row = "\\trowd\\cellx2000\\cellx4000\\cellx6000 %s\\row\n"
    body = _format_sections(section_count, "\\pard %s\\par\n%s", row, r"\pard\intbl %s\cell")
    escaped = "".join(item if item.isascii() else f"\\'{ord(item):x}" for item in body)
    return rf"{{\rtf1\ansi\ansicpg1252 {escaped}}}".encode()


def _make_eml(section_count: int) -> bytes:
    message = EmailMessage()
    message["Subject"] = "Report"
    message.set_content(_make_html(section_count).decode(), "html", cte="quoted-printable")
    return message.as_bytes()


def _make_xlsx(section_count: int) -> bytes:
    import openpyxl

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("Report")
    for index in range(section_count):
        for row in [[_PROSE], HEADER, *list_rows(index)]:
            sheet.append([int(text) if text.isdigit() else text or None for text in row])
    workbook.save(file := io.BytesIO())
    return file.getvalue()


def _make_pptx(section_count: int) -> bytes:
    import pptx
    from pptx.util import Inches

    presentation, box = pptx.Presentation(), [Inches(1)] * 4
    for index in range(section_count):
        shapes = presentation.slides.add_slide(presentation.slide_layouts[6]).shapes
        shapes.add_textbox(*box).text = _PROSE
        rows = [HEADER, *list_rows(index)]
        table = shapes.add_table(len(rows), len(HEADER), *box).table
        for cell, text in zip(
            table.iter_cells(), (text for row in rows for text in row), strict=True
        ):
            cell.text = text
    presentation.save(file := io.BytesIO())
    return file.getvalue()


def _make_pdf(section_count: int) -> bytes:
    from reportlab.pdfgen.canvas import Canvas

    canvas = Canvas(file := io.BytesIO())
    for index in range(section_count):
        for line_index, row in enumerate([*[[SENTENCE]] * 25, HEADER, *list_rows(index)]):
            for column, text in enumerate(row):
                canvas.drawString(50 + 100 * column, 800 - 15 * line_index, text)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


# By file suffix. Each function takes the number of sections.
REPORT_GENERATORS: dict[str, Callable[[int], bytes]] = {
    "pdf": _make_pdf,
    "docx": _make_docx,
    "xlsx": _make_xlsx,
    "pptx": _make_pptx,
    "odt": _make_odt,
    "rtf": _make_rtf,
    "html": _make_html,
    "eml": _make_eml,
}
