"""Fuzz tests of the server's parsers. tests/node covers their behaviour on valid input."""

import json
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tool_calls import TOOL_CALL_SAMPLES, TOOLS
from tiercel.api.http import json_size
from tiercel.errors import ApiError
from tiercel.models import packed_file
from tiercel.models.architectures import read_model_config
from tiercel.node._detokenizer import Detokenizer, StopStrings
from tiercel.node.structured.grammar_builder import build_definitions
from tiercel.node.structured.model_formats import detect_format
from tiercel.node.structured.output_parser import OutputParser
from tiercel.node.structured.output_spec import OutputSpec, ReasoningState
from tiercel.rpc import control, frames, generation, nodes
from tiercel.rpc.common import Failure, Usage

many_examples = settings(max_examples=400)
split_offsets = st.lists(st.integers(0, 300), max_size=8)
byte_edits = st.lists(st.tuples(st.integers(0, 2**16), st.integers(0, 3), st.binary(max_size=3)))
rpc_messages = st.one_of(
    st.builds(generation.TextDelta, st.integers(0, 2**31), st.text()),
    st.builds(Failure, st.integers(0, 599), st.text()),
    st.builds(control.MetricsText, st.binary()),
    st.just(nodes.ReportCompletion("id", "lease", Usage(1, 2, 3), None, nodes.TokenTiming())),
    st.just(
        generation.RunInference(
            b"a", "b", generation.Generation(source=generation.Prompts([[1], "a"]))
        )
    ),
)
batches = st.lists(st.lists(st.tuples(st.integers(0, 2**40), rpc_messages)), min_size=1, max_size=3)


def split_at(data, offsets):
    boundaries = [0, *sorted(offsets), len(data) + 300]
    return [data[begin:end] for begin, end in pairwise(boundaries)]


def apply_edits(data, edits):
    data = bytearray(data)
    for offset, length, replacement in edits:
        offset %= len(data) + 1
        data[offset : offset + length] = replacement
    return bytes(data)


@given(batches, split_offsets)
def test_frames_are_reassembled_from_any_chunks(sent, offsets):
    reader, data = frames.FrameReader(), b"".join(map(frames.encode_frame, sent))
    received = [
        envelope for chunk in split_at(data, offsets) for envelope in reader.decode_frames(chunk)
    ]
    assert received == [envelope for batch in sent for envelope in batch]


@many_examples
@given(batches, byte_edits, st.booleans())
def test_corrupt_frame_yields_messages_or_rpc_error(sent, edits, has_valid_length):
    frame = frames.encode_frame(sent[0])
    body = apply_edits(frame[4:], edits)
    data = len(body).to_bytes(4, "little") + body if has_valid_length else apply_edits(frame, edits)
    try:
        received = list(frames.FrameReader().decode_frames(data))
    except frames.RpcError:
        return
    assert all(isinstance(message, frames.Message) for _, message in received)


@pytest.mark.parametrize(
    "body", [b"\xdd\xff\xff\xff\xff", b"\x91" * 10**5, b"\xdf\x7f\xff\xff\xff"]
)
def test_frame_with_excessive_length_or_depth_raises_rpc_error(body):
    with pytest.raises(frames.RpcError):
        list(frames.FrameReader().decode_frames(len(body).to_bytes(4, "little") + body))


@many_examples
@given(
    st.lists(st.sampled_from([b"a", b"b", b"\xc3", b"\xa9", b"\xf0\x9f", b"\x98\x80", b"\xff"])),
    st.lists(st.text("abé😀\ufffd", max_size=4), max_size=5),
    st.lists(st.integers(0, 20)),
)
def test_stop_strings_match_across_any_byte_boundary(parts, stop_strings, offsets):
    data = b"".join(parts)
    text, detokenizer = data.decode(errors="replace"), Detokenizer(StopStrings(stop_strings))
    matches = [
        (text.find(stop) + len(stop), text.find(stop), stop)
        for stop in stop_strings
        if stop and stop in text
    ]
    _, end, stop = min(matches, default=(0, len(text), None))
    released_text = (
        "".join(map(detokenizer.push_bytes, split_at(data, offsets))) + detokenizer.flush()
    )
    assert (released_text, detokenizer.stop_string, detokenizer.released_length) == (
        text[:end],
        stop,
        end,
    )


