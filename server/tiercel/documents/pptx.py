"""Reads a PowerPoint presentation."""

from lxml import etree

from tiercel.documents import markdown
from tiercel.documents.charts import rewrite_charts
from tiercel.documents.errors import create_corrupt_error
from tiercel.documents.office import convert_document
from tiercel.documents.package import (
    Element,
    Package,
    create_element,
    get_attribute,
    get_relationship_id,
    is_true,
    join_text,
    replace_element,
)

_DRAWING_NAMESPACE = "{http://schemas.openxmlformats.org/drawingml/2006/main}"


def read_pptx(package: Package, main_path: str) -> str:
    relationships = package.read_relationships(main_path)
    authors = {
        author.get("id"): author.get("name", "")
        for path in package.list_related_paths(main_path, "commentAuthors", "authors")
        for author in package.load_xml(path)
    }
    slide_ids = package.load_xml(main_path).findall("{*}sldIdLst/{*}sldId")
    for number, slide_id in enumerate(slide_ids, 1):
        target = relationships.get(get_relationship_id(slide_id))
        shapes = package.load_xml(target.path).find("{*}cSld/{*}spTree") if target else None
        if target is None or shapes is None:
            raise create_corrupt_error("PPTX", f"slide {number} is missing")
        _rewrite_shapes(shapes)
        is_shown = is_true(package.load_xml(target.path).get("show", "true"))
        shapes.insert(
            0, _create_text_shape(shapes, f"[Slide {number}{'' if is_shown else ', hidden'}]")
        )
        for path in package.list_related_paths(target.path, "comments"):
            for comment in package.load_xml(path).iter("{*}cm", "{*}reply"):
                text = comment.findtext("{*}text") or "".join(
                    map(join_text, comment.findall("{*}txBody"))
                )
                note = markdown.format_comment(authors.get(comment.get("authorId"), ""), text)
                shapes.append(_create_text_shape(shapes, note))
        for path in package.list_related_paths(target.path, "notesSlide"):
            _rewrite_notes(package.load_xml(path))
    rewrite_charts(package)
    return convert_document(package.serialize_package(), "pptx")


def _rewrite_shapes(root: Element) -> None:
    for properties in root.findall(".//{*}cNvPr[@hidden]"):
        if is_true(properties.get("hidden")):  # Its grandparent is the shape.
            for shape in list(properties.iterancestors())[1:2]:
                shape.clear()
    for placeholder in root.findall(".//{*}ph[@type='ftr']"):  # anydoc skips a footer.
        replace_element(placeholder)
    for run in root.iter("{*}r"):
        if (properties_element := run.find("{*}rPr")) is None:
            continue
        baseline = properties_element.get("baseline", "0").rstrip("%")
        script = markdown.SUBSCRIPT if baseline.startswith("-") else markdown.SUPERSCRIPT
        font_name = get_attribute(properties_element.find("{*}latin"), "typeface")
        for text in run.iterchildren("{*}t"):
            content = markdown.decode_symbols(text.text or "", font_name)
            text.text = content if baseline == "0" else markdown.enclose_text(content, script)


def _rewrite_notes(root: Element) -> None:
    """Label the speaker's notes, which anydoc returns as a quotation."""
    for shape in root.iter("{*}sp"):
        if get_attribute(shape.find(".//{*}ph"), "type", "body") == "body":
            _rewrite_shapes(shape)
            if (first := shape.find(".//{*}t")) is not None and join_text(shape).strip():
                first.text = f"Speaker notes: {first.text or ''}"


def _create_text_shape(shapes: Element, text: str) -> Element:
    shape, drawing = create_element(shapes, "sp/txBody"), etree.Element(_DRAWING_NAMESPACE + "p")
    paragraph = create_element(drawing, "p/pPr/buNone")
    paragraph.append(create_element(drawing, "r/t", text))
    shape[0].append(paragraph)
    return shape
