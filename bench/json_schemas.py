"""Count the schemas of JSONSchemaBench that are rejected: `python -m bench.json_schemas DATA`.

DATA is the `data` directory of https://github.com/guidance-ai/jsonschemabench. Each schema is used
as a response format and, if it describes an object, as a tool in each syntax of arguments. Random
outputs of each response format's grammar are then checked with the `jsonschema` package, which the
server does not use. The exit status is 1 if the server would return an invalid one.
"""

import argparse
import json
import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry

from tiercel.errors import ApiError
from tiercel.node.structured.compile_check import STACK_BYTES
from tiercel.node.structured.model_formats import detect_format
from tiercel.node.structured.output_spec import OutputSpec
from tiercel.node.structured.schema_compiler import SchemaCompiler
from tiercel.node.structured.schema_validation import run_checks
from tiercel.node.structured.string_constraints import FORMAT_PATTERNS
from tiercel.node.structured.vocabulary import Definition, create_matcher, serialize_grammar
from tiercel.rpc.generation import OutputFormat, Tool, ToolOptions

# For each syntax of arguments, the part of a chat template that selects it.
_TEMPLATE_MARKERS = {
    "JSON": "<tool_call>",
    "Qwen XML": "<parameter=",
    "GLM": "<arg_key>",
    "Gemma 4": "<|tool_call>call:",
    "LFM2": "<|tool_call_start|>",
}
_MAX_OUTPUT_BYTES = 3000
_FORMAT_CHECKER = jsonschema.FormatChecker(())
_FORMAT_CHECKER.checkers = {
    name: checker
    for name, checker in jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers.items()
    if name in FORMAT_PATTERNS  # The server treats any other format as an annotation.
}
_BYTE_TOKENIZER = LLTokenizer("byte")
# Random text would rarely end a string or a container, so the closing characters are preferred.
_BYTE_WEIGHTS = np.array([byte < 127 for byte in range(255)], dtype=float)
_BYTE_WEIGHTS[list(b'",]}')] = [20, 6, 6, 6]


def _compile_definitions(definitions: list[Definition]) -> LLMatcher:
    matcher = create_matcher(_BYTE_TOKENIZER, serialize_grammar(definitions))
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def _compile_spec(spec: OutputSpec) -> LLMatcher | str:
    """Return the matcher for `spec`, or the reason for rejecting it."""
    try:
        matcher = SchemaCompiler(spec, _compile_definitions).compile_spec()
    except ApiError as error:
        return error.message
    violation = run_checks([(schema, []) for schema in spec.validation_schemas.values()])
    return violation[1] if violation else matcher


def _generate_output(matcher: LLMatcher, generator: random.Random) -> str | None:
    output = bytearray()
    while not matcher.is_accepting():
        is_allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:255] > 0
        if len(output) == _MAX_OUTPUT_BYTES or not is_allowed.any():
            return None
        weights = is_allowed * (_BYTE_WEIGHTS + 1e-9)
        output += bytes(generator.choices(range(255), cum_weights=weights.cumsum().tolist()))
        matcher.consume_token(output[-1])
    return output.decode()


def _classify_output(schema: Any, spec: OutputSpec, text: str) -> str:
    if run_checks([(loaded, [text]) for loaded in spec.validation_schemas.values()]):
        return "an error, from validation"
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        # An empty registry keeps the reference from fetching anything.
        reference = validator(schema, registry=Registry(), format_checker=_FORMAT_CHECKER)
        is_valid = reference.is_valid(json.loads(text))
    except Exception:  # It uses Python's regular expressions, and assumes a valid schema.
        return "not checked by the reference"
    return "valid" if is_valid else "INVALID"


def _measure_schema(path: Path, output_count: int, counts: Counter[tuple[str, str]]) -> None:
    schema = json.loads(path.read_bytes())
    source = json.dumps(schema)
    specs = {"response_format": OutputSpec(OutputFormat("json_schema", source, "response_format"))}
    for name, marker in _TEMPLATE_MARKERS.items() if schema.get("type") == "object" else ():
        model_format = detect_format("{% if tools %}" + marker)
        assert model_format
        for is_strict in (True, False):
            tools = ToolOptions([Tool("f", None, source, is_strict)], ["f"], True, False)
            label = f"{'strict' if is_strict else 'non-strict'} tool, {name}"
            specs[label] = OutputSpec(None, tools, model_format)
    for label, spec in specs.items():
        if isinstance(matcher := _compile_spec(spec), str):
            counts[label, "rejected"] += 1
            print(f"{path.name}: {label}: {matcher[:300]}", file=sys.stderr)
            continue
        outcome = "validated" if spec.validation_schemas else "grammar only"
        counts[label, "reduced fidelity" if spec.fidelities else outcome] += 1
        generator = random.Random(path.name)
        for _ in range(output_count if spec.output_format else 0):
            if (text := _generate_output(matcher.deep_copy(), generator)) is not None:
                counts["random outputs", result := _classify_output(schema, spec, text)] += 1
                if result == "INVALID":
                    print(f"{path.name}: invalid output {text[:300]}", file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sample", type=int, help="use this many random schemas, not all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--outputs", type=int, default=2, help="random outputs for each schema")
    arguments = parser.parse_args()
    paths = sorted(arguments.data.glob("*/*.json"))
    if arguments.sample:
        paths = random.Random(arguments.seed).sample(paths, arguments.sample)
    counts: Counter[tuple[str, str]] = Counter()
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as executor:
        for path in paths:
            executor.submit(_measure_schema, path, arguments.outputs, counts).result()
    for label in sorted({label for label, _ in counts}):
        row = {outcome: count for (other, outcome), count in counts.items() if other == label}
        total = sum(row.values())
        shares = (f"{key} {count} ({count / total:.1%})" for key, count in sorted(row.items()))
        print(f"{label:26} {total:5}: {', '.join(shares)}")
    return counts["random outputs", "INVALID"] > 0


if __name__ == "__main__":
    sys.exit(main())
