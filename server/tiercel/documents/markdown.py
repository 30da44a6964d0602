"""The notation in which every reader writes tables, lists, scripts and what it cannot read."""

import re
from collections.abc import Iterable
from string import ascii_lowercase

# A reader encloses each piece of a superscript or subscript in a pair of Unicode noncharacters.
# They pass through a conversion library as text, and `finish_text` replaces them.
SUPERSCRIPT, SUBSCRIPT, BASELINE = ("\ufdd0", "\ufdd1"), ("\ufdd2", "\ufdd3"), ("", "")
_SCRIPT_MARKER = re.compile("[\ufdd0-\ufdd3]")
_INNERMOST_SCRIPT = re.compile("([\ufdd0\ufdd2])([^\ufdd0-\ufdd3]*)[\ufdd1\ufdd3]")
_SCRIPT_JOINT = re.compile("\ufdd1\ufdd0|\ufdd3\ufdd2")
_SIMPLE_SCRIPT = re.compile(r"[-+\u2212]?\d+|\w")
_UNMARKED_SUPERSCRIPT = re.compile(r"st|nd|rd|th|\[.*\]|[*†‡®™°]*")
_MAX_SCRIPT_DEPTH = 3
_MAX_REPEATED_CHARACTERS, _MAX_PADDED_COLUMNS = 200, 64
_ROMAN_DIGITS = (
    *((1000, "m"), (900, "cm"), (500, "d"), (400, "cd"), (100, "c"), (90, "xc"), (50, "l")),
    *((40, "xl"), (10, "x"), (9, "ix"), (5, "v"), (4, "iv"), (1, "i")),
)
_MAX_LETTERED_NUMBER = 4000
_SYMBOL_OFFSET = 0xF000  # Office adds this to the character codes of a symbol font.
_PRIVATE_SYMBOL = re.compile("[\uf020-\uf0ff]")
_SYMBOL_FONTS = {
    "symbol": {
        **{code: chr(code) for code in b" !#%&()+,./0123456789:;<=>?[]_{|}"},
        **dict(zip(range(0x41, 0x5B), "ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ", strict=True)),
        **dict(zip(range(0x61, 0x7B), "αβχδεφγηιϕκλμνοπθρστυϖωξψζ", strict=True)),
        **dict(zip(range(0xAB, 0xBC), "↔←↑→↓°±″≥×∝∂•÷≠≡≈", strict=True)),  # noqa: RUF001
        **{0x2A: "*", 0x2D: "-", 0x7E: "~", 0xA3: "≤", 0xA5: "∞", 0xD6: "√", 0xD7: "⋅"},
    },
    "wingdings": {
        **dict.fromkeys((0x6F, 0x71, 0x72, 0xA8), "☐"),
        **dict.fromkeys((0x78, 0xFD, 0xFE), "☒"),
        **dict.fromkeys((0x6C, 0x6E, 0x76, 0x9F, 0xA7, 0xD8), "•"),
        **{0x20: " ", 0xDF: "←", 0xE0: "→", 0xFB: "✗", 0xFC: "✓"},
    },
}


def enclose_text(text: str, markers: tuple[str, str]) -> str:
    """Put `markers` around `text`, but inside its leading and trailing whitespace."""
    if not (content := text.strip()):
        return text
    start = len(text) - len(text.lstrip())
    return text[:start] + markers[0] + content + markers[1] + text[start + len(content) :]


def is_symbol_font(font_name: str) -> bool:
    return font_name.lower() in _SYMBOL_FONTS


def decode_symbols(text: str, font_name: str) -> str:
    """Return the characters that `text` shows in a font. In Symbol, an "m" shows a Greek mu."""
    if (table := _SYMBOL_FONTS.get(font_name.lower())) is None:
        return text
    return re.sub(
        "[ -\xff\uf020-\uf0ff]", lambda match: table.get(ord(match[0]) & 0xFF, "\ufffd"), text
    )


