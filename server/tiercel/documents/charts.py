"""Prepares the charts of a Word or PowerPoint file, which anydoc converts to tables."""

import re

from tiercel.documents import markdown
from tiercel.documents.package import Element, Package, create_element, join_text

_CHART_PATH = re.compile(r"(.*/)?charts/chart[^/]*\.xml")
_MAX_MISSING_POINTS = 1000


def rewrite_charts(package: Package) -> None:
    """Label each chart, and mark one whose series do not share their categories as not read."""
    for path in filter(_CHART_PATH.fullmatch, package.paths):
        root = package.load_xml(path)
        for cache in root.iter("{*}numCache", "{*}strCache"):
            _fill_missing_points(cache)
        series = list(root.iter("{*}ser"))
        categories = {tuple(item.text for item in _list_categories(each)) for each in series}
        title = root.find("{*}chart/{*}title")
        text = "" if title is None else join_text(title) or join_text(title, text_name="v")
        if len(categories) == 1 and all(categories):
            label = markdown.format_note("Chart", text) or "[Chart]"
        else:
            label = markdown.format_unread("Chart", text)
            for item in series:
                item.clear()
        root.insert(0, create_element(root, "title", label))  # anydoc reads the first title.


def _list_categories(series: Element) -> list[Element]:
    """Return the labels of the points of `series`, unless they have several levels."""
    has_levels = len(series.findall("{*}cat//{*}lvl")) > 1
    return [] if has_levels else series.findall("{*}cat//{*}v")


def _fill_missing_points(cache: Element) -> None:
    """Insert the empty points that a file omits, since anydoc ignores the index of a point."""
    next_index = 0
    for point in cache.findall("{*}pt"):
        text = point.get("idx", "")
        index = int(text) if re.fullmatch("[0-9]{1,9}", text) else next_index
        for _ in range(min(index - next_index, _MAX_MISSING_POINTS)):
            point.addprevious(create_element(point, "pt/v"))
        next_index = index + 1
