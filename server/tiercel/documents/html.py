"""Converts HTML to Markdown. selectolax builds the same tree as a browser, and fetches nothing."""

import re
from collections.abc import Iterator

from selectolax.lexbor import LexborHTMLParser, LexborNode

from tiercel.documents import markdown
from tiercel.documents.html_visibility import HiddenElements

# Delimit a block, so that adjacent blocks share one empty line. The parser never returns a NUL.
_BLOCK = "\0"
_BLOCK_BOUNDARY = re.compile(r"(?<![ \n\0])[ \n]*+\0[ \n\0]*+")
_PRESERVED_SPACE = "\ufdd4"  # a noncharacter, for a space that must not be collapsed
_WHITESPACE = re.compile(r"[ \t\n\r\f\xa0]+")
_SPACES = re.compile(r" ++(?:(\n) *+)?|(\n) ++")
# XHTML can close these in their start tag. In HTML, they would then contain the rest of the page.
# The content of one that is left open is matched too, because a tag inside it is only text.
_RAW_TEXT_ELEMENT = re.compile(
    r"<(?P<tag>script|style|title|textarea|iframe)\b[^<>]*?"
    r"(?:(?P<self_closing>/>)|>.*?(?:</(?P=tag)|\Z))",
    re.DOTALL,
)
_SKIPPED_TAGS = {
    "script",
    "style",
    "template",
    "datalist",
    "rp",
    "annotation",
    "-comment",
}
_BLOCK_TAGS = {
    *("p", "div", "section", "article", "header", "footer", "main", "nav", "aside", "address"),
    *("figure", "figcaption", "form", "fieldset", "legend", "details", "summary", "dialog"),
    *("dl", "dt", "dd", "li", "center", "title", "caption", "tr", "td", "th"),
}
_INLINE_MARKERS = {
    **dict.fromkeys(("b", "strong"), ("**", "**")),
    **dict.fromkeys(("i", "em"), ("*", "*")),
    **dict.fromkeys(("s", "del", "strike"), ("~~", "~~")),
    **{"code": ("`", "`"), "q": ('"', '"'), "rt": ("(", ")"), "msqrt": ("sqrt(", ")")},
    **{"sup": markdown.SUPERSCRIPT, "sub": markdown.SUBSCRIPT},
}
_STYLE_TAGS = re.compile(r"vertical-align\s*:\s*(su[pb])|text-decoration[-a-z]*\s*:\s*line-through")
_UNREAD_TAGS = {
    **dict.fromkeys(("iframe", "frame", "object", "embed"), "Embedded file"),
    **{"canvas": "Image", "video": "Video", "audio": "Audio"},
}
_MATH_FORMATS = {
    **dict.fromkeys(("msup", "mover"), "{}^({})"),
    **dict.fromkeys(("msub", "munder"), "{}_({})"),
    **dict.fromkeys(("msubsup", "munderover"), "{}_({})^({})"),
    **{"mfrac": "({})/({})", "mroot": "({})^(1/({}))"},
}
_LIST_MARKERS = {  # by the `type` attribute
    **{"1": "decimal", "a": "lower_alpha", "A": "upper_alpha"},
    **{"i": "lower_roman", "I": "upper_roman"},
}
_MAX_COLUMN_SPAN = 1000  # as in the HTML standard


def convert_html(markup: str) -> str:
    document = LexborHTMLParser(_RAW_TEXT_ELEMENT.sub(_add_end_tag, markup))
    assert document.root
    text = _resolve_whitespace(_HtmlConverter(document).convert_children(document.root))
    return markdown.finish_text(text.replace(_PRESERVED_SPACE, " "))


def _add_end_tag(match: re.Match[str]) -> str:
    return f"{match[0]}</{match['tag']}>" if match["self_closing"] else match[0]