def encode_symbol(code: int) -> str:
    return chr(_SYMBOL_OFFSET | code & 0xFF)


def finish_text(text: str) -> str:
    """Write scripts as in 10^6 and x_(i+1), and mark the symbols of an unknown font."""

    def format_script(match: re.Match[str]) -> str:
        operator, content = "^" if match[1] == SUPERSCRIPT[0] else "_", match[2]
        if operator == "^" and _UNMARKED_SUPERSCRIPT.fullmatch(content):
            return content
        next_character = match.string[match.end() : match.end() + 1]
        is_simple = _SIMPLE_SCRIPT.fullmatch(content) and not (
            next_character.isalnum() and next_character.isdigit() == content[-1].isdigit()
        )
        return operator + (content if is_simple else f"({content})")

    text = _SCRIPT_JOINT.sub("", text)
    for _ in range(_MAX_SCRIPT_DEPTH):
        text = _INNERMOST_SCRIPT.sub(format_script, text)
    return _PRIVATE_SYMBOL.sub("\ufffd", _SCRIPT_MARKER.sub("", text)).strip("\n")


def format_note(label: str, text: str) -> str:
    """Return a header, a comment or the like, on one line; or "" if `text` is blank."""
    return f"[{label}: {' '.join(text.split())}]" if text.strip() else ""


def format_comment(author: str, text: str) -> str:
    return format_note(f"Comment by {author}" if author else "Comment", text)


def format_unread(subject: str, description: str = "") -> str:
    """Return the marker for an image or another object whose content is missing from the text."""
    return format_note(f"{subject}, not read", description) or f"[{subject}, not read]"


def format_checkbox(is_checked: bool) -> str:
    return "☒" if is_checked else "☐"


def format_item_label(marker: str, number: int, *, repeats_letter: bool) -> str:
    """`marker` is "bullet", "decimal", or "lower_" or "upper_" followed by "alpha" or "roman".

    After z, Word repeats a letter (aa, bb), and HTML counts in base 26 (aa, ab).
    """
    if marker == "bullet":
        return "*"
    if marker == "decimal" or not 0 < number < _MAX_LETTERED_NUMBER:
        return f"{number}."
    label = ""
    if marker.endswith("roman"):
        for value, digits in _ROMAN_DIGITS:
            label, number = label + digits * (number // value), number % value
    elif repeats_letter:
        label = ascii_lowercase[(number - 1) % 26] * ((number + 25) // 26)
    else:
        while number:
            number, index = divmod(number - 1, 26)
            label = ascii_lowercase[index] + label
    return f"{label.upper() if marker.startswith('upper') else label}."


def format_list_item(label: str, text: str) -> str:
    return f"{label} " + re.sub("\n+", "\n" + " " * min(len(label) + 1, 4), text.strip())


def format_quote(text: str) -> str:
    return "\n".join(f"> {line}".rstrip() for line in text.split("\n")) if text else ""


def repeat_merged_cell(text: str) -> str:
    """Return the text for each further row that a cell spans."""
    return text if len(text) <= _MAX_REPEATED_CHARACTERS else "(same as above)"


def format_table(rows: Iterable[list[str]]) -> str:
    """Return a table without its empty rows. The first row is its header."""
    cells = [[_format_cell(text) for text in row] for row in rows]
    if not (cells := [row for row in cells if any(row)]):
        return ""
    column_count = max(map(len, cells))
    cells[0] += [""] * (column_count - len(cells[0]))
    for row in cells:  # One very wide row must not multiply the size of all others.
        row += [""] * (min(column_count, _MAX_PADDED_COLUMNS) - len(row))
    cells.insert(1, ["---"] * column_count)
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _format_cell(text: str) -> str:
    text = text.strip().replace("|", r"\|")
    return "<br>".join(filter(None, map(str.strip, text.split("\n")))) if "\n" in text else text
