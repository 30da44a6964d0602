"""Reads a Rich Text Format document."""

import re
import struct
from dataclasses import dataclass, field, replace
from functools import cache

from tiercel.documents import markdown
from tiercel.documents.errors import create_corrupt_error
from tiercel.documents.office import convert_document

# The patterns apply to the file's bytes, decoded as UTF-8 or Latin-1.
_TOKEN = re.compile(
    r"(?P<text>(?:[^\\{}]++|\\'[0-9a-fA-F]{2}|\\u-?[0-9]++ ?|\\[\\{}~_-])++)"
    r"|(?P<opening>\{\s*(?:\\\*\s*)?)|(?P<closing>\})"
    r"|\\(?P<word>[a-zA-Z]++)(?P<number>-?[0-9]{1,10})? ?|\\.?",
    re.DOTALL,
)
_FONT_ENTRY = re.compile(r"\\f([0-9]{1,9})(?:\\[a-z]++[0-9]*+ ?|\{[^{}]*+\})++([A-Za-z]++) ?[;{]")
_NON_ASCII = re.compile(r"[^\0-\x7f]+")
_MAX_FALLBACK_LENGTH = 255
_CHARACTER_WORDS = (
    *("emdash", "endash", "lquote", "rquote", "ldblquote", "rdblquote", "bullet"),
    *("tab", "line", "emspace", "enspace"),
)
_NOTE_LABELS = {
    **{f"header{page}": "Header" for page in ("", "l", "r", "f")},
    **{f"footer{page}": "Footer" for page in ("", "l", "r", "f")},
    "annotation": "Comment",
}
# Inside a note these become spaces, so that it stays within one paragraph.
_STRUCTURE_WORDS = ("par", "pard", "cell", "row", "trowd", "intbl", "cellx", "itap", "nestcell")
_SCRIPTS = {"super": markdown.SUPERSCRIPT, "sub": markdown.SUBSCRIPT}
_EMPTY_NOTE = re.compile(r"\[(Header|Footer):\s*\]")


@dataclass
class _FormField:
    numbers: dict[str, int] = field(default_factory=dict)  # by control word
    entries: list[str] = field(default_factory=list)  # of a drop-down list, as RTF


@dataclass
class _Group:
    """The state that a group inherits from its parent, and what to write when it ends."""

    script: tuple[str, str] = markdown.BASELINE
    is_hidden: bool = False
    is_deleted: bool = False
    font_name: str = ""
    fallback_length: int = 1  # the characters after a Unicode escape that a reader skips
    destination: str = ""
    is_in_note: bool = False
    form_field: _FormField | None = None
    suffix: str = ""  # not inherited
    is_field: bool = False  # not inherited


def read_rtf(data: bytes) -> str:
    if _is_utf8(data):  # Scripts and templates insert raw UTF-8, whatever the code page is.
        rewritten = _RtfRewriter(data.decode()).rewrite_source()
        rewritten = _NON_ASCII.sub(lambda match: _encode_text(match[0]), rewritten)
    else:
        rewritten = _RtfRewriter(data.decode("latin-1")).rewrite_source()
    text = _EMPTY_NOTE.sub("", convert_document(rewritten.encode("latin-1"), "rtf"))
    # Each section repeats its headers and footers.
    paragraphs, margins = [], set()
    for paragraph in text.split("\n\n"):
        if paragraph.startswith(("[Header: ", "[Footer: ")):
            paragraph = re.sub(r" (?=\]$)", "", " ".join(paragraph.split()))
            if paragraph in margins:
                continue
            margins.add(paragraph)
        paragraphs.append(paragraph)
    return "\n\n".join(filter(None, paragraphs))


def _is_utf8(data: bytes) -> bool:
    """The length of binary data is in bytes, so a file that has any is not decoded."""
    return not re.search(rb"\\bin[0-9]", data) and data.decode(errors="ignore").encode() == data


