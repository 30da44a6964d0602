"""Orders the text of one PDF page by its positions: prose column by column, and tables by row."""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import reduce
from operator import or_

from tiercel.documents import markdown

LINE_END_HYPHEN = "\x02"  # pdfium's code for a hyphen that breaks a word across lines
_LIST_LABEL = re.compile(r"[^\w\s]|\(?(\d{1,3}|[a-zA-Z]|[ivx]+)[.)]")
_MAX_ROW_GAP, _MIN_PARAGRAPH_GAP = 2.0, 0.8  # in line heights
_MIN_PROSE_LINES, _MIN_PROSE_CHARACTERS = 3, 20
_MAX_COLUMNS = _MAX_TRACKED_ROWS = 100
_HEADING_ONLY, _VALUES_ONLY = (True, False), (False, True)  # which cells of a column have text
_MAX_HEADING_ROWS = 3  # that may precede columns of prose without crossing their gutter


@dataclass
class Segment:
    """A piece of one line that has no wide gap. The y axis points up."""

    left: float
    bottom: float
    right: float
    top: float
    text: str = ""
    is_field: bool = False


_Row = list[Segment]  # from left to right


class _Columns:
    """The disjoint horizontal intervals that some rows cover, from left to right."""

    def __init__(self) -> None:
        self.lefts: list[float] = []
        self.rights: list[float] = []
        self._row_masks: list[int] = []  # a bit for each of the first rows that has text there
        self._row_count = 0

    def find_overlap(self, segment: Segment) -> range:
        return range(
            bisect_left(self.rights, segment.left), bisect_right(self.lefts, segment.right)
        )

    def add_row(self, row: _Row) -> None:
        for segment in row:
            overlap = self.find_overlap(segment)
            indices = slice(overlap.start, overlap.stop)
            self.lefts[indices] = [min([segment.left, *self.lefts[indices]])]
            self.rights[indices] = [max([segment.right, *self.rights[indices]])]
            row_bit = 1 << self._row_count if self._row_count < _MAX_TRACKED_ROWS else 0
            self._row_masks[indices] = [reduce(or_, self._row_masks[indices], row_bit)]
        self._row_count += 1

    def can_merge(self, overlap: range) -> bool:
        """Return whether no row has text in more than one of the columns `overlap`."""
        masks = self._row_masks[overlap.start : overlap.stop]
        return sum(masks) == reduce(or_, masks, 0)

    def split_row(self, row: _Row) -> list[_Row]:
        cells: list[_Row] = [[] for _ in self.lefts]
        for segment in row:
            cells[self.find_overlap(segment).start].append(segment)
        return cells


def format_segments(segments: list[Segment]) -> str:
    rows, texts, start = _group_rows(segments), [], 0
    for block_start, block_end, columns in _find_prose_blocks(rows):
        texts.append(_format_rows(rows[start:block_start]))
        texts += [_format_rows(_group_rows(column)) for column in columns]
        start = block_end
    return "\n\n".join(filter(None, [*texts, _format_rows(rows[start:])]))


def _group_rows(segments: list[Segment]) -> list[_Row]:
    rows: list[_Row] = []
    for segment in sorted(segments, key=lambda item: -item.top - item.bottom):
        first = rows[-1][0] if rows else segment
        overlap = min(first.top, segment.top) - max(first.bottom, segment.bottom)
        if rows and overlap > min(first.top - first.bottom, segment.top - segment.bottom) / 2:
            rows[-1].append(segment)
        else:
            rows.append([segment])
    return [sorted(row, key=lambda item: item.left) for row in rows]


def _measure_gap(upper: _Row, lower: _Row) -> float:
    """Return the space between two rows, in line heights."""
    height = min(row[0].top - row[0].bottom for row in (upper, lower))
    return (min(item.bottom for item in upper) - max(item.top for item in lower)) / (height or 1)


def _find_prose_blocks(rows: list[_Row]) -> list[tuple[int, int, list[list[Segment]]]]:
    """Return the ranges of rows that are set in columns of prose, and each column's segments."""
    blocks, start, skipped_count = [], 0, 0
    while start < len(rows):
        columns, end = _Columns(), start
        while end < len(rows) and not _closes_gutter(columns, rows[end]):
            if end > start and _measure_gap(rows[end - 1], rows[end]) > 2 * _MAX_ROW_GAP:
                break
            columns.add_row(rows[end])
            end += 1
            # The baselines of two columns can differ, so a gutter may appear in the second row.
            if end - start > 1 and not 1 < len(columns.lefts) <= _MAX_COLUMNS:
                end = start + 1
                break
        contents: list[list[Segment]] = [[] for _ in columns.lefts]
        for segment in (item for row in rows[start:end] for item in row):
            contents[columns.find_overlap(segment).start].append(segment)
        # A centered title or page number lies in the gutter, and is a column of its own.
        if sum(map(len, contents)) >= 2 * _MIN_PROSE_LINES and _are_prose_columns(contents):
            blocks.append((start, end, contents))
        elif end > start + 1 and skipped_count < _MAX_HEADING_ROWS:
            start, skipped_count = start + 1, skipped_count + 1
            continue
        start, skipped_count = end, 0
    return blocks


