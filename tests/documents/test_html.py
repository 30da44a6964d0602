"""HTML to Markdown."""

import pytest

from tests.support.complexity import count_executed_lines
from tiercel.documents.html import convert_html

CASES = {
    "unclosed items": (
        "<ol start=9><li>a<li><p>b<li>c<ul><li>d<li>e</ul><li value=2>f</ol>",
        "9. a\n10. b\n11. c\n    * d\n    * e\n2. f",
    ),
    "lettered and roman items": (
        "<ol type=a start=26><li>p<li>q<li>r<ol type=I start=3><li>s<li>t</ol>"
        "<li type=i value=9>u<li type=1>v</ol>",
        "z. p\naa. q\nab. r\n    III. s\n    IV. t\nix. u\n10. v",
    ),
    "reversed items": (
        "<ol reversed><li>a<li hidden>b<li><li>c</ol><ol reversed type=A start=1><li>d<li>e</ol>",
        "3. a\n1. c\n\nA. d\n0. e",
    ),
    "unclosed cells": (
        "<table><tr><th><b>a<th>b<tr><td>1|2<td><p>3<p>4</table>",
        "| **a** | b |\n| --- | --- |\n| 1\\|2 | 3<br>4 |",
    ),
    "merged cells": (
        "<table><tfoot><tr><td>f</tfoot><tr><td colspan=2>a<td rowspan=2>b"
        "<tr><td rowspan=9>1<td>2<tr><td>3<td>4</table>",
        "| a |  | b |\n| --- | --- | --- |\n| 1 | 2 | b |\n| 1 | 3 | 4 |\n| f |  |  |",
    ),
    "xhtml": ("<head><title/><script src='a.js' /></head><p>a</p>", "a"),
    "self-closing tag in a script": ("<script>$('<script/>').load()</script><p>a</p>", "a"),
    "hidden text in code and drawings": (
        "<pre>a <i hidden>1</i><script>2</script><b>b<!-- 3 --></b></pre>"
        "<svg><g style='display: none'><text>4</text></g><g><text>c<tspan>d</tspan></text></svg>",
        "```\na b\n```\n\ncd",
    ),
    "comment in an equation": (
        "<math><mfrac><!-- half --><mn>1</mn><mn>2</mn></mfrac></math>",
        "$(1)/(2)$",
    ),
    "link text that starts its target": (
        "<a href=report-2024.pdf>report</a> <a href='https://a.org/'>https://a.org</a>",
        "[report](report-2024.pdf) https://a.org",
    ),
    "layout table": ("<table role=presentation><tr><td>a<td>b</table>", "a\n\nb"),
    "scripts": (
        "10<sup>6</sup>, 2<sup>n<sup>2</sup></sup>, H<sub>2</sub>O, x<sub>i</sub>y, "
        "1<sup>st</sup>, 5<span style='vertical-align: super'>-</span><sup>3</sup>",
        "10^6, 2^(n^2), H_2O, x_(i)y, 1st, 5^-3",
    ),
    "hidden text": (
        "<style>.a, #b { display: none } .c { display: none } .c.open { display: block }"
        "@media print { .d { display: none } }</style><i hidden>1</i><i class='x a'>2</i>"
        "<i id=b>3</i><p style='color: red; DISPLAY:none'>4</p><!-- 5 --><template>6</template>"
        "<p class='c open'>seven<p class=d>eight",
        "seven\n\neight",
    ),
    "form": (
        "<input type=checkbox checked>Yes <input type=checkbox>No <input value=Jane>"
        "<input type=hidden value=x><select><option>a<option selected>b</select>",
        "☒ Yes ☐ No Jane b",
    ),
    "equation": (
        "<math><mfrac><mn>1</mn><msup><mi>x</mi><mn>2</mn></msup></mfrac></math>",
        "$(1)/(x^(2))$",
    ),
    "images": (
        "<p>See <img alt='a cat' src='data:,x'> here<img alt=''><p><img src=a.png>",
        "See a cat here\n\n[Image, not read]",
    ),
    "whitespace": (
        "<p> a \n <b> b </b><br> c</p><pre>x\n  y<br>\n\nz</pre><blockquote><p>q<p>r</blockquote>",
        "a **b**\nc\n\n```\nx\n  y\n\n\nz\n```\n\n> q\n>\n> r",
    ),
    "link and deletion": (
        "<a href='https://example.org/a'>A</a> <a href=#top>top</a> <del>5</del> 4",
        "[A](https://example.org/a) top ~~5~~ 4",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_html_is_converted(name):
    markup, expected = CASES[name]
    assert convert_html(markup) == expected


@pytest.mark.parametrize(
    ("start_tags", "item"),
    [
        ("<ol>", "<li>a</li>"),
        ("<ol reversed>", "<li>a"),
        ("<p>", "<img alt=a>"),
        ("<table><thead>", "<tr><td>a</td></tr>"),
        ("<table>", "<tbody><tr><td>a</td></tr></tbody>"),
    ],
)
def test_executed_lines_are_linear_in_sibling_count(start_tags, item):
    def count_lines(item_count):
        def convert_items():
            assert convert_html(start_tags + item * item_count).count("a") == item_count

        return count_executed_lines(convert_items)

    assert count_lines(1000) < 11 * count_lines(100)