class _RtfRewriter:
    """Rewrites what anydoc would drop or misread as ordinary text."""

    def __init__(self, source: str) -> None:
        self._source, self._offset = source, 0
        self._font_names = {
            int(number): name for number, name in _FONT_ENTRY.findall(source[: 2**16])
        }
        self._groups = [_Group()]
        self._output: list[str] = []
        self._author = ""  # of the next comment, as RTF

    def rewrite_source(self) -> str:
        while token := _TOKEN.match(self._source, self._offset):
            self._offset, group = token.end(), self._groups[-1]
            if token["text"]:
                self._output.append(self._rewrite_text(token[0], group))
            elif token["word"]:
                self._rewrite_word(token, group)
            elif token["opening"]:
                self._groups.append(replace(group, suffix="", is_field=False))
                self._output.append(token[0])
            elif token["closing"]:
                self._groups.pop()
                value = _format_form_field(group.form_field) if group.is_field else ""
                self._output.append(f"{group.suffix}}}{value}")
                if len(self._groups) == 1:
                    return "".join(self._output)
            else:
                self._output.append(token[0])
        raise create_corrupt_error("RTF", "it ends inside a group")

    def _rewrite_text(self, text: str, group: _Group) -> str:
        if not text.isascii() and r"\u" in text:
            text = _compile_escape_pattern(group.fallback_length).sub(_replace_fallback, text)
        if group.destination == "atnauthor":
            self._author += text
        elif group.destination == "ffl" and group.form_field:
            group.form_field.entries.append(text)
        if group.destination or not text.strip("\r\n"):
            return text
        if group.is_hidden or group.is_deleted:
            return ""
        if markdown.is_symbol_font(group.font_name):
            decoded = _compile_escape_pattern(group.fallback_length).sub(_decode_escape, text)
            text = _encode_text(markdown.decode_symbols(decoded, group.font_name))
        if group.script == markdown.BASELINE or not text.strip():
            return text
        return _encode_text(group.script[0]) + text + _encode_text(group.script[1])

    def _rewrite_word(self, token: re.Match[str], group: _Group) -> None:
        word, number, text = token["word"], int(token["number"] or 1), token[0]
        match word:
            case "super" | "sub" | "nosupersub":
                group.script = (
                    _SCRIPTS.get(word, markdown.BASELINE) if number else markdown.BASELINE
                )
            case "v":
                group.is_hidden = bool(number)
            case "deleted":
                group.is_deleted = bool(number)
            case "f":
                group.font_name = self._font_names.get(number, "")
            case "uc":
                group.fallback_length = min(max(number, 0), _MAX_FALLBACK_LENGTH)
            case "plain":
                group.script, group.font_name = markdown.BASELINE, ""
                group.is_hidden = group.is_deleted = False
            case "bin":  # The next `number` bytes are not RTF.
                start, self._offset = self._offset, self._offset + max(number, 0)
                text += self._source[start : self._offset]
            case "field":
                group.is_field, group.form_field = True, _FormField()
            case "fftype" | "ffres" | "ffdefres" if group.form_field:
                group.form_field.numbers[word] = number
            case "fonttbl" | "stylesheet" | "listtable" | "fldinst" | "pict" | "atnauthor" | "ffl":
                group.destination = word
            case _ if word in _NOTE_LABELS and self._output[-1].startswith("{"):
                text = self._open_note(_NOTE_LABELS[word], group)
            case _ if word in _STRUCTURE_WORDS and group.is_in_note:
                text = "{ }" if word in ("par", "cell", "nestcell") else "{}"
            case _ if word in _CHARACTER_WORDS:
                text = self._rewrite_text(text, replace(group, font_name=""))
        # A control word needs a delimiter, in case the token after it is removed.
        self._output.append(text + " " if text[-1:].isalnum() and word != "bin" else text)

    def _open_note(self, label: str, group: _Group) -> str:
        """Turn the group that has just opened into ordinary text, and return its start."""
        self._output[-1], group.is_in_note = "{", True
        if label != "Comment":
            group.suffix = r"\plain ]\par "
            return rf"\pard\plain [{label}: "
        author, self._author = self._author, ""
        group.suffix = r"\plain ]"
        return rf"\plain  [Comment{author and ' by '}{author}: "


def _format_form_field(form_field: _FormField | None) -> str:
    """Return the value of a check box or a drop-down list, as RTF."""
    numbers = form_field.numbers if form_field else {}
    # The result 25 means that the field has its default value.
    result = numbers.get("ffdefres", 0) if numbers.get("ffres", 25) == 25 else numbers["ffres"]
    if numbers.get("fftype") == 1:
        return _encode_text(markdown.format_checkbox(result == 1))
    return "".join(form_field.entries[result : result + 1]) if form_field else ""


@cache
def _compile_escape_pattern(fallback_length: int) -> re.Pattern[str]:
    """Match a Unicode escape with its fallback, a byte escape, a control symbol or a newline."""
    fallback = rf"(?:[\r\n]*+(?:\\'..|\\[^u]|[^\\])){{0,{fallback_length}}}"
    return re.compile(rf"\\u(-?[0-9]{{1,5}}) ?{fallback}|\\'(..)|\\(.)|[\r\n]")


def _replace_fallback(escape: re.Match[str]) -> str:
    """Make a Unicode escape's fallback ASCII, so that `read_rtf` does not encode it as text."""
    return escape[0].encode("ascii", "replace").decode() if escape[1] else escape[0]


def _decode_escape(match: re.Match[str]) -> str:
    if match[1]:
        return chr(int(match[1]) & 0xFFFF)
    symbol = match[3] or ""
    return chr(int(match[2], 16)) if match[2] else {"_": "-", "~": " ", "-": ""}.get(symbol, symbol)


def _encode_text(text: str) -> str:
    code_units = struct.iter_unpack("<H", text.encode("utf-16-le", "surrogatepass"))
    return r"{\uc0" + "".join(rf"\u{unit} " for [unit] in code_units) + "}"
