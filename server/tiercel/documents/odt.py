"""Reads an OpenDocument text document."""

from lxml import etree

from tiercel.documents import markdown
from tiercel.documents.errors import create_corrupt_error, create_encrypted_error
from tiercel.documents.office import convert_document
from tiercel.documents.package import Element, Package, get_attribute, get_name, is_true

_TextProperties = dict[str, str]  # those of _PROPERTY_NAMES that are set
_PROPERTY_NAMES = ("display", "text-position", "font-name")
_TEXT_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
# anydoc skips these containers of paragraphs, and any drawing that is not inside a paragraph.
_CONTAINER_NAMES = ("table-index", "object-index", "user-index", "numbered-paragraph")
_SHAPE_NAMES = ("custom-shape", "rect", "ellipse", "g")
_MAX_STYLE_DEPTH = 20


def read_odt(package: Package) -> str:
    if "META-INF/manifest.xml" in package.paths:
        manifest = package.load_xml("META-INF/manifest.xml")
        if manifest.find(".//{*}encryption-data") is not None:
            raise create_encrypted_error("ODT")
    content = package.load_xml("content.xml")
    styles = package.load_xml("styles.xml") if "styles.xml" in package.paths else content
    if (body := content.find("{*}body/{*}text")) is None:
        raise create_corrupt_error("ODT", "it has no body")
    _OdtRewriter([styles, content], body).rewrite_element(body, {})
    for drawing in list(body.iterchildren("{*}frame", "{*}a")):
        drawing.addprevious(paragraph := _create_paragraph(""))
        paragraph.append(drawing)
    rewriter = _OdtRewriter([styles], styles)
    body[:0] = map(_create_paragraph, rewriter.list_margins(styles, "header"))
    body.extend(map(_create_paragraph, rewriter.list_margins(styles, "footer")))
    return convert_document(package.serialize_package(), "odt")


class _OdtRewriter:
    def __init__(self, style_roots: list[Element], root: Element) -> None:
        self._styles = {
            (get_attribute(style, "family"), get_attribute(style, "name")): style
            for style_root in style_roots
            for style in style_root.iter("{*}style")
        }
        self._style_properties: dict[tuple[str, str], _TextProperties] = {}
        self._controls = {
            get_attribute(control, "id"): control
            for forms in root.iterchildren("{*}forms")
            for control in forms.iter(etree.Element)
        }

    def list_margins(self, styles: Element, kind: str) -> list[str]:
        """Return the distinct texts of the headers or of the footers."""
        notes = []
        for margin in list(
            styles.iter(*(f"{{*}}{kind}{page}" for page in ("", "-left", "-first")))
        ):
            if is_true(get_attribute(margin, "display", "true")):
                self.rewrite_element(margin, {})
                notes.append(markdown.format_note(kind.title(), _join_text(margin)))
        return list(filter(None, dict.fromkeys(notes)))

    def rewrite_element(self, element: Element, properties: _TextProperties) -> None:
        """Rewrite what anydoc would drop or misread as ordinary text."""
        if (name := get_name(element)) in ("p", "h", "span"):
            family = "text" if name == "span" else "paragraph"
            own = self._resolve_style(family, get_attribute(element, "style-name"))
            properties = properties | own if name == "span" else own
        elif name in _CONTAINER_NAMES:
            element.tag = _TEXT_NAMESPACE + "section"
        element.text = _format_text(element.text, properties)
        for child in element:
            child.tail = _format_text(child.tail, properties)
            if (text := self._read_special_element(child)) is None:
                self.rewrite_element(child, properties)
            else:
                is_block = name in ("text", "section", "table-cell")
                child.clear(keep_tail=True)
                child.tag = _TEXT_NAMESPACE + ("p" if is_block else "span")
                child.text = text

    def _read_special_element(self, element: Element) -> str | None:
        """Return the text that replaces `element`, or None if it stays."""
        match get_name(element) if isinstance(element.tag, str) else "":
            case "" | "tracked-changes" | "script":  # "" is an entity that was not expanded.
                return ""
            case "section" if get_attribute(element, "display") == "none":
                return ""
            case "hidden-text" if is_true(get_attribute(element, "is-hidden")):
                return ""
            case "annotation":
                text = " ".join(map(_join_text, element.iterchildren("{*}p", "{*}list")))
                return " " + markdown.format_comment(element.findtext("{*}creator", ""), text)
            case "fieldmark":
                return _read_fieldmark(element)
            case "control":
                return _read_control(self._controls.get(get_attribute(element, "control")))
            case name if name in _SHAPE_NAMES:
                return markdown.format_note(
                    "Shape", " ".join(map(_join_text, element.iter("{*}p")))
                )
        return None

    def _resolve_style(self, family: str, name: str, depth: int = 0) -> _TextProperties:
        if (key := (family, name)) not in self._style_properties:
            properties: _TextProperties = {}
            if (style := self._styles.get(key)) is not None and depth < _MAX_STYLE_DEPTH:
                parent_name = get_attribute(style, "parent-style-name")
                element = style.find("{*}text-properties")
                own = {item: get_attribute(element, item) for item in _PROPERTY_NAMES}
                properties = self._resolve_style(family, parent_name, depth + 1) | {
                    item: value for item, value in own.items() if value
                }
            self._style_properties[key] = properties
        return self._style_properties[key]


def _format_text(text: str | None, properties: _TextProperties) -> str | None:
    if not text or not properties:
        return text
    if properties.get("display") == "none":
        return None
    # A document that declares a font twice numbers its names.
    text = markdown.decode_symbols(text, properties.get("font-name", "").removesuffix("1"))
    position = properties.get("text-position", "0%").partition(" ")[0]
    if position in ("0", "0%"):
        return text
    is_lowered = position.startswith(("sub", "-"))
    return markdown.enclose_text(text, markdown.SUBSCRIPT if is_lowered else markdown.SUPERSCRIPT)


def _read_fieldmark(field: Element) -> str:
    """Return the value of a check box or drop-down list that was converted from Word."""
    values: dict[str, list[str]] = {}
    for parameter in field:
        values.setdefault(get_attribute(parameter, "name"), []).append(
            get_attribute(parameter, "value")
        )
    if get_attribute(field, "type").endswith("FORMCHECKBOX"):
        return markdown.format_checkbox(values.get("Checkbox_Checked") == ["true"])
    entries = {str(index): text for index, text in enumerate(values.get("Dropdown_ListEntry", ()))}
    return entries.get(values.get("Dropdown_Selected", ["0"])[0], "")


def _read_control(control: Element | None) -> str:
    if control is None:
        return ""
    if get_name(control) in ("checkbox", "radio"):
        state = get_attribute(control, "current-state") or get_attribute(
            control, "current-selected"
        )
        checkbox = markdown.format_checkbox(state in ("checked", "true"))
        return f"{checkbox} {get_attribute(control, 'label')}"
    selected = (item for item in control if is_true(get_attribute(item, "current-selected")))
    labels = ", ".join(get_attribute(item, "label") for item in selected)
    return labels or get_attribute(control, "current-value")


def _create_paragraph(text: str) -> Element:
    paragraph = etree.Element(_TEXT_NAMESPACE + "p")
    paragraph.text = text
    return paragraph


def _join_text(element: Element) -> str:
    parts = [element.text or ""]
    for child in element:
        separator = " " if get_name(child) in ("p", "h", "s", "tab", "line-break") else ""
        parts += [separator, _join_text(child), child.tail or ""]
    return "".join(parts)
