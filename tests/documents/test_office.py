"""DOCX, XLSX, PPTX, ODT and RTF. The first three are written by their formats' own libraries."""

import datetime
import io

import docx
import openpyxl
import pptx
import pytest
import xlsxwriter
from docx.enum.style import WD_STYLE_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.comments import Comment
from pptx.chart.data import CategoryChartData, XyChartData
from pptx.enum.chart import XL_CHART_TYPE

from bench.document_samples import package_odt
from tests.support.documents import extract_text, make_image_file, save_to_bytes
from tiercel.documents.errors import DocumentError

BOX = [pptx.util.Inches(1)] * 4


def read_word_paragraph(content):
    document = docx.Document()
    document.element.body.insert(0, parse_xml(f"<w:p {nsdecls('w', 'm')}>{content}</w:p>"))
    return extract_text("a.docx", save_to_bytes(document))


def make_run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def make_form_field(data):
    return (
        f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar></w:r>'
        "<w:r><w:instrText>FORMCHECKBOX</w:instrText></w:r>"
        '<w:r><w:fldChar w:fldCharType="end"/></w:r>'
    )


def make_math_run(text):
    return f"<m:r><m:t>{text}</m:t></m:r>"


RAISED, LOWERED = (f'<w:vertAlign w:val="{name}script"/>' for name in ("super", "sub"))
WORD_PARAGRAPHS = {
    "10^-6 g": make_run("10") + make_run("-", RAISED) + make_run("6 ", RAISED) + make_run("g"),
    "H_2O": make_run("H") + make_run("2", LOWERED) + make_run("O"),
    "ac": make_run("a") + make_run("b", "<w:vanish/>") + make_run("c", '<w:vanish w:val="0"/>'),
    "☒☐": (
        make_form_field('<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>')
        + make_form_field('<w:checkBox><w:default w:val="1"/><w:checked w:val="0"/></w:checkBox>')
    ),
    "blue": make_form_field(
        '<w:ddList><w:result w:val="1"/>'
        '<w:listEntry w:val="red"/><w:listEntry w:val="blue"/></w:ddList>'
    ),
    "3 May": f'<w:fldSimple w:instr="DATE">{make_run("3 May")}</w:fldSimple>',
    r"$\frac{a}{b}$": (
        f"<m:oMath><m:f><m:num>{make_math_run('a')}</m:num><m:den>{make_math_run('b')}</m:den></m:f></m:oMath>"
    ),
    "☒-5 μg": (
        '<w:r><w:sym w:font="Wingdings" w:char="F0FE"/><w:noBreakHyphen/></w:r>'
        + make_run("5 m", '<w:rFonts w:ascii="Symbol"/>')
        + make_run("g")
    ),
    "200": f"<w:del><w:r><w:delText>100</w:delText></w:r></w:del><w:ins>{make_run('200')}</w:ins>",
}


@pytest.mark.parametrize("expected", WORD_PARAGRAPHS)
def test_docx_run_keeps_its_meaning(expected):
    assert read_word_paragraph(WORD_PARAGRAPHS[expected]) == expected


def test_docx_has_margins_comments_styles_and_merged_cells():
    document = docx.Document()
    section = document.sections[0]
    section.header.paragraphs[0].text, section.footer.paragraphs[0].text = "Draft", "Acme"
    section.first_page_header.paragraphs[0].text = "No page shows this."
    document.styles.add_style("Secret", WD_STYLE_TYPE.CHARACTER).font.hidden = True
    derived = document.styles.add_style("Derived", WD_STYLE_TYPE.CHARACTER)
    derived.base_style = document.styles["Secret"]
    paragraph = document.add_paragraph("Price", "List Number")
    document.add_comment(paragraph.runs, "Too low?", author="Ann")
    paragraph.add_run("hidden", "Derived")
    table = document.add_table(3, 2)
    for index, text in enumerate(["Region", "Q1", "North", "1|2", "", "3"]):
        table.cell(*divmod(index, 2)).text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    document.add_picture(make_image_file())
    assert extract_text("a.docx", save_to_bytes(document)).split("\n\n") == [
        "[Header: Draft]",
        "1. Price [Comment by Ann: Too low?]",
        "| Region | Q1 |\n| --- | --- |\n| North | 1\\|2 |\n| North | 3 |",
        "[Image, not read]",
        "[Footer: Acme]",
    ]


def test_docx_of_only_images_is_rejected_as_scanned():
    document = docx.Document()
    document.add_picture(make_image_file())
    with pytest.raises(DocumentError, match="file_scanned"):
        extract_text("a.docx", save_to_bytes(document))


def test_xlsx_shows_formatted_values_and_marks_the_rest():
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    area = CellRichText("m", TextBlock(InlineFont(vertAlign="superscript"), "2"))
    for row in (["Day", "Share", area], [datetime.date(2026, 3, 15), 0.155, "=B2*2"], ["x"]):
        sheet.append(row)
    sheet["B2"].number_format, sheet["B2"].comment = "0.0%", Comment("Estimate", "Ann")
    sheet.row_dimensions[3].hidden, sheet.oddHeader.center.text = True, "Draft"
    workbook.create_sheet("Rates").sheet_state = "hidden"
    assert extract_text("a.xlsx", save_to_bytes(workbook)).split("\n") == [
        *("## Sheet", "", "| Day | Share | m^2 |  |", "| --- | --- | --- | --- |"),
        "| 2026-03-15 | 15.5% | [Formula, not calculated: =B2*2] | [Comment on B2: Estimate] |",
        *("", 'Sheet "Sheet": [Hidden rows, not read: 1]', 'Sheet "Sheet": [Header: Draft]'),
        "[Hidden sheet, not read: Rates]",
    ]


