"""The JSONL reader that the Batches API and `tiercel batch` share."""

import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.batches import COMPLETIONS, encode_lines, make_line
from tiercel.api.batches.input_file import iter_input_lines, split_lines


def split_chunks(data, size):
    return [data[offset : offset + size] for offset in range(0, len(data), size)]


def read_lines(data, chunk_size=7):
    return list(iter_input_lines(split_chunks(data, chunk_size), [COMPLETIONS], 1))


@given(st.lists(st.sampled_from([b"\n", b"\r\n", b" ", b"a", b"bc"])), st.integers(1, 9))
def test_lines_do_not_depend_on_chunk_size(pieces, chunk_size):
    data = b"".join(pieces)
    lines = enumerate(data.split(b"\n"), 1)
    expected = [(number, line.lstrip()) for number, line in lines if line.strip()]
    assert list(split_lines(split_chunks(data, chunk_size), 1000)) == expected


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_encodings_give_the_same_lines(encoding, bom):
    line = '{"custom_id": "%s", "url": "/v1/completions", "body": {"prompt": "é\u2028\u0a0a😀"}}'
    text = f"{bom}\r\n{line % 'a'}\r\n \r\n{line % 'b'}"
    lines = read_lines(text.encode(encoding))
    assert [(line.index, line.number, line.custom_id) for line in lines] == [
        (0, 2, "a"),
        (1, 4, "b"),
    ]
    assert {line.body.decode() for line in lines} == {'{"prompt": "é\u2028\u0a0a😀"}'}


def test_concatenated_files_may_each_have_a_byte_order_mark():
    data = b"".join(codecs.BOM_UTF8 + encode_lines([make_line(name)]) for name in "ab")
    assert [(line.custom_id, line.error) for line in read_lines(data)] == [("a", None), ("b", None)]


@pytest.mark.parametrize(
    ("data", "code", "custom_id"),
    [
        (b"{", "invalid_json_line", None),
        (b"[]", "invalid_json_line", None),
        (b'{"custom_id": "\xff"}', "invalid_json_line", None),
        (b"[" * 100_000, "invalid_json_line", None),
        (b'{"custom_id": 1}', "invalid_value", None),
        (b"{}", "missing_required_parameter", None),
        (b'{"custom_id": "x", "url": "/v1/completions"}', "missing_required_parameter", "x"),
        (make_line("x").replace("POST", "GET").encode(), "invalid_value", "x"),
        (make_line("x", "/v1/embeddings").encode(), "invalid_url", "x"),
        (make_line("a").encode(), "duplicate_custom_id", "a"),
        (make_line("x", prompt="a" * 2**21).encode(), "request_too_large", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_line_does_not_affect_its_neighbors(data, code, custom_id):
    content = b"\n".join([make_line("a").encode(), data, make_line("b").encode()])
    first, bad, last = read_lines(content, 4096)
    assert (bad.number, bad.error.code, bad.custom_id) == (2, code, custom_id)
    assert (first.error, last.error, last.number) == (None, None, 3)


@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_is_named_as_the_cause(indent):
    data = json.dumps([json.loads(make_line("a"))], indent=indent).encode()
    first_line, *_ = iter_input_lines([data], ["/v1/completions"], 1)
    assert "not a JSON array" in first_line.error.message
