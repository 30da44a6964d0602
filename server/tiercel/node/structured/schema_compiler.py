"""Compiles the grammar of an OutputSpec, and lowers the fidelity of each schema that fails."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from tiercel.node.structured.grammar_builder import (
    build_definitions,
    build_part_definition,
    build_schema_definition,
    create_part_error,
    load_part_schema,
)
from tiercel.node.structured.json_probe import UNSATISFIABLE_ERROR_PREFIX
from tiercel.node.structured.limited_process import TIMEOUT_SECONDS
from tiercel.node.structured.output_spec import OutputSpec
from tiercel.node.structured.schema_lowering import Fidelity, lower_schema
from tiercel.node.structured.schemas import PATH_KEYWORD, Schema, get_target, list_subschemas
from tiercel.node.structured.vocabulary import Definition
from tiercel.rpc.generation import Tool

Grammar = TypeVar("Grammar")
_MAX_LOCATION_SECONDS = 2
_DEFINITION_NOTE = "while processing"  # In an error, it precedes an entry of the lowered `$defs`.


class SchemaCompiler(Generic[Grammar]):  # noqa: UP046
    """Compiles one spec. A *part* of the spec is a tool, or None for the output format."""

    def __init__(
        self, spec: OutputSpec, compile_definitions: Callable[[list[Definition]], Grammar]
    ) -> None:
        """`compile_definitions` raises ValueError for a grammar that cannot be used."""
        self._spec, self._compile_definitions = spec, compile_definitions
        self._deadline = time.monotonic() + TIMEOUT_SECONDS

    def compile_spec(self) -> Grammar:
        """Return the grammar, or raise ApiError."""
        spec = self._spec
        with suppress(ValueError):
            return self._compile_definitions(build_definitions(spec))
        for part in [*spec.callable_tools, *([None] if spec.output_format else [])]:
            self._select_fidelity(part)
        while True:
            try:
                return self._compile_definitions(build_definitions(spec))
            except ValueError as error:  # The parts exceed a limit only together.
                if not sum(map(self._lower_fidelity, spec.callable_tools)):
                    raise create_part_error(spec, None, error) from None

    def _select_fidelity(self, part: Tool | None) -> None:
        """Find the highest fidelity at which `part` compiles alone, or raise ApiError."""
        spec, first_error = self._spec, None
        while True:
            try:
                if time.monotonic() > self._deadline:
                    raise ValueError(f"compiling the grammar takes more than {TIMEOUT_SECONDS} s")
                self._compile_definitions([build_part_definition(spec, part)])
                return
            except ValueError as error:
                first_error = first_error or error
                is_strict = part is None or part.strict
                is_final = is_strict and str(error).startswith(UNSATISFIABLE_ERROR_PREFIX)
                if is_final or not self._lower_fidelity(part):
                    raise create_part_error(spec, part, self._locate(part, first_error)) from None
                if part and spec.fidelities[part.name] is Fidelity.ANY_OBJECT:
                    return

    def _lower_fidelity(self, part: Tool | None) -> bool:
        """Select the next lower fidelity for `part`, and return whether there is one."""
        key = part.name if part else None
        lowest = Fidelity.ANY_OBJECT if part and not part.strict else Fidelity.NO_INTERSECTIONS
        fidelity = self._spec.fidelities.get(key, Fidelity.FULL)
        if fidelity is lowest or self._load_schema(part) is None:
            return False
        self._spec.fidelities[key] = Fidelity(fidelity - 1)
        return True

    def _load_schema(self, part: Tool | None) -> Schema | None:
        """Return the loaded schema that determines the grammar of `part`, if there is one."""
        return None if part and part.input_format else load_part_schema(self._spec, part)

    def _locate(self, part: Tool | None, error: ValueError) -> ValueError:
        """Add the innermost subschema that fails alone to llguidance's `error`."""
        if (document := self._load_schema(part)) is None:
            return error
        is_unsatisfiable = str(error).startswith(UNSATISFIABLE_ERROR_PREFIX)
        node, visited = document, set()
        candidates = _list_candidates(document, node, error)
        deadline = time.monotonic() + _MAX_LOCATION_SECONDS
        while candidates and time.monotonic() < deadline:
            if id(child := candidates.pop()) in visited:
                continue
            visited.add(id(child))
            try:
                subdocument = child | {"$defs": document["$defs"]}
                lowered = lower_schema(subdocument, Fidelity.FULL, is_strict=False)
                self._compile_definitions([build_schema_definition(lowered.schema)])
            except ValueError as child_error:
                if str(child_error).startswith(UNSATISFIABLE_ERROR_PREFIX) == is_unsatisfiable:
                    node, error = child, child_error
                    candidates = _list_candidates(document, node, error)
        keywords = ", ".join(f"'{key}'" for key in node if key not in (PATH_KEYWORD, "$defs"))
        cause = str(error).removeprefix(UNSATISFIABLE_ERROR_PREFIX).partition(_DEFINITION_NOTE)[0]
        location = f"{keywords} at {node[PATH_KEYWORD]}"
        prefix = "no value satisfies " if is_unsatisfiable else ""
        return ValueError(f"{prefix}{location}: {cause}")


def _list_candidates(document: Schema, node: Schema, error: ValueError) -> list[Schema]:
    """Return the subschemas that could make `node` fail, with the first one last."""
    children: list[Any] = list_subschemas(node)
    # An optional value may be unsatisfiable, but llguidance rejects any such definition.
    if str(error).startswith(UNSATISFIABLE_ERROR_PREFIX) and _DEFINITION_NOTE not in str(error):
        children = [node.get("properties", {}).get(name) for name in node.get("required", ())]
        children += [*node.get("allOf", ()), node.get("minItems") and node.get("items")]
    if "$ref" in node:
        children.append(get_target(document, node["$ref"]))
    return [child for child in reversed(children) if isinstance(child, dict)]
