"""Time requests with pathological grammars: `python -m bench.abuse.grammars`.

The server may either serve or reject each request, but must respond within 60 seconds.
"""

import argparse
import sys
import time
from typing import Any

from bench.abuse.server_under_test import start_server
from bench.cases import SMALL_MODEL

_DEPTH = 12_000
_MAX_SECONDS = 60
_OBJECT_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
}


def _make_chain_grammar(prefix: str) -> str:
    """Return a Lark grammar of nested rules, or of nested terminals if `prefix` is uppercase."""
    lines = [f'{prefix}{index}: "a" {prefix}{index + 1}' for index in range(_DEPTH)]
    return "\n".join([f"start: {prefix}0", *lines, f'{prefix}{_DEPTH}: "b"'])


def _make_chain_schema() -> dict[str, Any]:
    definitions = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(_DEPTH)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(_DEPTH): {}}}


# Each value holds the request fields that specify the grammar.
PATHOLOGICAL_GRAMMARS: dict[str, dict[str, Any]] = {
    "references": {"guided_json": _make_chain_schema()},
    "rules": {"guided_grammar": _make_chain_grammar("r")},
    "terminals": {"guided_grammar": _make_chain_grammar("T")},
    "repeats": {"guided_regex": "((a{1000}){1000}){1000}"},
    "alternatives": {
        "guided_json": {"allOf": [{"anyOf": [_OBJECT_SCHEMA, {"required": ["a"]}]}] * 40}
    },
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    arguments, flags = parser.parse_known_args()  # Unknown flags go to `tiercel serve`.
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
    has_failed = False
    with start_server(f"m={arguments.model}", *flags) as server, server.create_client() as client:
        for name, fields in PATHOLOGICAL_GRAMMARS.items():
            start_time = time.perf_counter()
            status = client.post("/v1/chat/completions", json=body | fields).status_code
            seconds = time.perf_counter() - start_time
            print(f"{name:14} HTTP {status} {seconds:6.2f} s", flush=True)
            has_failed |= status not in (200, 400) or seconds >= _MAX_SECONDS
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
