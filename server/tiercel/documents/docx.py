"""Reads a Word document."""

from collections.abc import Iterator

from tiercel.documents import markdown
from tiercel.documents.charts import rewrite_charts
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
    replace_element,
)

_RunProperties = dict[str, str]  # "vanish", "vertAlign" and "font", where they are set
_SCRIPTS = {"superscript": markdown.SUPERSCRIPT, "subscript": markdown.SUBSCRIPT}
_MAX_STYLE_DEPTH = 20


def read_docx(package: Package, main_path: str) -> str:
    rewriter, root = _DocxRewriter(package, main_path), package.load_xml(main_path)
    for path in (main_path, *package.list_related_paths(main_path, "footnotes", "endnotes")):
        rewriter.rewrite_part(package.load_xml(path))
    if (body := root.find("{*}body")) is not None:
        body[:0] = [create_element(root, "p/r/t", text) for text in rewriter.list_margins("header")]
        body.extend(create_element(root, "p/r/t", text) for text in rewriter.list_margins("footer"))
    rewrite_charts(package)
    return convert_document(package.serialize_package(), "docx")


class _DocxRewriter:
    def __init__(self, package: Package, main_path: str) -> None:
        self._package, self._main_path = package, main_path
        self._styles = {
            get_attribute(item, "styleId"): item for item in self._iter("styles", "style")
        }
        self._style_properties: dict[str, _RunProperties] = {"": {}}
        self._comments = {
            get_attribute(item, "id"): item for item in self._iter("comments", "comment")
        }

    def rewrite_part(self, root: Element) -> None:
        """Rewrite what anydoc would drop or misread as ordinary runs of text."""
        for element in list(root.iter("{*}tr", "{*}altChunk", "{*}sdt", "{*}customXml")):
            _rewrite_block(element)
        for paragraph in list(root.iter("{*}p")):
            style = self._resolve_style(_get_value(paragraph, "{*}pPr/{*}pStyle"))
            # This excludes the runs of equations, which have another namespace.
            for run in list(_iter_runs(paragraph, str(paragraph.tag)[:-1] + "r")):
                self._rewrite_run(run, style)

    def list_margins(self, kind: str) -> list[str]:
        """Return the distinct texts of the headers or of the footers that some page shows."""
        relationships = self._package.read_relationships(self._main_path)
        has_even_pages = any(map(_is_set, self._iter("settings", "evenAndOddHeaders")))
        paths = []
        for section in self._package.load_xml(self._main_path).iter("{*}sectPr"):
            is_shown = {"first": _is_set(section.find("{*}titlePg")), "even": has_even_pages}
            for reference in section.iterchildren(f"{{*}}{kind}Reference"):
                target = relationships.get(get_relationship_id(reference))
                if target and is_shown.get(get_attribute(reference, "type"), True):
                    paths.append(target.path)
        texts = (
            self._read_plain_text(self._package.load_xml(path)) for path in dict.fromkeys(paths)
        )
        notes = (markdown.format_note(kind.title(), text) for text in texts)
        return list(filter(None, dict.fromkeys(notes)))

    def _iter(self, relationship_kind: str, name: str) -> Iterator[Element]:
        for path in self._package.list_related_paths(self._main_path, relationship_kind):
            yield from self._package.load_xml(path).iterchildren("{*}" + name)

    def _read_plain_text(self, root: Element) -> str:
        watermarks = [item.get("string", "") for item in root.iter("{*}textpath")]
        for element in list(root.iter("{*}Fallback", "{*}moveFrom")):
            replace_element(element)
        self.rewrite_part(root)
        return " ".join([join_text(root), *watermarks])

    def _resolve_style(self, style_id: str, depth: int = 0) -> _RunProperties:
        if style_id not in self._style_properties:
            properties: _RunProperties = {}
            if (style := self._styles.get(style_id)) is not None and depth < _MAX_STYLE_DEPTH:
                inherited = self._resolve_style(_get_value(style, "{*}basedOn"), depth + 1)
                properties = inherited | self._read_properties(style.find("{*}rPr"), depth + 1)
            self._style_properties[style_id] = properties
        return self._style_properties[style_id]

    def _read_properties(self, element: Element | None, depth: int = 0) -> _RunProperties:
        properties: _RunProperties = {}
        names = ("{*}rStyle", "{*}vanish", "{*}vertAlign", "{*}rFonts")
        for child in element.iterchildren(*names) if element is not None else ():
            match get_name(child):
                case "rStyle":
                    style = self._resolve_style(get_attribute(child, "val"), depth)
                    properties = style | properties
                case "rFonts":
                    if font_name := get_attribute(child, "ascii"):
                        properties["font"] = font_name
                case name:
                    properties[name] = get_attribute(child, "val", "true")
        return properties

    def _rewrite_run(self, run: Element, paragraph_style: _RunProperties) -> None:
        properties = paragraph_style | self._read_properties(run.find("{*}rPr"))
        is_hidden = is_true(properties.get("vanish"))
        script = _SCRIPTS.get(properties.get("vertAlign", ""), markdown.BASELINE)
        for child in list(run):
            text = None
            match name := get_name(child):
                case "fldChar":  # A field stays balanced, even if a part of it is hidden.
                    if not is_hidden and (value := _read_form_field(child)):
                        child.addprevious(create_element(run, "t", value))
                case "commentReference":
                    if (
                        comment := self._comments.pop(get_attribute(child, "id"), None)
                    ) is not None:
                        author = get_attribute(comment, "author")
                        note = markdown.format_comment(author, self._read_plain_text(comment))
                        run.replace(child, create_element(run, "t", f" {note}"))
                case _ if is_hidden:
                    run.remove(child)
                case "t" if properties:
                    text = markdown.decode_symbols(child.text or "", properties.get("font", ""))
                case "sym":
                    text = _read_symbol(child)
                case "noBreakHyphen":
                    text = "-"
                case "ruby":
                    text = "".join(map(join_text, child.iterchildren("{*}rubyBase")))
            if text is not None and name == "t":
                child.text = markdown.enclose_text(text, script)
            elif text is not None:
                run.replace(child, create_element(run, "t", markdown.enclose_text(text, script)))


