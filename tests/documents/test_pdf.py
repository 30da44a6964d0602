"""The layout, forms and images of PDF files that ReportLab writes."""

import io

import pytest
from PIL import Image
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Frame, Paragraph, Table

from tests.support.documents import extract_text, make_image_file
from tiercel.documents import PAGE_IMAGE_MARKER
from tiercel.documents.pdf import render_scanned_pages


@pytest.fixture
def canvas():
    return Canvas(io.BytesIO())


def read_canvas(canvas):
    canvas.showPage()
    return extract_text("a.pdf", canvas.getpdfdata())


@pytest.mark.parametrize("right_offset", [0, 7])
@pytest.mark.parametrize("angle", [0, 90, 180, 270])
def test_interleaved_columns_are_read_in_turn(canvas, right_offset, angle):
    left, right = (
        [f"the {side} column has line {index} here" for index in range(6)] for side in "AB"
    )
    title = "A title that is long enough to cross the gutter between both"
    canvas.translate(300, 400)
    canvas.rotate(angle)
    canvas.drawString(-250, 220, title)
    for index, lines in enumerate(zip(left, right, strict=True)):
        canvas.drawString(-250, 200 - 14 * index, lines[0])
        canvas.drawString(0, 200 - 14 * index - right_offset, lines[1])
    assert list(filter(None, read_canvas(canvas).split("\n"))) == [title, *left, *right]


@pytest.mark.parametrize("alignment", ["LEFT", "RIGHT"])
def test_table_keeps_empty_cells(canvas, alignment):
    rows = [["Item", "Debit", "Credit"], ["Rent of flat", "900", ""], ["Salary", "", "3,000"]]
    table = Table(rows, 120, style=[("ALIGN", (1, 1), (-1, -1), alignment)])
    closing = Paragraph("Thanks.", getSampleStyleSheet()["Normal"])
    Frame(100, 500, 375, 200).addFromList([table, closing], canvas)
    assert read_canvas(canvas) == (
        "| Item | Debit | Credit |\n| --- | --- | --- |\n| Rent of flat | 900 |  |\n"
        "| Salary |  | 3,000 |\n\nThanks."
    )


def test_scripts_and_list_labels_stay_in_their_line(canvas):
    style = getSampleStyleSheet()["Normal"]
    paragraph = Paragraph("10<super>-6</super> g of H<sub>2</sub>O, <b>pure</b>", style)
    Frame(50, 700, 400, 40).addFromList([paragraph], canvas)
    for index in (1, 2):
        canvas.drawString(50, 500 - 14 * index, f"{index}.")
        canvas.drawString(90, 500 - 14 * index, "item")
    assert read_canvas(canvas) == "10^-6 g of H_2O, pure\n\n1. item\n2. item"


def test_form_values_and_comments_are_read(canvas):
    for index, label in enumerate(["Name:", "Approved:", "Rejected:"]):
        canvas.drawString(50, 700 - 20 * index, label)
    canvas.acroForm.textfield(name="n", value="Zoë Doe", x=150, y=695, height=18)
    canvas.acroForm.checkbox(name="a", checked=True, x=150, y=677, size=14)
    canvas.acroForm.checkbox(name="r", checked=False, x=150, y=657, size=14)
    canvas.textAnnotation("Check this", Rect=(50, 500, 70, 520))
    expected = "Name: Zoë Doe\nApproved: ☒\nRejected: ☐\n[Comment: Check this]"
    assert read_canvas(canvas) == expected


@pytest.mark.parametrize(("size", "is_marked"), [(500, True), (30, False)])
def test_image_beside_text_is_marked_unless_it_is_small(canvas, size, is_marked):
    canvas.drawImage(ImageReader(make_image_file()), 40, 40, size, size)
    canvas.drawString(50, 20, "Scanned with a phone")
    marker = "\n\n[Page 1 has an image, which was not read.]"
    assert read_canvas(canvas) == "Scanned with a phone" + marker * is_marked


def test_only_scanned_pages_are_rendered(canvas):
    pages = [(500, ""), (0, "Text"), (580, "Scanned with a phone"), (200, "A figure's caption")]
    for image_size, text in pages:
        if image_size:
            canvas.drawImage(ImageReader(make_image_file()), 5, 5, image_size, image_size)
        canvas.drawString(50, 700, text)
        canvas.showPage()
    data = canvas.getpdfdata()
    assert PAGE_IMAGE_MARKER.findall(extract_text("a.pdf", data)) == ["1", "3", "4"]
    files = render_scanned_pages(data, range(6))
    assert list(files) == [1, 3]
    page = Image.open(io.BytesIO(files[1]))
    assert page.size == pytest.approx((1131, 1600), abs=1)
    assert (page.getpixel((500, 100)), page.getpixel((500, 1200))) == ((255,) * 3, (0,) * 3)
    assert render_scanned_pages(b"An email", [1]) == {}