def test_xlsx_placeholder_result_is_not_taken_for_zero():
    with xlsxwriter.Workbook(file := io.BytesIO()) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_formula("A1", "=1+2")
        sheet.write_formula("B1", "=1+3", value=4)
    assert "| [Formula, not calculated: =1+2] | 4 |" in extract_text("a.xlsx", file.getvalue())


def test_pptx_has_slides_notes_and_charts():
    presentation = pptx.Presentation()
    first, second = (presentation.slides.add_slide(presentation.slide_layouts[5]) for _ in range(2))
    first.shapes.title.text = "10"
    exponent = first.shapes.title.text_frame.paragraphs[0].add_run()
    exponent.text = "6"
    exponent.font._element.set("baseline", "30000")
    first.notes_slide.notes_text_frame.text = "Pause."
    hidden = first.shapes.add_textbox(*BOX)
    hidden.text = "hidden"
    hidden.element.nvSpPr.cNvPr.set("hidden", "1")
    second.element.set("show", "0")
    columns, points = CategoryChartData(), XyChartData()
    columns.categories = ["Q1", "Q2"]
    columns.add_series("Sales", [None, 7])
    points.add_series("Points").add_data_point(1, 2)
    second.shapes.add_chart(XL_CHART_TYPE.COLUMN_CLUSTERED, *BOX, columns)
    second.shapes.add_chart(XL_CHART_TYPE.XY_SCATTER, *BOX, points)
    assert extract_text("a.pptx", save_to_bytes(presentation)).split("\n\n") == [
        *("[Slide 1]", "## 10^6", "> Speaker notes: Pause.", "[Slide 2, hidden]", "**[Chart]**"),
        "|  | Sales |\n| --- | --- |\n| Q1 |  |\n| Q2 | 7 |",
        "**[Chart, not read]**",
    ]


def test_odt_keeps_its_meaning():
    def make_style(name, properties):
        element = f'<style:style style:name="{name}" style:family="text">'
        return f"{element}<style:text-properties {properties}/></style:style>"

    styles = (
        "<office:styles>"
        + make_style("up", 'style:text-position="super 58%"')
        + make_style("off", 'text:display="none"')
        + "</office:styles><style:header><text:p>Draft</text:p></style:header>"
    )
    body = (
        '<office:forms><form:checkbox form:id="c" form:label="Yes" form:current-state="checked"/>'
        '</office:forms><text:p>10<text:span text:style-name="up">6</text:span>'
        '<text:span text:style-name="off">hidden</text:span> cells'
        "<office:annotation><office:creator>Ann</office:creator><text:p>Sure?</text:p>"
        '</office:annotation></text:p><text:p><draw:control draw:control="c"/></text:p>'
        '<text:section text:display="none"><text:p>hidden</text:p></text:section>'
        "<draw:frame><draw:text-box><text:p>Box</text:p></draw:text-box></draw:frame>"
    )
    assert extract_text("a.odt", package_odt(body, styles)).split("\n\n") == [
        *("[Header: Draft]", "10^6 cells [Comment by Ann: Sure?]", "☒ Yes", "Box")
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (r"Gr\'fc\'dfe \u8364?5 \{a\}", "Grüße €5 {a}"),
        (r"10{\super \endash 6} H\sub 2\nosupersub O x{\super\u178?}y", "10^(\u20136) H_2O x^²y"),
        (r"a{\v hid\'e9den}b\v c\v0 d{\deleted e}", "abd"),
        (r"5 {\f1 m}g", "5 μg"),
        (r"\uc0{\f1\u-3987 bg\u-3987\'64}", "μβγμδ"),
        (r"\f1{\uc2\u-3987 ?\'3fb}\u-3987\{d", "μβμδ"),
        ("\\f1\\u-3987\r\n?b", "μβ"),
        (r"{\uc0\u955 éa} {\uc2\u955 ééa} \\u955 é", r"λéa λa \u955 é"),
        (
            r"{\header\pard Draft\par}{\footer\par}a\sect{\header Draft}b",
            "[Header: Draft]\n\na\n\nb",
        ),
        (r"a{\*\atnauthor Ann}{\*\annotation\pard Sure?} b", "a [Comment by Ann: Sure?] b"),
        (
            r"{\field{\*\fldinst FORMCHECKBOX "
            r"{\*\formfield{\fftype1\ffres25\ffdefres1}}}{\fldrslt}} a",
            "☒ a",
        ),
        (r"a{\*\data\bin2 }}}b", "ab"),
        (r"Café 東京 😀 \'e9 \u8364€", "Café 東京 😀 é €"),
    ],
)
def test_rtf_keeps_its_meaning(content, expected):
    fonts = r"{\fonttbl{\f0\froman Times;}{\f1\ftech\fcharset2 Symbol;}}"
    assert extract_text("a.doc", rf"{{\rtf1\ansi{fonts}{content}}}".encode()) == expected


def test_rtf_with_raw_bytes_of_its_code_page():
    assert extract_text("a.rtf", r"{\rtf1\ansi\ansicpg1251 Привет}".encode("cp1251")) == "Привет"
