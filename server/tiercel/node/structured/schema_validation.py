"""Validates JSON texts against loaded schemas, in a subprocess.

Validation can take exponential time, and holds the GIL, so it cannot run in the node.
"""

import json
import sys
import threading
from typing import Any

from tiercel.node.structured.limited_process import apply_limits, run_limited_process
from tiercel.node.structured.schemas import PATH_KEYWORD


def find_violation(
    checks: list[tuple[str, list[str]]], cancelled: threading.Event
) -> tuple[int, str] | None:
    """Check each loaded schema, and then its JSON texts. Raise ValueError if a limit is exceeded.

    Return None, or the index of the first check that fails and a description of the failure.
    """
    task = "validating against the schema"
    result = json.loads(run_limited_process(__name__, json.dumps(checks), task, cancelled))
    return (result[0], result[1]) if result else None


def run_checks(checks: list[tuple[str, list[str]]]) -> tuple[int, str] | None:
    """Do the work of `find_violation` in this process."""
    from jsonschema_rs import Draft202012Validator, ValidationError

    for index, (source, texts) in enumerate(checks):
        schema = json.loads(source)
        try:
            validator = Draft202012Validator(schema, validate_formats=True, offline=True)
        except ValidationError as error:
            location = _describe_keyword(schema, error.instance_path)
            return index, f"{location} is invalid: {error.message[:200]}"
        for text in texts:
            try:
                validator.validate(json.loads(text))
            except json.JSONDecodeError:  # A stop token has ended it.
                return index, "the JSON is incomplete"
            except ValidationError as violation:
                pointer = "".join(f"/{segment}" for segment in violation.instance_path)
                location = _describe_keyword(schema, violation.schema_path)
                return index, f"the value at #{pointer[:200]} violates {location}"
    return None


def _describe_keyword(schema: Any, segments: list[str | int]) -> str:
    """Return the last keyword that `segments` reach, and its path in the client's schema."""
    description, node = "the schema", schema
    for segment in segments:
        if isinstance(node, dict):
            if isinstance(path := node.get(PATH_KEYWORD), str):
                description = f"'{segment}' at {path}"
            node = node.get(str(segment))
        elif isinstance(node, list):
            node = node[int(segment)]
    return description


if __name__ == "__main__":
    apply_limits()
    json.dump(run_checks(json.load(sys.stdin)), sys.stdout)