def _closes_gutter(columns: _Columns, row: _Row) -> bool:
    """Return whether `row` crosses a gap between two columns that are wide enough for prose."""
    for segment in row:
        min_width = 8 * (segment.top - segment.bottom)
        widths = [columns.rights[i] - columns.lefts[i] for i in columns.find_overlap(segment)]
        if len(widths) > 1 and (
            sum(width > min_width for width in widths) > 1 or len(widths) == len(columns.lefts)
        ):
            return True
    return False


def _are_prose_columns(columns: list[list[Segment]]) -> bool:
    """Return whether the columns are about equally wide, and mostly filled with long lines."""
    columns = [column for column in columns if len(column) > 1]
    widths = [
        max(item.right for item in each) - min(item.left for item in each) for each in columns
    ]
    if len(columns) < 2 or min(widths) < 0.6 * max(widths):
        return False
    full_counts = [
        sum(
            item.right - item.left > 0.7 * width and len(item.text) >= _MIN_PROSE_CHARACTERS
            for item in column
            if not item.is_field
        )
        for column, width in zip(columns, widths, strict=True)
    ]
    return all(full_counts) and any(
        count >= max(_MIN_PROSE_LINES, len(column) / 2)
        for count, column in zip(full_counts, columns, strict=True)
    )


def _format_rows(rows: list[_Row]) -> str:
    rows, start = [_join_label(row) for row in rows], 0
    parts: list[str] = []
    while start < len(rows):
        end = _find_table_end(rows, start)
        is_table = end > start + 1
        is_apart = start and _measure_gap(rows[start - 1], rows[start]) > _MIN_PARAGRAPH_GAP
        if start:
            parts.append("\n\n" if is_table or is_apart or parts[-1].endswith(" |") else "\n")
        parts.append(_format_table(rows[start:end]) if is_table else _join_segments(rows[start]))
        start = end
    return "".join(parts)


def _join_label(row: _Row) -> _Row:
    """Join a list item or a form field with its label, so that they do not form a table."""
    if len(row) != 2:
        return row
    first, second = row
    if _LIST_LABEL.fullmatch(first.text) or (second.is_field and first.text.endswith(":")):
        text = (
            markdown.decode_symbols(first.text, "symbol") if first.text == "\uf0b7" else first.text
        )
        return [
            Segment(first.left, second.bottom, second.right, second.top, f"{text} {second.text}")
        ]
    return row


def _find_table_end(rows: list[_Row], start: int) -> int:
    """Return the end of the table that starts at the row `start`, or `start + 1` for no table."""
    columns, end = _Columns(), start + 1
    columns.add_row(rows[start])
    for index in range(start + 1, len(rows)) if 1 < len(rows[start]) <= _MAX_COLUMNS else ():
        row = rows[index]
        overlaps = [columns.find_overlap(segment) for segment in row]
        occupied = [column for overlap in overlaps for column in overlap]
        if (
            _measure_gap(rows[index - 1], row) > _MAX_ROW_GAP
            or not all(map(columns.can_merge, overlaps))
            or len(set(occupied)) < len(occupied)
            or len(columns.lefts) > _MAX_COLUMNS
            or index - end > _MAX_TRACKED_ROWS
        ):
            break
        columns.add_row(row)
        if len(row) > 1 or overlaps[0].start > 0:  # A table does not end with a line of prose.
            end = index + 1
    return end


def _format_table(rows: list[_Row]) -> str:
    columns = _Columns()
    for row in rows:
        columns.add_row(row)
    grid = [[_join_segments(cell) for cell in columns.split_row(row)] for row in rows]
    # A heading that is aligned differently from its values can lie entirely beside them.
    for pair in ((_HEADING_ONLY, _VALUES_ONLY), (_VALUES_ONLY, _HEADING_ONLY)):
        kinds = [(bool(cells[0]), any(cells[1:])) for cells in zip(*grid, strict=True)]
        for index in reversed(range(len(kinds) - 1)):
            if (kinds[index], kinds[index + 1]) == pair:
                for cells in grid:
                    cells[index : index + 2] = [cells[index] + cells[index + 1]]
    return markdown.format_table(grid)


def _join_segments(segments: list[Segment]) -> str:
    return " ".join(segment.text for segment in segments)
