"""Measure the CPU time of rejecting oversized requests: `python -m bench.abuse.limits`.

Each request is far above one of the limits in docs/api.md. The server must reject it with less than
5 seconds of CPU time in any one role.
"""

import argparse
import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from bench.abuse.server_under_test import ServerUnderTest, start_server
from bench.cases import SMALL_MODEL
from tiercel.settings import MIB

_MAX_CPU_SECONDS = 5
_CONTEXT_LENGTH = 1024
_COMPLETIONS_PATH = "/v1/completions"
_MESSAGE = {"role": "user", "content": "a"}
_FILE_PART = {"type": "file", "file": {"file_id": "FILE_ID"}}
_FOUR_BYTE_TOKEN = 260  # " the" in SmolLM2's vocabulary

Request = tuple[str, dict[str, Any] | bytes]  # (path, JSON fields or raw body)


class LimitCase(NamedTuple):
    row_name: str  # The start of its row in the table of limits in docs/api.md.
    limit: int
    large_size: int
    message_part: str  # A part of the expected error message.
    build_request: Callable[[int], Request]


def _build_chat(**fields: object) -> Request:
    return "/v1/chat/completions", {"messages": [_MESSAGE], **fields}


def _build_completion(**fields: object) -> Request:
    return _COMPLETIONS_PATH, {"prompt": "a", **fields}


def _build_raw_json(value: bytes) -> Request:
    return _COMPLETIONS_PATH, b'{"model": "m", "prompt": "a", "guided_json": {"a": %b}}' % value


def _build_json_array(item: bytes, count: int) -> Request:
    return _build_raw_json(b"[" + (item + b",") * count + item + b"]")


def _build_nested_schema(depth: int) -> dict[str, Any]:
    return {"items": _build_nested_schema(depth - 1)} if depth else {}


def _build_tool_chat(tool_count: int, **schema: object) -> Request:
    return _build_chat(tools=[{"name": f"f{i}", "parameters": schema} for i in range(tool_count)])


# The cases assume a model `m` with SmolLM2's tokenizer and a context length of 1,024 tokens.
_CASES: list[tuple[str, int, int, str, Callable[[int], Request]]] = [
    ("Request body", 32 * MIB, 64 * MIB, "32 MiB", lambda n: (_COMPLETIONS_PATH, b" " * n)),
    ("JSON nesting", 200, 10**7, "200 levels", lambda n: _build_raw_json(b"[" * n + b"]" * n)),
    ("JSON values", 2**22, 15 * 10**6, "values", lambda n: _build_json_array(b"1", n)),
    ("JSON objects", 2**20, 10**7, "objects", lambda n: _build_json_array(b"{}", n)),
    ("Messages", 10_000, 300_000, "10000", lambda n: _build_chat(messages=[_MESSAGE] * n)),
    ("Messages", 10_000, 300_000, "10000", lambda n: ("/v1/responses", {"input": [_MESSAGE] * n})),
    ("Prompt", 1024, 30 * MIB, "1024 tokens", lambda n: _build_completion(prompt="1" * n)),
    ("Prompt", 1024, 4 * 10**6, "1024 tokens", lambda n: _build_completion(prompt=[1] * n)),
    (
        "Prompt",
        1024,
        15_000,
        "1024 tokens",
        lambda n: ("/v1/embeddings", {"input": ["1" * n] * 2048}),
    ),
    ("Text to", 2**23, 30 * MIB, "8388608", lambda n: ("/tokenize", {"prompt": "a" * n})),
    ("Text to", 2**22, 5 * 10**6, "8388608", lambda n: ("/tokenize", {"prompt": "é" * n})),
    (
        "Text to",
        2**21,
        4 * 10**6,
        "8388608",
        lambda n: ("/detokenize", {"tokens": [_FOUR_BYTE_TOKEN] * n}),
    ),
    (
        "Tokens that `echo`",
        48,
        1000,
        "2097152",
        lambda n: _build_completion(prompt=[[1] * n] * 16, n=128, echo=True, logprobs=20),
    ),
    ("`n`", 128, 10**9, "128", lambda n: _build_completion(n=n)),
    ("Prompts times", 2048, 4 * 10**6, "2048", lambda n: _build_completion(prompt=["a"] * n)),
    ("Prompts times", 2048, 4 * 10**6, "2048", lambda n: ("/v1/embeddings", {"input": ["a"] * n})),
    (
        "Prompts times",
        2048,
        4 * 10**6,
        "2048",
        lambda n: ("/v1/rerank", {"query": "a", "documents": ["a"] * n}),
    ),
    ("Stop strings", 64, 10**6, "64", lambda n: _build_completion(stop=["a"] * n)),
    ("Stop strings", 4096, 30 * MIB, "4096", lambda n: _build_completion(stop="a" * n)),
    ("Stop tokens", 64, 10**6, "64", lambda n: _build_completion(stop_token_ids=[1] * n)),
    ("`top_logprobs`", 20, 10**9, "20", lambda n: _build_chat(logprobs=True, top_logprobs=n)),
    (
        "`logit_bias`",
        512,
        49_000,
        "1048576",
        lambda n: _build_completion(prompt=["a"] * 2048, logit_bias=dict.fromkeys(range(n), 1)),
    ),
    ("Tools", 512, 200_000, "512", _build_tool_chat),
    ("Tools", 128, MIB, "128", lambda n: _build_chat(tools=[{"name": "f" * n}])),
    (
        "A schema",
        MIB,
        30 * MIB,
        "1048576",
        lambda n: _build_completion(guided_json={"title": "a" * n}),
    ),
    ("A schema", MIB, 30 * MIB, "1048576", lambda n: _build_completion(guided_regex="a" * n)),
    ("A schema", 2048, 60_000, "1048576", lambda n: _build_tool_chat(512, title="a" * n)),
    (
        "A schema",
        100,
        190,
        "100 levels",
        lambda n: _build_completion(guided_json=_build_nested_schema(n)),
    ),
    ("`model`", 4096, 30 * MIB, "4096", lambda n: _build_completion(model="m" * n)),
    (
        "Files in a request",
        100,
        200_000,
        "100 files",
        lambda n: _build_chat(messages=[{"role": "user", "content": [_FILE_PART] * n}]),
    ),
]
LIMIT_CASES = list(map(LimitCase._make, _CASES))