def _iter_runs(parent: Element, run_tag: str) -> Iterator[Element]:
    """Yield the runs of one paragraph, without those of a text box inside one of them."""
    for child in parent:
        if child.tag == run_tag:
            yield child
        elif len(child) and get_name(child) not in ("p", "pPr"):
            yield from _iter_runs(child, run_tag)


def _rewrite_block(element: Element) -> None:
    parent, name = element.getparent(), get_name(element)
    assert parent is not None
    if name == "altChunk":
        parent.replace(
            element, create_element(element, "p/r/t", markdown.format_unread("Embedded file"))
        )
    elif name == "tr":
        if element.find("{*}trPr/{*}del") is not None:
            parent.remove(element)
    elif get_name(parent) == "tbl":  # anydoc reads only the rows that are children of the table.
        content = element.find("{*}sdtContent")
        for child in list(element if content is None else content):
            element.addprevious(child)
        parent.remove(element)


def _read_form_field(field: Element) -> str:
    """Return the value of a legacy check box or drop-down list, which no run holds."""
    if (box := field.find("{*}ffData/{*}checkBox")) is not None:
        state = box.find("{*}checked")
        return markdown.format_checkbox(_is_set(box.find("{*}default") if state is None else state))
    if (choices := field.find("{*}ffData/{*}ddList")) is not None:
        entries = [get_attribute(item, "val") for item in choices.iterchildren("{*}listEntry")]
        index = _get_value(choices, "{*}result") or _get_value(choices, "{*}default") or "0"
        return {str(number): entry for number, entry in enumerate(entries)}.get(index, "")
    return ""


def _read_symbol(symbol: Element) -> str:
    try:
        code = int(get_attribute(symbol, "char"), 16)
    except ValueError:
        return "\ufffd"
    # Any other font than a symbol font has Unicode characters.
    text = chr(code) if 0xFF < code < 0xD800 else markdown.encode_symbol(code)
    return markdown.decode_symbols(text, get_attribute(symbol, "font"))


def _get_value(parent: Element, path: str) -> str:
    return get_attribute(parent.find(path), "val")


def _is_set(flag: Element | None) -> bool:
    return flag is not None and is_true(get_attribute(flag, "val", "true"))