class _HtmlConverter:
    def __init__(self, document: LexborHTMLParser) -> None:
        self._hidden = HiddenElements(sheet.text() for sheet in document.tags("style"))

    def convert_children(self, node: LexborNode) -> str:
        # A list comprehension recurses without using the C stack, unlike a generator.
        return "".join([self._convert_node(child) for child in node.iter(include_text=True)])

    def _iter_visible(self, node: LexborNode, *tags: str) -> Iterator[LexborNode]:
        """Yield the visible child elements that have one of `tags`, or all without `tags`."""
        for child in node.iter():
            if (not tags or child.tag in tags) and self._is_visible(child):
                yield child

    def _is_visible(self, node: LexborNode) -> bool:
        return node.tag not in _SKIPPED_TAGS and not self._hidden.is_hidden(node.attributes)

    def _read_plain_text(self, node: LexborNode) -> str:
        """Return the visible text, with its whitespace and without markers."""
        if node.is_text_node:
            return node.text_content or ""
        if not self._is_visible(node):
            return ""
        texts = [self._read_plain_text(child) for child in node.iter(include_text=True)]
        return "\n" if node.tag == "br" else "".join(texts)

    def _read_drawing(self, node: LexborNode) -> str:
        if node.tag in ("title", "text"):
            return self._read_plain_text(node)
        texts = [self._read_drawing(child) for child in self._iter_visible(node)]
        return " ".join(filter(None, texts))

    def _convert_node(self, node: LexborNode) -> str:
        if node.is_text_node:
            return _WHITESPACE.sub(" ", node.text_content or "")
        if not self._is_visible(node):
            return ""
        tag, attributes = node.tag or "", node.attributes
        if (text := self._convert_special_element(node, tag, attributes)) is not None:
            return text
        text = self.convert_children(node)
        match = _STYLE_TAGS.search((attributes.get("style") or "").lower())
        if match and (style_tag := match[1] or "s") != tag:
            text = _enclose_inline(text, style_tag)
        if tag in _INLINE_MARKERS:
            return _enclose_inline(text, tag)
        if tag == "a" and (target := attributes.get("href")) and _BLOCK not in text:
            is_repeated = target.rstrip("/") == text.strip().rstrip("/")
            is_informative = not (is_repeated or target.startswith(("#", "data:", "javascript:")))
            return markdown.enclose_text(text, ("[", f"]({target})")) if is_informative else text
        if tag == "blockquote":
            return _format_block(markdown.format_quote(_resolve_whitespace(text)))
        if re.fullmatch("h[1-6]", tag) and (words := _resolve_whitespace(text).split()):
            return _format_block(f"{'#' * int(tag[1])} {' '.join(words)}")
        return _BLOCK + text + _BLOCK if tag in _BLOCK_TAGS else text

    def _convert_special_element(
        self, node: LexborNode, tag: str, attributes: dict[str, str | None]
    ) -> str | None:
        """Return the text of an element that is more than its children's text, or else None."""
        match tag:
            case "br":
                return "\n"
            case "hr":
                return _format_block("---")
            case "pre":
                code = self._read_plain_text(node).strip("\n")
                return _format_block(f"```\n{code}\n```")
            case "ul" | "ol":
                return _format_block(self._convert_list(node))
            case "table":
                return self._convert_table(node)
            case "img":  # An empty `alt` declares that an image is decorative.
                return (
                    attributes["alt"] or ""
                    if "alt" in attributes
                    else markdown.format_unread("Image")
                )
            case "svg":
                return self._read_drawing(node)
            case "input":
                return _convert_input(attributes)
            case "select":
                options = node.css("option[selected]") or node.css("option")[:1]
                return f" {', '.join(option.text().strip() for option in options)} "
            case "math":
                source = node.css_first('annotation[encoding="application/x-tex"]')
                return (
                    f"${source.text().strip() if source else self.convert_children(node).strip()}$"
                )
        if tag in _MATH_FORMATS:
            operands = [self._convert_node(child).strip() for child in self._iter_visible(node)]
            return _MATH_FORMATS[tag].format(*operands, "", "", "")
        return markdown.format_unread(_UNREAD_TAGS[tag]) if tag in _UNREAD_TAGS else None

    def _convert_list(self, node: LexborNode) -> str:
        is_ordered, attributes = node.tag == "ol", node.attributes
        list_marker = _get_list_marker(node, "decimal")
        number, step, lines = 1, 1, []
        if "reversed" in attributes:
            number, step = len(list(self._iter_visible(node, "li"))), -1
        number = _parse_number(attributes.get("start"), number)
        for child in node.iter(include_text=True):
            text, label = _resolve_whitespace(self._convert_node(child)), " "
            if child.tag == "li" and self._is_visible(child):
                number = _parse_number(child.attributes.get("value"), number)
                marker = _get_list_marker(child, list_marker) if is_ordered else "bullet"
                label = markdown.format_item_label(marker, number, repeats_letter=False)
                number += step
            if text:
                lines.append(markdown.format_list_item(label, text))
        return "\n".join(lines)

    def _convert_table(self, node: LexborNode) -> str:
        groups = [
            [list(self._iter_visible(row, "td", "th")) for row in self._iter_visible(group, "tr")]
            for tag in ("thead", "tbody", "tfoot")
            for group in self._iter_visible(node, tag)
        ]
        has_columns = any(len(row) > 1 for group in groups for row in group)
        if not has_columns or node.attributes.get("role") == "presentation":
            return self.convert_children(node)
        caption = "".join(map(self._convert_node, self._iter_visible(node, "caption")))
        rows = [row for group in groups for row in self._convert_rows(group)]
        return caption + _format_block(markdown.format_table(rows))

    def _convert_rows(self, rows: list[list[LexborNode]]) -> list[list[str]]:
        """Return the grid of one row group, in which a cell can span later rows."""
        grid: list[list[str]] = []
        spans: dict[int, tuple[int, str]] = {}  # by column: the index of its last row, and its text
        for row_index, cells in enumerate(rows):
            spans = {column: span for column, span in spans.items() if span[0] >= row_index}
            texts = {column: text for column, (_, text) in spans.items()}
            column = 0
            for cell in cells:
                while column in texts:
                    column += 1
                text, attributes = _resolve_whitespace(self.convert_children(cell)), cell.attributes
                row_count = _parse_number(attributes.get("rowspan"), 1) or len(rows)
                column_count = _parse_number(attributes.get("colspan"), 1) or 1
                for index in range(column, column + min(column_count, _MAX_COLUMN_SPAN)):
                    texts[index] = text if index == column else ""
                    if row_count > 1:
                        last_row = row_index + row_count - 1
                        spans[index] = last_row, markdown.repeat_merged_cell(texts[index])
            grid.append([texts.get(index, "") for index in range(max(texts, default=-1) + 1)])
        return grid