MARKUP = ["<think>", "</think>", "<tool_call>", "\n", " ", "\\", '"', "{", "}", "<", "[", "é"]


@many_examples
@given(
    st.sampled_from(list(TOOL_CALL_SAMPLES.values())),
    st.sampled_from(ReasoningState),
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 20), st.sampled_from(["", *MARKUP]))),
    split_offsets,
)
def test_corrupt_tool_call_parses_independently_of_chunking(
    sample, reasoning_state, parallel, edits, offsets
):
    def parse_chunks(parts):
        tools, events, answer = msgspec.structs.replace(TOOLS, parallel=parallel), [], []
        spec = OutputSpec(None, tools, detect_format(sample.template), reasoning_state)
        build_definitions(spec)  # The parser needs the argument types that this collects.
        parser = OutputParser(spec, 0, events.append, answer.append)
        for part in parts:
            parser.feed(part)
        parser.feed("", final=True)
        texts = {"answer": "".join(answer)}
        for event in events:
            key = type(event), getattr(event, "index", None)
            texts[key] = texts.get(key, "") + getattr(event, "text", getattr(event, "name", ""))
        return texts

    text = "<think>Hm.</think>\n" * (reasoning_state is not ReasoningState.CLOSED) + sample.output
    for offset, length, replacement in edits:
        text = text[:offset] + replacement + text[offset + length :]
    assert parse_chunks(split_at(text, offsets)) == parse_chunks(text) == parse_chunks([text])


@pytest.fixture(scope="module")
def packed_sample(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("packed") / "a.packed"
    manifest = packed_file.Manifest("tiny", read_model_config(tiny_model, "q8", 0))
    tensors = [(name, memoryview(bytes(range(40)))) for name in ("head", "embedding")]
    packed_file.write_packed_file(path, tensors, lambda: manifest)
    assert packed_file.read_packed_file(path).tensors["head"].tolist() == list(range(40))
    return path, path.read_bytes()


@many_examples
@given(edits=byte_edits, truncated_length=st.none() | st.integers(0, 2000), stamp=st.binary())
def test_corrupt_packed_file_is_rejected(packed_sample, edits, truncated_length, stamp):
    path, original = packed_sample
    path.unlink()
    path.write_bytes(data := apply_edits(original, edits)[:truncated_length])
    packed_file.get_stamp_path(path).write_bytes(stamp)
    assert (packed_file.read_packed_file(path) is not None) == (data == original)


def test_packed_file_with_deeply_nested_manifest_is_rejected(tmp_path):
    manifest = b'{"a":' + b"[" * 10**5
    (tmp_path / "a").write_bytes(manifest + len(manifest).to_bytes(4, "little") + bytes(4))
    assert packed_file.read_packed_file(tmp_path / "a") is None


json_syntax_text = st.text('"\\[]{},:a', max_size=6)
documents = st.recursive(
    json_syntax_text | st.integers(),
    lambda inner: st.lists(inner) | st.dictionaries(json_syntax_text, inner),
)


def get_depth(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(get_depth, value.values() if isinstance(value, dict) else value), default=0)


@given(documents, st.integers(1, 9))
def test_nesting_depth_ignores_string_contents(document, block_bytes):
    data, remaining_depth = (
        json.dumps(document).encode(),
        json_size.MAX_NESTING - get_depth(document),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "_BLOCK_BYTES", block_bytes)
        json_size.check_json_size(b"[" * remaining_depth + data + b"]" * remaining_depth)
        with pytest.raises(ApiError, match="nested"):
            json_size.check_json_size(
                b"[" * (remaining_depth + 1) + data + b"]" * (remaining_depth + 1)
            )
