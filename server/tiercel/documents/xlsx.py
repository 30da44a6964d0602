"""Reads an Excel workbook."""

import re

from tiercel.documents import markdown
from tiercel.documents.errors import create_corrupt_error
from tiercel.documents.office import convert_document
from tiercel.documents.package import (
    Element,
    Package,
    create_element,
    get_attribute,
    get_name,
    get_relationship_id,
    is_true,
    join_text,
)

_SCRIPTS = {"superscript": markdown.SUPERSCRIPT, "subscript": markdown.SUBSCRIPT}
_CELL_REFERENCE = re.compile("([A-Z]{1,3})([0-9]{1,7})")
_DRAWING_NAMES = {"pic": "Image", "graphicFrame": "Chart"}


def read_xlsx(package: Package, main_path: str) -> str:
    workbook, relationships = package.load_xml(main_path), package.read_relationships(main_path)
    # A library that cannot calculate stores 0 for each formula, and asks Excel to recalculate.
    is_stale = is_true(get_attribute(workbook.find("{*}calcPr"), "fullCalcOnLoad"))
    for path in package.list_related_paths(main_path, "sharedStrings"):
        _rewrite_scripts(package.load_xml(path))
    notes, visible_names = [], []
    for sheet in workbook.findall("{*}sheets/{*}sheet"):
        name = sheet.get("name", "")
        if sheet.get("state", "visible") != "visible":
            notes.append(markdown.format_unread("Hidden sheet", name))
            continue
        if (target := relationships.get(get_relationship_id(sheet))) is None:
            raise create_corrupt_error("XLSX", f"the sheet {name!r} is missing")
        visible_names.append(name)
        root = package.load_xml(target.path)
        _rewrite_scripts(root)
        _rewrite_formulas(root, is_stale)
        sheet_notes = [
            *_list_hidden_ranges(root),
            *_attach_comments(package, target.path),
            *_list_drawings(package, target.path),
            *_list_margins(root),
        ]
        notes += [f'Sheet "{name}": {note}' for note in sheet_notes if note]
    text = convert_document(package.serialize_package(), "xlsx")
    if text and len(visible_names) == 1:  # anydoc names the sheets only if there are several.
        text = f"## {visible_names[0]}\n\n{text}"
    return "\n\n".join(filter(None, [text, markdown.finish_text("\n".join(notes))]))


def _rewrite_scripts(root: Element) -> None:
    for alignment in root.iter("{*}vertAlign"):
        script = _SCRIPTS.get(alignment.get("val", ""), markdown.BASELINE)
        properties = alignment.getparent()
        for text in properties.itersiblings("{*}t") if properties is not None else ():
            text.text = markdown.enclose_text(text.text or "", script)


def _rewrite_formulas(root: Element, is_stale: bool) -> None:
    """Show each formula for which the file stores no result."""
    for formula in list(root.iter("{*}f")):
        if (cell := formula.getparent()) is None or get_name(cell) != "c":
            continue
        value = cell.findtext("{*}v")
        if (not value and cell.get("t") != "str") or (is_stale and value == "0"):
            _set_cell_text(
                cell, markdown.format_note("Formula, not calculated", f"={formula.text or ''}")
            )


def _set_cell_text(cell: Element, text: str) -> None:
    cell[:] = [create_element(cell, "is/t", text)]
    cell.set("t", "inlineStr")


def _list_hidden_ranges(root: Element) -> list[str]:
    row_count = sum(is_true(row.get("hidden")) and len(row) > 0 for row in root.iter("{*}row"))
    has_columns = any(is_true(column.get("hidden")) for column in root.iter("{*}col"))
    return [
        markdown.format_unread("Hidden rows", str(row_count)) if row_count else "",
        markdown.format_unread("Hidden columns") if has_columns else "",
    ]


def _attach_comments(package: Package, sheet_path: str) -> list[str]:
    """Add the comments on each row in a further column. Return those that have no visible row."""
    comments: dict[str, list[str]] = {}  # by row number
    for path in package.list_related_paths(sheet_path, "comments"):
        for comment in package.load_xml(path).iter("{*}comment"):
            reference = comment.get("ref", "")
            note = markdown.format_note(f"Comment on {reference}", join_text(comment))
            comments.setdefault(re.sub("[A-Z]", "", reference), []).append(note)
    if comments:
        root = package.load_xml(sheet_path)
        rows = [row for row in root.iter("{*}row") if len(row) and not is_true(row.get("hidden"))]
        last_cells = (_CELL_REFERENCE.fullmatch(row[-1].get("r", "")) for row in rows)
        last_column = max(
            ((len(match[1]), match[1]) for match in last_cells if match), default=None
        )
        for row in rows if last_column else ():
            if last_column and (notes := comments.pop(row.get("r", ""), None)):
                row.append(cell := create_element(row, "c"))
                cell.set("r", _get_next_column(last_column[1]) + row.get("r", ""))
                _set_cell_text(cell, " ".join(notes))
    return [note for notes in comments.values() for note in notes]


def _get_next_column(letters: str) -> str:
    if letters.endswith("Z"):
        return _get_next_column(letters[:-1]) + "A"
    return letters[:-1] + chr(ord(letters[-1]) + 1) if letters else "A"


def _list_drawings(package: Package, sheet_path: str) -> list[str]:
    return [
        markdown.format_unread(_DRAWING_NAMES[name])
        if (name := get_name(shape)) in _DRAWING_NAMES
        else markdown.format_note("Text box", join_text(shape))
        for path in package.list_related_paths(sheet_path, "drawing")
        for shape in package.load_xml(path).iter("{*}pic", "{*}graphicFrame", "{*}sp")
    ]


def _list_margins(root: Element) -> list[str]:
    def remove_codes(text: str) -> str:
        """Remove the codes for alignment, fonts, colors and fields. "&&" is an ampersand."""
        codes = r'&("[^"]*"|K[0-9A-F+-]{6}|[0-9]+|.)'
        return re.sub(codes, lambda match: "&" if match[1] == "&" else " ", text)

    return [
        markdown.format_note(
            kind, remove_codes(root.findtext(f"{{*}}headerFooter/{{*}}odd{kind}", ""))
        )
        for kind in ("Header", "Footer")
    ]
