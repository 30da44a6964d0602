"""Converts a document to Markdown through anydoc's document model.

anydoc resolves styles, numbering, merged cells, equations, charts and number formats. It has no
notion of scripts, hidden text, headers or comments, so each format's reader first rewrites those
as ordinary text.
"""

import re
from itertools import groupby

import anydoc

from tiercel.documents import markdown
from tiercel.documents.errors import (
    DocumentError,
    create_corrupt_error,
    create_encrypted_error,
    create_scanned_error,
)

# What a scan consists of: the markers of images, and of the slides that hold them.
_SCAN_MARKER = re.compile(r"\[(Image, not read|Slide \d+)[^\]\n]*\]")


def convert_document(data: bytes, format_name: "anydoc.Format") -> str:
    name = format_name.upper()
    try:
        document = anydoc.to_document(data, format_name)
    except anydoc.EncryptedError:
        raise create_encrypted_error(name) from None
    except anydoc.ResourceLimitError as error:
        raise DocumentError("file_too_large", f"The {name} is too large: {error}.") from None
    except anydoc.ConvertError as error:
        raise create_corrupt_error(name, error) from None
    notes = [f"[^{note.id}]: {_format_blocks(note.blocks).strip()}" for note in document.notes]
    text = markdown.finish_text("\n\n".join([_format_blocks(document.blocks), *notes]))
    if _SCAN_MARKER.sub("", text).strip():
        return text
    if "[Image" in text:
        raise create_scanned_error(name)
    return ""


def _format_blocks(blocks: list[anydoc.Block] | None) -> str:
    return "\n\n".join(text for text in map(_format_block, blocks or ()) if text.strip())


def _format_block(block: anydoc.Block) -> str:
    match block.kind:
        case "paragraph":
            return _format_inlines(block.content).strip()
        case "heading":
            return f"{'#' * (block.level or 1)} {' '.join(_format_inlines(block.content).split())}"
        case "list":
            return _format_list(block.list) if block.list else ""
        case "table":
            return _format_table(block.table) if block.table else ""
        case "block_quote":
            return markdown.format_quote(_format_blocks(block.blocks))
        case "code_block":
            return f"```\n{block.text}\n```"
        case "math":
            return f"$${block.text}$$"
    return "---"


def _format_list(items: anydoc.List) -> str:
    marker = items.marker
    return "\n".join(
        markdown.format_list_item(
            item.marker_label or markdown.format_item_label(marker, number, repeats_letter=True),
            _format_blocks(item.blocks),
        )
        for number, item in enumerate(items.items, items.start)
    )


def _format_table(table: anydoc.Table) -> str:
    rows: list[list[str]] = []
    for slots in table.grid:
        row, has_own_text = [], False
        for column, slot in enumerate(slots):
            text = ""
            if cell := slot.cell:
                text = _format_blocks(cell.blocks)
                has_own_text = has_own_text or bool(text)
            elif slot.origin_col == column and (origin_row := slot.origin_row) is not None:
                text = markdown.repeat_merged_cell(rows[origin_row][column])
            row.append(text)
        rows.append(row if has_own_text else [""] * len(row))
    if table.kind == "layout":
        return "\n\n".join(text for row in rows for text in row if text)
    return markdown.format_table(rows)


def _format_inlines(inlines: list[anydoc.Inline] | None) -> str:
    parts = []
    for emphasis, group in groupby(inlines or (), _get_emphasis):
        text = "".join(map(_format_inline, group))
        parts.append(markdown.enclose_text(text, (emphasis, emphasis[::-1])) if emphasis else text)
    return "".join(parts)


def _get_emphasis(inline: anydoc.Inline) -> str:
    style = inline.style
    return "~~" * style.strike + "**" * style.bold + "*" * style.italic if style else ""


def _format_inline(inline: anydoc.Inline) -> str:
    match inline.kind:
        case "text":
            return inline.text or ""
        case "link":
            text, target = _format_inlines(inline.content), inline.target
            if not target or target.kind == "anchor" or target.value == text:
                return text
            return f"[{text}]({target.value})"
        case "image":
            return markdown.format_unread("Image", inline.alt or "")
        case "note_ref":
            return f"[^{inline.note_id}]"
        case "line_break":
            return "\n"
        case "math":
            return f"${inline.text}$"
        case "checkbox":
            return markdown.format_checkbox(bool(inline.checked))
    return ""