# Each has the maximum number of messages, which the server must merge before it rejects the prompt.
MERGED_MESSAGE_REQUESTS: list[Request] = [
    (path, {field: [{"role": role, "content": "a" * 3000}] * 10_000, "max_tokens": 1})
    for path, field, role in (
        ("/v1/responses", "input", "assistant"),
        ("/v1/messages", "messages", "user"),
    )
]


def encode_body(body: dict[str, Any] | bytes, file_id: str) -> bytes:
    """Return the bytes to send. File parts refer to the uploaded file `file_id`."""
    if isinstance(body, bytes):
        return body
    return json.dumps({"model": "m"} | body).replace("FILE_ID", file_id).encode()


def _measure_rejection(server: ServerUnderTest, name: str, path: str, **options: Any) -> bool:
    """Print the CPU time of the busiest role for one POST, and return whether it is acceptable."""
    start_seconds = server.get_cpu_seconds()
    with server.create_client() as client:
        status = client.post(path, **options).status_code
    seconds = max(end - start_seconds[pid] for pid, end in server.get_cpu_seconds().items())
    print(f"{name:20} {path:22} HTTP {status} {seconds:5.2f} s", flush=True)
    return status in (400, 413) and seconds < _MAX_CPU_SECONDS


def _make_upload_form(size: int) -> dict[str, Any]:
    return {"files": {"file": ("a.txt", b"a" * size)}, "data": {"purpose": "user_data"}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    arguments, flags = parser.parse_known_args()  # Unknown flags go to `tiercel serve`.
    with start_server(f"m={arguments.model}", "--context", str(_CONTEXT_LENGTH), *flags) as server:
        with server.create_client() as client:
            file_id = client.post("/v1/files", **_make_upload_form(10)).json()["id"]
        requests = [(case.row_name, case.build_request(case.large_size)) for case in LIMIT_CASES]
        requests += [("Merged messages", request) for request in MERGED_MESSAGE_REQUESTS]
        results = [
            _measure_rejection(server, name, path, content=encode_body(body, file_id))
            for name, (path, body) in requests
        ]
        results.append(
            _measure_rejection(server, "Uploaded file", "/v1/files", **_make_upload_form(100 * MIB))
        )
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