def _get_list_marker(node: LexborNode, default: str) -> str:
    return _LIST_MARKERS.get(node.attributes.get("type") or "", default)


def _convert_input(attributes: dict[str, str | None]) -> str:
    match (attributes.get("type") or "").lower():
        case "checkbox" | "radio":
            return f" {markdown.format_checkbox('checked' in attributes)} "
        case "hidden" | "password":
            return ""
    return f" {attributes.get('value') or ''} "


def _enclose_inline(text: str, tag: str) -> str:
    """Enclose each block of `text` separately, since a marker cannot span blocks."""
    markers = _INLINE_MARKERS[tag]
    if _BLOCK in text and markers[0] in ("*", "**"):
        return text
    return _BLOCK.join([markdown.enclose_text(part, markers) for part in text.split(_BLOCK)])


def _format_block(text: str) -> str:
    return _BLOCK + text.replace(" ", _PRESERVED_SPACE) + _BLOCK


def _resolve_whitespace(text: str) -> str:
    text = _BLOCK_BOUNDARY.sub("\n\n", text.strip(" \n" + _BLOCK))
    return _SPACES.sub(lambda match: match[1] or match[2] or " ", text)


def _parse_number(text: str | None, default: int) -> int:
    match = re.match(r"\s*([0-9]{1,9})", text or "")
    return int(match[1]) if match else default
